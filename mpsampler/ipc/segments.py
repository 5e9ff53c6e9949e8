"""Blocks of shared memory, and a pool that reuses them once nobody can see them."""

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 64 << 10
_STALE_AFTER = 32  # leases; a segment that has been free for this long is given up

_segments: "weakref.WeakValueDictionary[int, Segment]" = weakref.WeakValueDictionary()
_pools: "weakref.WeakSet[SegmentPool]" = weakref.WeakSet()


class Segment:
    """Shared memory with no name, so that it ends with the last process that maps it.

    It pickles as its id, and so reaches only processes that a ``Channel`` has attached it to.
    The mapping is never closed by hand: it lives as long as any array that views it.
    """

    def __init__(self, fd: int, segment_id: int) -> None:
        self.id = segment_id
        self.memory = mmap.mmap(fd, 0)
        self.size = len(self.memory)
        self.fd = -1  # only the process that made it can pass it on
        _segments[segment_id] = self

    @classmethod
    def create(cls, size: int) -> "Segment":
        fd = _reserve(size)
        try:
            # Random, because ids from several processes meet in one table.
            segment = cls(fd, int.from_bytes(os.urandom(7)))
        except BaseException:
            os.close(fd)
            raise
        segment.fd = fd
        weakref.finalize(segment, os.close, fd).atexit = False
        return segment

    def __reduce__(self) -> tuple[Any, ...]:
        return attached, (self.id,)


def attached(segment_id: int) -> Segment:
    return _segments[segment_id]


def unnamed_file() -> int:
    """The descriptor of a new, empty file that no path leads to."""
    if hasattr(os, "memfd_create"):
        try:
            return os.memfd_create("mpsampler")
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EPERM):  # an old kernel, or a sandbox
                raise
    return _unlinked(None)


def _unlinked(folder: str | None) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def _reserve(size: int) -> int:
    if not hasattr(os, "memfd_create"):
        try:
            return _grow(_unlinked("/dev/shm"), size)
        except OSError:
            pass  # missing, or as small as Docker's; the temporary folder comes next
    return _grow(unnamed_file(), size)


def _grow(fd: int, size: int) -> int:
    try:
        if hasattr(os, "posix_fallocate"):
            # Without the pages reserved, a full tmpfs would kill the writer with SIGBUS.
            os.posix_fallocate(fd, 0, size)
        else:
            os.ftruncate(fd, size)
    except OSError as error:
        os.close(fd)
        message = f"Cannot reserve {size:,} bytes of shared memory: {error.strerror}"
        raise OSError(error.errno, message) from None
    except BaseException:
        os.close(fd)
        raise
    return fd


class Lease:
    """The use of a segment, which lasts as long as ``root`` or any view of it."""

    __slots__ = ("key", "root", "segment")

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.key = 0
        # numpy makes this array the base of every view and every view of a view, so it is the
        # one object whose death proves that nobody can read the memory any more.
        self.root: NDArray[np.uint8] = np.frombuffer(segment.memory, np.uint8)


class SegmentPool:
    """Reuses segments, because touching a page for the first time costs most of a write."""

    def __init__(self) -> None:
        self.allocated = 0
        self._clock = 0
        self._free: list[tuple[Segment, int]] = []  # with the time of return, latest last
        self._out: dict[int, tuple[weakref.ref[Any], Segment | None]] = {}
        # Leases end on any thread at any moment, and Python code run then would swallow Ctrl-C.
        # So ending one only appends its weak reference here; its id is the key in _out.
        self._returned: deque[weakref.ref[Any]] = deque()
        self._lock = threading.RLock()
        _pools.add(self)

    @property
    def leases_out(self) -> int:
        return len(self._out) - len(self._returned)

    def lease(self, size: int, *, may_grow: bool = False) -> Lease:
        """At least ``size`` bytes. ``may_grow`` leaves room for a somewhat larger request."""
        size = max(size, _SMALLEST)
        with self._lock:
            self._clock += 1
            while self._returned:
                entry = self._out.pop(id(self._returned.popleft()), None)
                if entry is not None and entry[1] is not None:
                    self._free.append((entry[1], self._clock))
            if self._free and self._clock - self._free[0][1] > _STALE_AFTER:
                del self._free[0]
            for index in range(len(self._free) - 1, -1, -1):
                segment = self._free[index][0]
                if size <= segment.size <= 2 * size:
                    del self._free[index]
                    break
            else:
                self._free = [item for item in self._free if not size // 4 < item[0].size < size]
                segment = Segment.create(size + size // 16 if may_grow else size)
                self.allocated += 1
            lease = Lease(segment)
            reference = weakref.ref(lease.root, self._returned.append)
            lease.key = id(reference)
            self._out[lease.key] = reference, segment
            return lease

    def withdraw(self, lease: Lease) -> None:
        """Never reuse this lease's segment, because another process may still be using it."""
        self._forget(lease.key)

    def _forget(self, key: int) -> None:
        if entry := self._out.get(key):  # it still counts as out: its mapping holds a descriptor
            self._out[key] = entry[0], None

    def clear(self) -> None:
        """Let go of every segment. Arrays that are still held keep their memory."""
        self._free = []
        self._out.clear()


def _before_fork() -> None:
    # The child gets the arrays that are held now, on the same pages. This process cannot see
    # when the child is done with them, so reuse would change a batch under its reader.
    for pool in list(_pools):
        for key in list(pool._out):
            pool._forget(key)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
