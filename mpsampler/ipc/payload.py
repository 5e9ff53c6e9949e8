"""An object frozen once, for any number of processes to load."""

import itertools
from collections.abc import Sequence
from typing import Any

from mpsampler.ipc import pickling
from mpsampler.ipc.segments import Lease, Segment, SegmentPool

_LARGE = 64 << 10
_MOST_LEASES = 24  # each costs descriptors; past this, even large payloads go inline

_serials = itertools.count(1)
_unpicklable: dict[int, Any] = {}


class Payload:
    """A snapshot of an object. Small ones travel inline, and large ones in a segment."""

    __slots__ = ("__weakref__", "_frames", "_lease", "segment", "serial")

    def __init__(self, frames: Sequence[Any], pool: SegmentPool | None = None) -> None:
        self.serial = next(_serials)
        self.segment: Segment | None = None
        self._lease: Lease | None = None
        # The frames themselves, or only their sizes if they are in the segment.
        self._frames: list[Any] = [len(frame) for frame in frames]
        if pool is not None and sum(self._frames) >= _LARGE and pool.leases_out < _MOST_LEASES:
            self._lease = pool.lease(sum(self._frames), may_grow=True)
            self.segment = self._lease.segment
            write_frames(self.segment, frames)
        else:
            self._frames = [bytes(frame) for frame in frames]

    def frames(self) -> list[Any]:
        return self._frames if self.segment is None else read_frames(self.segment, self._frames)

    def load(self) -> Any:
        """A new copy of the object."""
        return pickling.load(self.frames())

    def contents(self) -> tuple[Any, ...]:
        """The arguments of ``received``."""
        return self.serial, self._frames, self.segment

    def __reduce__(self) -> tuple[Any, ...]:
        return received, self.contents()


def received(serial: int, frames: list[Any], segment: Segment | None) -> Payload:
    payload = Payload.__new__(Payload)
    payload.serial, payload._frames, payload.segment = serial, frames, segment
    return payload


class Inherited(Payload):
    """Stands in for an object that cannot be pickled, here and in processes forked later."""

    __slots__ = ("_key", "_reason")

    def __init__(self, obj: Any, reason: str) -> None:
        super().__init__([])
        self._key, self._reason = self.serial, reason
        _unpicklable[self._key] = obj

    def frames(self) -> list[Any]:
        raise pickling.NotPicklableError(self._reason)

    def load(self) -> Any:
        return _unpicklable[self.serial]

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (self.serial,)

    def __del__(self) -> None:
        if self._key:
            _unpicklable.pop(self._key, None)


def _inherited(serial: int) -> Inherited:
    payload = Inherited.__new__(Inherited)
    payload.serial, payload._key = serial, 0
    return payload


def write_frames(segment: Segment, frames: Sequence[Any]) -> None:
    start = 0
    for frame in frames:
        segment.memory[start : start + len(frame)] = frame
        start += len(frame)


def read_frames(segment: Segment, sizes: Sequence[int]) -> list[memoryview]:
    view = memoryview(segment.memory)
    frames, start = [], 0
    for size in sizes:
        frames.append(view[start : start + size])
        start += size
    return frames
