"""Workers in the caller's process."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

from mpsampler.caller.modes import FRESH_THREAD, current_modes, torch_modes
from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.waiting import Doorbell
from mpsampler.pool.backends.base import Backend, Outcome
from mpsampler.pool.exchange import Letter
from mpsampler.pool.handler import CommandHandler, limit_torch_threads
from mpsampler.pool.protocol import Called, Command
from mpsampler.seeding.generators import GlobalRandomState
from mpsampler.seeding.search import lending


class LocalBackend(Backend):
    """Runs a worker's command when its reply is waited for, the oldest first."""

    parallel = False
    inherits = True

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._handlers: dict[int, CommandHandler] = {}
        self._random_states: dict[int, GlobalRandomState] = {}
        self._borrowed: dict[int, Any] = {}  # the caller's generators that workers draw from
        self._commands: dict[int, tuple[int, Command]] = {}

    def start(self, worker: int) -> None:
        self.stop(worker)

    def send(self, worker: int, sequence: int, command: Command) -> None:
        if command.updates is not None and command.updates.setup is not None:
            self._handlers[worker] = CommandHandler(command.updates.setup)
        self._commands.pop(worker, None)
        self._commands[worker] = sequence, command

    def send_letter(self, worker: int, letter: Letter) -> None:
        self._link.letters.append(letter)

    def receive(
        self, workers: Collection[int], timeout: float, bell: Doorbell | None
    ) -> list[Outcome]:
        worker = next(worker for worker in self._commands if worker in workers)
        handler, (sequence, command) = self._handlers[worker], self._commands.pop(worker)
        handler.heartbeat.listener = self.on_progress
        self._link = _Link(self, worker)
        with self._as_worker(worker):
            reply = handler.handle(sequence, command, self._link)
        if isinstance(reply.result, Called):
            reply.result.results[:] = map(_detached, reply.result.results)
        return [(worker, reply)]

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._handlers:
            with self._as_worker(worker):
                self._handlers.pop(worker).shutdown()
        self._random_states.pop(worker, None)

    def is_intact(self, worker: int) -> bool:
        return worker in self._handlers

    def close(self) -> None:
        self._commands.clear()
        for worker in list(self._handlers):
            self.stop(worker)

    @contextlib.contextmanager
    def _as_worker(self, worker: int) -> Iterator[None]:
        """Give a worker the global generators, thread count and modes of a process of its own."""
        callers = GlobalRandomState(self._borrowed.values())
        threads, outer = None, (lending.borrow, lending.search)

        def borrow(generator: object) -> None:
            self._borrowed[id(generator)] = generator
            callers.add(generator)

        try:
            lending.borrow = borrow
            threads = limit_torch_threads(self._threads)
            if worker in self._random_states:
                self._random_states[worker].restore()
            with torch_modes(FRESH_THREAD):
                yield
        finally:
            try:
                lending.borrow, lending.search = outer
                self._random_states[worker] = GlobalRandomState(self._borrowed.values())
            finally:
                callers.restore()
                limit_torch_threads(threads)


class _Link:
    """The parent takes its turns inside the worker's job, whenever that would wait."""

    def __init__(self, backend: Backend, worker: int) -> None:
        self._backend, self._worker = backend, worker
        self._callers_modes = current_modes()
        self.letters: list[Letter] = []

    def send(self, letter: Letter | None) -> None:
        assert letter is not None and self._backend.on_letter is not None
        self._backend.on_letter(self._worker, letter)

    def receive(self, bell: Doorbell) -> list[Letter]:
        assert self._backend.on_wait is not None
        with torch_modes(self._callers_modes):
            self._backend.on_wait()
        letters, self.letters = self.letters, []
        return letters


def _detached(result: object) -> Any:
    """A copy, as from a process, so that later steps do not change it; else the object itself."""
    with ignoring(Exception):
        return copy.deepcopy(result)
    return result
