"""Snapshots of objects, inline and in segments."""

import pickle
import threading

import numpy as np
import pytest

from mpsampler.ipc import pickling
from mpsampler.ipc.memory.payload import Inherited, Payload
from mpsampler.ipc.memory.segments import SegmentPool
from tests.ipc.helpers import ask


@pytest.mark.parametrize("size", [10, 100_000])
def test_each_load_is_a_private_copy_of_the_moment(size):
    weights = np.arange(size)
    payload = Payload(pickling.dump({"w": weights}), SegmentPool())
    weights[:] = -1
    payload.load()["w"][:] = -2
    assert (payload.segment is None) == (size == 10)
    assert len(pickle.dumps(payload)) < 1000
    assert (pickle.loads(pickle.dumps(payload)).load()["w"] == np.arange(size)).all()


def test_many_large_payloads_hold_few_segments():
    pool = SegmentPool()
    payloads = [Payload(pickling.dump(np.full(10_000, i)), pool) for i in range(100)]
    assert [set(payload.load()) for payload in payloads] == [{i} for i in range(100)]
    assert 0 < pool.allocated < 32 and len({payload.serial for payload in payloads}) == 100


def test_inherited_object_reaches_a_forked_worker_only(workers):
    lock = threading.Lock()
    lock.acquire()
    payload = Inherited(lock, "a lock cannot be pickled")
    assert ask(workers.start("fork"), lambda: payload.load().locked())
    with pytest.raises(pickling.NotPicklableError, match="a lock"):
        payload.frames()
