"""Blocks of shared memory, and a pool that reuses them once nobody can see them."""

import functools
import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpsampler.ipc.system import host, memory

_SMALLEST = 64 << 10
_STALE_AFTER = 32  # leases; a segment that has been free for this long is given up

# The callbacks of these references are C functions. Python code that ran when a segment died
# would swallow whatever a signal handler raised in it.
_segments: "dict[int, weakref.ref[Segment]]" = {}  # by id
_closers: "dict[int, weakref.ref[Segment]]" = {}  # by handle
_pools: "weakref.WeakSet[SegmentPool]" = weakref.WeakSet()


class Segment:
    """Shared memory that ends with the last process that maps it.

    It pickles as its id, and so reaches only processes that a ``Channel`` has attached it to.
    The mapping is never closed by hand: it lives as long as any array that views it.
    """

    def __init__(self, segment_id: int, size: int, handle: int) -> None:
        self.id, self.size = segment_id, size
        self.memory = memory.view(segment_id, size, handle)
        self.handle = -1  # only the process that made it can pass it on
        _segments[segment_id] = weakref.ref(self, functools.partial(_segments.pop, segment_id))

    @classmethod
    def create(cls, size: int) -> "Segment":
        segment_id = int.from_bytes(os.urandom(7))  # ids from several processes meet in one table
        handle = memory.create(segment_id, size)
        try:
            segment = cls(segment_id, size, handle)
        except BaseException:
            memory.close(handle)
            raise
        segment.handle = handle
        close = functools.partial(next, map(memory.close, [handle]))
        _closers[handle] = weakref.ref(segment, close)
        return segment

    def __reduce__(self) -> tuple[Any, ...]:
        return attached, (self.id,)


def attached(segment_id: int) -> Segment:
    segment = _segments[segment_id]()
    if segment is None:
        raise KeyError(segment_id)
    return segment


class Lease:
    """The use of a segment, which lasts as long as ``root`` or any view of it."""

    __slots__ = ("root", "segment")

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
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
            self.tick()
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
            self._out[id(reference)] = reference, segment
            return lease

    def tick(self) -> None:
        """Take back the leases that have ended, and age the free segments as a lease would."""
        with self._lock:
            self._clock += 1
            while self._returned:
                entry = self._out.pop(id(self._returned.popleft()), None)
                if entry is not None and entry[1] is not None:
                    self._free.append((entry[1], self._clock))
            if self._free and self._clock - self._free[0][1] > _STALE_AFTER:
                del self._free[0]

    def _forget(self, key: int) -> None:
        if entry := self._out.get(key):  # it still counts as out: its segment holds a descriptor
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


host.register_at_fork(before=_before_fork)
