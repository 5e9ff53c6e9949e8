"""Commands and replies as bytes.

Pickle spends most of a small message's time on finding classes and rebuilding arrays. So the
two messages that every call sends, parameters with a ``Collect`` and a ``Part`` of numbers in
return, are flattened to built-in values first. All others are pickled as they are.
"""

import pickle
from typing import Any

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.ipc import pickling
from mpsampler.ipc.payload import received
from mpsampler.ipc.segments import attached
from mpsampler.workers.messages import Collect, Collected, Command, Holdings, Reply, Target, Updates
from mpsampler.workers.part import Part
from mpsampler.workers.share import Quota


def encode_command(command: Command) -> bytes:
    setup, updates, job, filters = command
    if setup or type(job) is not Collect or (updates and (updates.agent or updates.envs)):
        return pickle.dumps(command, 5)
    params = [payload.contents() for payload in updates.params] if updates else []
    target = job.target and (job.target.segment.id, *job.target[1:])
    return pickle.dumps((params, tuple(job.share), target, job.fresh, job.shared, filters), 5)


def decode_command(body: bytes) -> Command:
    message = pickle.loads(body)
    if isinstance(message, Command):
        return message
    params, share, target, fresh, shared, filters = message
    updates = Updates(None, tuple([received(*p) for p in params]), (), False) if params else None
    target = target and Target(attached(target[0]), *target[1:])
    return Command(None, updates, Collect(Quota(*share), target, fresh, shared), filters)


def encode_reply(reply: Reply) -> list[Any]:
    """Frames, as from ``pickling.dump``."""
    pid, holdings, next_id, result, _, seconds = reply
    if not is_plain(result):
        return pickling.dump(reply)
    part = result.data
    flat_part = (
        *part[:2],
        part.columns and [_flatten(array) for array in part.columns],
        part.placed,
        _flatten(part.table),
        [_flatten(array) for array in part.last_observations],
        [infos and {key: _flatten(array) for key, array in infos.items()} for infos in part[6:]],
    )
    message = pid, tuple(holdings), next_id, flat_part, result.statistics, seconds
    return pickling.dump(message, plain=True)


def decode_reply(frames: list[Any]) -> Reply:
    message = pickling.load(frames)
    if isinstance(message, Reply):
        return message
    pid, holdings, next_id, flat_part, statistics, seconds = message
    worker, steps, columns, placed, table, last_observations, every_infos = flat_part
    part = Part(
        worker,
        steps,
        columns and [np.ndarray(*flat) for flat in columns],
        placed,
        np.ndarray(*table),
        [np.ndarray(*flat) for flat in last_observations],
        *[infos and {k: np.ndarray(*flat) for k, flat in infos.items()} for infos in every_infos],
    )
    return Reply(pid, Holdings(*holdings), next_id, Collected(part, statistics), None, seconds)


def is_plain(result: Any) -> bool:
    """Whether a result is a ``Part`` that holds no objects of the user's."""
    if type(result) is not Collected or type(part := result.data) is not Part:
        return False
    for infos in part[6:]:
        for key, array in infos.items():
            if type(key) is not str or array.dtype.hasobject:
                return False
    return not any(array.dtype.hasobject for array in part.columns or ())


def _flatten(array: Array) -> tuple[Any, ...]:
    """The arguments of ``np.ndarray``."""
    return array.shape, array.dtype.str, pickle.PickleBuffer(array.ravel().data)
