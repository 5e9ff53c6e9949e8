"""Shared memory: who sees it, what it costs, and when it is reused."""

import errno
import os
import pickle
import sys

import psutil
import pytest

from mpsampler.ipc.memory.segments import Segment, SegmentPool, attached
from tests.ipc.helpers import handler_raising


@pytest.fixture(params=["as it is", "missing", "refused"])
def memfd(request, monkeypatch):
    def refuse(name):
        raise OSError(errno.ENOSYS, "an old kernel")

    if request.param == "missing":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    if request.param == "refused":
        monkeypatch.setattr(os, "memfd_create", refuse, raising=False)


def test_mappings_and_the_file_hold_the_same_bytes(memfd):
    segment = Segment.create(5000)
    other = Segment(0, segment.size, segment.handle)
    segment.memory[4996:] = b"last"
    assert other.memory[4996:] == os.pread(segment.handle, 9, 4996) == b"last"
    assert os.fstat(segment.handle).st_nlink == 0


def test_only_the_maker_holds_a_descriptor_and_nothing_outlives_the_last_view(memfd):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return any(line.split()[4] == str(inode) for line in maps)

    segment = Segment.create(4096)
    fd, inode, before = segment.handle, os.fstat(segment.handle).st_ino, psutil.Process().num_fds()
    view = memoryview(Segment(0, segment.size, segment.handle).memory)
    assert psutil.Process().num_fds() <= before
    del segment
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)
    assert is_mapped() and view[0] == 0
    del view
    assert not is_mapped()


def test_pickles_as_its_id_while_it_lives():
    segment = Segment.create(1 << 20)
    data, key = pickle.dumps(segment), segment.id
    assert len(data) < 200 and pickle.loads(data) is segment
    del segment
    with pytest.raises(KeyError):
        attached(key)


def test_no_python_code_runs_when_a_segment_dies():
    """Python would drop what a signal handler raised there."""
    segment, calls, previous = Segment.create(4096), [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    del segment
    sys.setprofile(previous)
    assert calls == []


def test_lack_of_room_is_named(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="Cannot reserve 4,096 bytes of shared memory: No space"):
        Segment.create(4096)


def test_signal_handlers_error_is_not_taken_for_lack_of_room(memfd, monkeypatch):
    error = TimeoutError("the caller's limit")
    with handler_raising(error) as interrupt, pytest.raises(TimeoutError) as caught:
        monkeypatch.setattr(os, "posix_fallocate", interrupt)
        Segment.create(4096)
    assert caught.value is error


def test_segment_is_reused_only_after_its_last_view():
    pool = SegmentPool()
    lease = pool.lease(100_000)
    first, view = lease.segment.id, lease.root[8:].view("<f8")[::2]
    del lease
    second = pool.lease(100_000)
    assert second.segment.id != first and pool.leases_out == 2
    del view
    assert pool.lease(100_000).segment.id == first and pool.allocated == 2


@pytest.mark.parametrize("reason", ["forked", "too small", "too large"])
def test_segment_is_not_reused(reason):
    pool = SegmentPool()
    lease = pool.lease(400_000)
    first = lease.segment.id
    if reason == "forked":
        os.waitpid(os.fork() or os._exit(0), 0)
    del lease
    size = {"too small": 400_001, "too large": 199_999}.get(reason, 400_000)
    segment = pool.lease(size).segment
    assert segment.id != first and segment.size == size
