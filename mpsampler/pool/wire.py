"""Commands and replies as bytes.

Pickle spends most of a small message's time on finding classes and rebuilding arrays. So a job
that repeats the last one is not sent again, and the things that every call sends are flattened to
built-in values first. All others are pickled as they are.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.infos import Infos
from mpsampler.data.layout import Target
from mpsampler.data.nest import Array
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.ipc import pickling
from mpsampler.ipc.frames import Frame
from mpsampler.ipc.memory.payload import read_frames, received, write_frames
from mpsampler.ipc.memory.segments import Lease, SegmentPool, attached
from mpsampler.pool.exchange import Letter
from mpsampler.pool.protocol import Collected, Command, Job, Reply

_SAME_JOB = 0
_MOST_INLINE = 8 << 10  # from here on, a worker's message goes through shared memory
_IN_OUTBOX = b"o"  # no pickle starts with this


def encode_command(command: Command, last_job: Job | None) -> bytes:
    job, version, target, params, settings, updates, tables = command
    message = (
        _SAME_JOB if job is last_job and job is not None else job,
        version,
        target and (target.segment.id, target.steps, target.entries),
        params and [payload.contents() for payload in params],
        settings,
        updates,
        tables,
    )
    return pickle.dumps(message, 5)


class CommandDecoder:
    """Decodes one worker's commands, in order."""

    def __init__(self) -> None:
        self._last_job: Job | None = None

    def decode(self, body: bytes) -> Command:
        job, version, target, params, settings, updates, tables = pickle.loads(body)
        job = self._last_job = self._last_job if job is _SAME_JOB else job
        target = target and Target(attached(target[0]), target[1], target[2])
        params = params and tuple([received(*contents) for contents in params])
        return Command(job, version, target, params, settings, updates, tables)


def encode_reply(reply: Reply) -> list[Frame]:
    """Frames, as from ``pickling.dump``."""
    result = reply.result
    if result is None:
        return [pickle.dumps((*reply, None), 5)]
    if type(result) is not Collected or (batch := plain_batch(result)) is None:
        return pickling.dump((*reply, None))
    steps, placed, table, columns, last, *every_infos = batch
    flat = (
        steps,
        placed,
        table,
        None if columns is None else list(map(_flatten, columns)),
        None if last is None else list(map(_flatten, last)),
        list(map(_flatten_infos, every_infos)),
    )
    return pickling.dump((*reply[:-1], result[1:], flat), plain=True)


def decode(frames: Sequence[Frame]) -> Reply | Letter:
    """A worker's message. A letter is pickled as it is."""
    message = pickling.load(frames)
    if type(message) is Letter:
        return message
    holdings, next_id, seconds, failure, result, flat = message
    if flat is not None:
        steps, placed, table, columns, last, every_infos = flat
        batch = WorkerBatch(
            steps,
            placed,
            table,
            columns and [np.ndarray(*array) for array in columns],
            last and [np.ndarray(*array) for array in last],
            *map(_rebuild_infos, every_infos),
        )
        result = Collected(batch, *result)
    return Reply(holdings, next_id, seconds, failure, result)


def plain_batch(result: Collected) -> WorkerBatch | None:
    """Its ``WorkerBatch``, if it has one that holds no objects of the user's."""
    if type(batch := result.data) is not WorkerBatch:
        return None
    for infos in batch[5:]:
        for key, array in infos.items():
            if type(key) is not str or array.dtype.kind not in "biufc":
                return None
    return None if any(array.dtype.hasobject for array in batch.columns or ()) else batch


def _flatten_infos(infos: Infos | None) -> Any:
    return infos and {key: _flatten(array) for key, array in infos.items()}


def _rebuild_infos(flat: Any) -> Any:
    return flat and {key: np.ndarray(*array) for key, array in flat.items()}


def _flatten(array: Array) -> tuple[Any, ...]:
    """The arguments of ``np.ndarray``."""
    return array.shape, array.dtype.str, pickle.PickleBuffer(array.ravel().data)


def to_body(frames: list[Frame], outboxes: SegmentPool) -> tuple[bytes, Lease | None]:
    """A worker's message, and the outbox that it points to, which must be kept until it is read.

    The message is always small enough to arrive whole, so that no interrupt can split it.
    """
    if len(frames) == 1 and len(frames[0]) < _MOST_INLINE:
        return bytes(frames[0]), None
    sizes = [len(frame) for frame in frames]
    outbox = outboxes.lease(sum(sizes), may_grow=True)
    write_frames(outbox.segment, frames)
    return _IN_OUTBOX + struct.pack(f"<{len(sizes) + 1}q", outbox.segment.id, *sizes), outbox


def from_body(body: bytes) -> Sequence[Frame]:
    if body[:1] != _IN_OUTBOX:
        return [body]
    segment_id, *sizes = struct.unpack_from(f"<{len(body) // 8}q", body, 1)
    return read_frames(attached(segment_id), sizes)
