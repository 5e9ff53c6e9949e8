"""What runs inside each of RaySampler's actors."""

import os
import sys
import threading
import traceback
from typing import Any

import numpy as np
import ray

from mpsampler.ipc.payload import Payload
from mpsampler.ipc.progress_counters import BYTES, CANCEL, DONE
from mpsampler.workers import wire
from mpsampler.workers.command_handler import USER_ERRORS, CommandHandler
from mpsampler.workers.messages import Command, Reply

#: The other workers' steps and bytes so far, and the latest command that was cancelled.
News = tuple[int, int, int]


class StoredPayload(Payload):
    """A payload whose frames are in Ray's object store."""

    __slots__ = ("_reference",)

    def __init__(self, serial: int, reference: Any) -> None:
        self.serial, self.segment, self._reference = serial, None, reference

    def frames(self) -> list[Any]:
        return list(ray.get(self._reference))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPayload, (self.serial, self._reference)


def as_arrays(frames: list[Any]) -> list[Any]:
    """Ray stores arrays without pickling their contents."""
    return [np.frombuffer(frame, np.uint8) for frame in frames]


class RayHost:
    """A ``CommandHandler`` with its own counters, which a second thread keeps up to date."""

    def __init__(self, path: list[str]) -> None:
        # On the parent's machine, or a shared file system, this finds the user's own modules.
        sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        self._host: CommandHandler | None = None
        self._worker = self._number = self._thread = 0

    def handle(self, number: int, command: Command, news: News) -> tuple[Any, ...]:
        if command.setup is not None:
            self._host, self._worker = CommandHandler(command.setup), command.setup.worker
        host = self._host
        assert host is not None
        host.pulse.cells[DONE] = host.pulse.cells[BYTES] = 0
        self._number, self._thread = number, threading.get_ident()
        self._hear(number, news)
        reply = host.handle(number, command)
        try:
            packed = pack_reply(reply)
        except USER_ERRORS as error:
            packed = pack_reply(reply._replace(result=None, failure=host.failure(error)))
        return packed, host.pulse.cells[:CANCEL].tolist()

    @ray.method(concurrency_group="watch")
    def watch(self, number: int, news: News) -> list[int] | None:
        """Take the parent's news, and return this worker's cells if it is on that command."""
        return self._hear(number, news)

    def _hear(self, number: int, news: News) -> list[int] | None:
        if self._host is None:
            return None
        pulse = self._host.pulse
        pulse.cells[CANCEL] = max(pulse.cells[CANCEL], news[2])
        if number != self._number:
            return None
        others = pulse.board.rows[self._worker - 1]  # one row stands for them all
        if others is not pulse.cells:
            others[DONE], others[BYTES] = news[:2]
        return pulse.cells[:CANCEL].tolist()

    @ray.method(concurrency_group="watch")
    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def shutdown(self) -> None:
        if self._host is not None:
            self._host.shutdown()


def pack_reply(reply: Reply) -> tuple[list[Any], list[Any] | None]:
    """The reply's frames, and apart from them its steps, which the parent reads in place."""
    result, columns = reply.result, None
    if wire.is_plain(result):
        columns = result.data.columns
        reply = reply._replace(result=result._replace(data=result.data._replace(columns=None)))
    return as_arrays(wire.encode_reply(reply)), columns


def unpack_reply(frames: list[Any], columns: list[Any] | None) -> Reply:
    """The columns are read-only views of the store, until gathering concatenates them."""
    reply = wire.decode_reply(frames)
    if columns is None:
        return reply
    result = reply.result
    return reply._replace(result=result._replace(data=result.data._replace(columns=columns)))
