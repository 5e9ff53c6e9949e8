"""An object frozen once, for any number of processes to load."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from mpsampler.ipc import pickling
from mpsampler.ipc.memory.segments import Lease, Segment, SegmentPool

_LARGE = 64 << 10
_MOST_LEASES = 24  # each costs a descriptor; past this, even large payloads go inline

_serials = itertools.count(1)
# The callbacks of these references are C functions, so they cannot swallow an interrupt.
_in_segments: "set[weakref.ref[Payload]]" = set()
_unpicklable: "dict[int, tuple[Any, weakref.ref[Payload]]]" = {}


class Payload:
    """A snapshot of an object. Small ones travel inline, and large ones in a segment."""

    __slots__ = ("__weakref__", "_frames", "_lease", "segment", "serial")

    def __init__(self, frames: Sequence[Any], pool: SegmentPool | None = None) -> None:
        self.serial = next(_serials)
        self.segment: Segment | None = None
        self._lease: Lease | None = None
        # The frames themselves, or only their sizes if they are in the segment.
        self._frames: list[Any] = list(map(len, frames))
        if pool is not None and sum(self._frames) >= _LARGE and len(_in_segments) < _MOST_LEASES:
            self._lease = pool.lease(sum(self._frames), may_grow=True)
            self.segment = self._lease.segment
            _in_segments.add(weakref.ref(self, _in_segments.discard))
            write_frames(self.segment, frames)
        else:
            self._frames = list(map(bytes, frames))

    def frames(self) -> list[Any]:
        return self._frames if self.segment is None else read_frames(self.segment, self._frames)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.frames()))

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

    __slots__ = ("_reason",)

    def __init__(self, obj: Any, reason: str) -> None:
        super().__init__([])
        self._reason = reason
        forget = functools.partial(_unpicklable.pop, self.serial)
        _unpicklable[self.serial] = obj, weakref.ref(self, forget)

    def frames(self) -> list[Any]:
        raise pickling.NotPicklableError(self._reason)

    def load(self) -> Any:
        return _unpicklable[self.serial][0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (self.serial,)


def _inherited(serial: int) -> Inherited:
    payload = Inherited.__new__(Inherited)
    payload.serial, payload.segment = serial, None
    return payload


def freeze(
    obj: Any,
    what: str,
    pool: SegmentPool | None = None,
    *,
    inherit: bool = False,
    advice: str = "",
    fast_tensors: bool = False,
) -> Payload:
    """A payload of ``obj`` as it is now, or else a ``TypeError`` that calls it ``what``.

    Args:
        inherit: Whether an object that cannot be pickled will do, as it does before a fork.
    """
    try:
        return Payload(pickling.dump(obj, fast_tensors=fast_tensors), pool)
    except pickling.NotPicklableError as error:
        message = f"Cannot copy {what}: {error}."
        if inherit:
            return Inherited(obj, message)
        raise TypeError(f"{message} {advice}".rstrip()) from error.__cause__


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
