"""Replies and letters arrive as they were sent, flattened or not, and in an outbox or not."""

import numpy as np
import pytest

from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.ipc import pickling
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.policies.remote import InferenceAnswer
from mpsampler.pool import wire
from mpsampler.pool.exchange import Letter
from mpsampler.pool.protocol import Collected, Reply
from tests.vector.doubles import assert_same

ARRAYS = {
    "strided": np.arange(24.0).reshape(2, 3, 4)[:, ::2].T,
    "flags": np.array([True, False]),
    "swapped": np.arange(3, dtype=">i2"),
    "no columns": np.empty((2, 0), np.float32),
    "large": np.arange(70_000, dtype=np.uint32).reshape(2, -1),
    "objects": np.array(["a", None], object),
    "dates": np.array([1, 2], "datetime64[s]"),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
@pytest.mark.parametrize("key", ["h", ("h", 0)])
def test_round_trip(array, key):
    def through_the_wire(frames):
        body, _outbox = wire.to_body(frames, SegmentPool())
        return wire.decode(wire.from_body(body))

    batch = WorkerBatch(2, False, b"table", [array], [array[:1]], {key: array}, {}, {}, {}, {})
    reply = Reply((2, 3, 4), 5, (0.0, 0.1, 0.2, 0.3), None, Collected(batch, {}, 200))
    assert_same(through_the_wire(wire.encode_reply(reply)), reply)
    for states in None, {}, {key: array}:
        letter = Letter(1, 2, InferenceAnswer([array], {key: array}, states))
        assert_same(loaded := through_the_wire(pickling.dump(letter)), letter)
        assert loaded.content.actions[0].flags.writeable  # envs may change their actions in place
