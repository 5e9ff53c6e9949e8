"""Requests for inference and their answers arrive as they were sent, flattened or not."""

import numpy as np
import pytest

from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.policies.remote import InferenceAnswer, InferenceRequest
from mpsampler.pool import wire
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
    for states in None, {}, {key: array}:
        request = InferenceRequest(None, b"fields", states, [], [array, array[:1]])
        assert_same(wire.decode(wire.encode_request(request)), request)
        answer = InferenceAnswer([array], {key: array}, states)
        payload = wire.freeze_answer(answer, SegmentPool())
        loaded = wire.load_answer(payload.frames())
        assert_same(loaded, answer)
        assert loaded.actions[0].flags.writeable  # envs may change their actions in place
