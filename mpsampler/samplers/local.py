"""Workers in the caller's process."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

from mpsampler.envs.seeding import GlobalRandomState, lending
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler
from mpsampler.workers.command_handler import CommandHandler, limit_torch_threads
from mpsampler.workers.messages import Call, Command, Failure, Reply


class LocalSampler(Sampler):
    """A sampler that runs its workers one after another on the calling thread.

    It returns the same data as ``MultiprocessingSampler``, and a debugger can follow it into
    the env. See ``Sampler`` for its arguments.
    """

    def _make_backend(self, options: Options) -> Backend:
        if options.step_timeout is not None:
            raise ValueError(
                "LocalSampler cannot stop a stuck env, so it takes no step_timeout. "
                "Use MultiprocessingSampler."
            )
        return LocalBackend(options.threads_per_worker)


class LocalBackend(Backend):
    parallel = False
    inherits = True

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._hosts: dict[int, CommandHandler] = {}
        self._random_states: dict[int, GlobalRandomState] = {}
        self._borrowed: dict[int, Any] = {}  # the caller's generators that workers draw from
        self._commands: dict[int, Command] = {}

    def start(self, worker: int) -> None:
        self.stop(worker)

    def send(self, worker: int, number: int, command: Command) -> None:
        if command.setup is not None:
            self._hosts[worker] = CommandHandler(command.setup)
        self._commands[worker] = command

    def receive(
        self, workers: Collection[int], number: int, timeout: float, pulse: Callable[[], None]
    ) -> list[tuple[int, Reply | Failure]]:
        worker = min(workers)
        host = self._hosts[worker]
        host.pulse.listener = pulse
        try:
            with self._as_worker(worker):
                command = self._commands.pop(worker)
                reply = host.handle(number, command)
            if isinstance(command.job, Call) and reply.failure is None:
                reply = reply._replace(result=list(map(_detached, reply.result)))
            return [(worker, reply)]
        finally:
            host.pulse.listener = None

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._hosts:
            with self._as_worker(worker):
                self._hosts.pop(worker).shutdown()
            del self._random_states[worker]

    def is_intact(self, worker: int) -> bool:
        return worker in self._hosts

    def close(self) -> None:
        self._commands.clear()
        for worker in list(self._hosts):
            self.stop(worker)

    @contextlib.contextmanager
    def _as_worker(self, worker: int) -> Iterator[None]:
        """Give a worker the global generators and thread count that its own process would have."""
        callers = GlobalRandomState(self._borrowed.values())
        threads, outer = None, lending.borrow

        def borrow(generator: Any) -> None:
            self._borrowed[id(generator)] = generator
            callers.add(generator)

        try:
            lending.borrow = borrow
            threads = limit_torch_threads(self._threads)
            if worker in self._random_states:
                self._random_states[worker].restore()
            yield
        finally:
            try:
                lending.borrow = outer
                self._random_states[worker] = GlobalRandomState(self._borrowed.values())
            finally:
                callers.restore()
                limit_torch_threads(threads)


def _detached(result: Any) -> Any:
    """A copy, as from a process, so that later steps do not change it; else the object itself."""
    try:
        return copy.deepcopy(result)
    except Exception:
        return result
