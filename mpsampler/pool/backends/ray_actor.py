"""What runs inside each of RaySampler's actors."""

import contextlib
import os
import queue
import sys
import threading
import traceback
from typing import Any, NamedTuple

import numpy as np
import ray

from mpsampler.data.nest import Array
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.ipc import pickling
from mpsampler.ipc.frames import Frame
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import BYTES, CANCEL, DONE, PHASE, CancelledError
from mpsampler.ipc.process import exiting, keeper
from mpsampler.ipc.waiting import Doorbell
from mpsampler.pool import wire
from mpsampler.pool.exchange import Letter
from mpsampler.pool.handler import USER_ERRORS, CommandHandler
from mpsampler.pool.protocol import RUNNING, Collected, Command, Reply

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


def as_arrays(frames: list[Frame]) -> list[Any]:
    """Ray stores arrays without pickling their contents."""
    return [np.frombuffer(frame, np.uint8) for frame in frames]


class RayWorker:
    """A ``CommandHandler`` with its own counters, which a second thread keeps up to date."""

    def __init__(self, path: list[str]) -> None:
        # On the parent's machine, or a shared file system, this finds the user's own modules.
        sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        exiting.disown_exit_work()
        self._handler: CommandHandler | None = None
        self._worker = self._sequence = self._thread = 0
        self._outbox: queue.SimpleQueue[tuple[int, list[Any]]] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[tuple[int, list[Any]]] = queue.SimpleQueue()

    def handle(self, sequence: int, command: Command, news: News) -> tuple[Any, ...]:
        if command.updates is not None and (setup := command.updates.setup) is not None:
            self._handler, self._worker = CommandHandler(setup), setup.worker
        handler = self._handler
        assert handler is not None
        cells = handler.heartbeat.cells
        cells[DONE], cells[BYTES], cells[PHASE] = 0, 0, RUNNING
        self._sequence, self._thread = sequence, threading.get_ident()
        self._hear(sequence, news)
        reply = handler.handle(sequence, command, _Link(self, handler, sequence))
        try:
            packed = pack_reply(reply)
        except USER_ERRORS as error:
            packed = pack_reply(reply._replace(result=None, failure=handler.failure(error)))
        return packed, cells[:CANCEL].tolist()

    @ray.method(concurrency_group="letters")
    def next_letter(self) -> tuple[int, list[Any]]:
        """Wait for a letter to the parent. Letters travel with their command's sequence number."""
        return self._outbox.get()

    @ray.method(concurrency_group="watch")
    def deliver(self, sequence: int, frames: list[Frame]) -> None:
        self._inbox.put((sequence, frames))

    @ray.method(concurrency_group="watch")
    def watch(self, sequence: int, news: News) -> list[int] | None:
        """Take the parent's news, and return this worker's cells if it is on that command."""
        return self._hear(sequence, news)

    def _hear(self, sequence: int, news: News) -> list[int] | None:
        if self._handler is None:
            return None
        heartbeat = self._handler.heartbeat
        heartbeat.cells[CANCEL] = max(heartbeat.cells[CANCEL], news[2])
        if sequence != self._sequence:
            return None
        others = heartbeat.counters.rows[self._worker - 1]  # one row stands for them all
        if others is not heartbeat.cells:
            others[DONE], others[BYTES] = news[:2]
        return heartbeat.cells[:CANCEL].tolist()

    @ray.method(concurrency_group="watch")
    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)) if frame else ""

    @ray.method(concurrency_group="watch")
    def closing_progress(self) -> int:
        return keeper.closing_progress

    def shutdown(self) -> None:
        keeper.report_closing(starts=True)
        if self._handler is not None:
            self._handler.shutdown()
        exiting.do_exit_work()  # the parent kills the actor next


class _Link(NamedTuple):
    """One command's letters."""

    actor: RayWorker
    handler: CommandHandler
    sequence: int

    def send(self, letter: Letter | None) -> None:
        self.actor._outbox.put((self.sequence, list(map(bytes, pickling.dump(letter)))))

    def receive(self, bell: Doorbell) -> list[Letter]:
        if self.handler.heartbeat.cells[CANCEL] >= self.sequence:
            raise CancelledError
        with contextlib.suppress(queue.Empty):
            sequence, frames = self.actor._inbox.get(timeout=0.05)
            if sequence == self.sequence:
                return [pickling.load(frames)]
        return []


def pack_reply(reply: Reply) -> tuple[list[Any], list[Array] | None]:
    """The reply's frames, and apart from them its steps, which the parent reads in place."""
    result, columns = reply.result, None
    if type(result) is Collected and (batch := wire.plain_batch(result)) is not None:
        columns = batch.columns
        reply = reply._replace(result=result._replace(data=batch._replace(columns=None)))
    return as_arrays(wire.encode_reply(reply)), columns


def unpack_reply(frames: list[Frame], columns: list[Array] | None) -> Reply:
    """The columns are read-only views of the store, until gathering concatenates them."""
    reply = wire.decode(frames)
    assert isinstance(reply, Reply)
    if columns is None:
        return reply
    result = reply.result
    assert isinstance(result, Collected) and isinstance(result.data, WorkerBatch)
    return reply._replace(result=result._replace(data=result.data._replace(columns=columns)))
