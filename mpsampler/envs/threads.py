"""Where a worker's envs run: on its own thread in turn, or side by side on threads of theirs."""

import contextlib
import contextvars
import functools
import math
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mpsampler.envs import logs, updates
from mpsampler.envs.calls import PendingCall, awaited, this_thread
from mpsampler.ipc.memory.progress_counters import BEAT, CANCEL, CancelledError, Heartbeat
from mpsampler.ipc.threads import start_thread

if TYPE_CHECKING:
    from mpsampler.envs.event_loop import EventLoop

T = TypeVar("T")

_LOOK_SECONDS = 0.05  # between two looks at time-outs and cancellations
_GRACE_SECONDS = 1.0  # for a running step to end before its env is closed all the same


class StepTimeoutError(Exception):
    """An env has outlasted ``step_timeout``. Nothing can stop its thread, so its worker must go."""


class WorkerThread:
    """Runs everything that touches an env at once, on the calling thread."""

    def build(self, row: int, function: Callable[[], T]) -> T:
        """Like ``run``, for a function that makes or replaces the env."""
        return function()

    def run(self, row: int, function: Callable[[], T]) -> T:
        """Call a function that uses the env in this row."""
        return function()

    def settle(self) -> None:
        """Wait until no env is still in a call of an earlier job, and drop their results."""

    def close(self, envs: list[object], first: int = 0) -> None:
        """Take the envs from row ``first`` on off the list, and close them. Errors are logged."""
        while len(envs) > first:
            updates.close_or_warn(envs.pop())


class _Thread(NamedTuple):
    thread: threading.Thread
    inbox: SimpleQueue[PendingCall | None]


class EnvThreads(WorkerThread):
    """Gives each env a thread, on which it is built, called and closed: it may be bound to one.

    Coroutines run on one event loop. An env has one call at a time: ``start`` it, and take its
    ``result``. The threads are daemons, so that one that hangs cannot keep its process alive.
    """

    def __init__(self, heartbeat: Heartbeat, step_timeout: float | None) -> None:
        self._heartbeat, self._timeout = heartbeat, step_timeout or math.inf
        #: By row and oldest first, the calls whose results have not been taken.
        self.calls: dict[int, PendingCall] = {}
        self._wake: SimpleQueue[int] = SimpleQueue()
        self._woken_by: set[int] = set()  # some of these rows' results may have been taken since
        self._threads: dict[int, _Thread] = {}
        self._loop: EventLoop | None = None
        self._loop_lock = threading.Lock()
        self._on_loop: set[int] = set()
        #: The rows whose calls have timed out, and may never end.
        self.stuck: set[int] = set()
        self._starts: dict[int, float] = {}
        self._starting_over: set[int] = set()  # the envs' own threads add their rows
        self._watched, self._last_look = 0.0, perf_counter()

    def move_to_loop(self, row: int) -> None:
        """Until its next ``build``, the env has no thread, and all of it runs on the event loop."""
        self._on_loop.add(row)
        self._end_thread(row)

    def start(self, row: int, function: Callable[[], object]) -> None:
        call = PendingCall(row, function, self._wake)
        # It is listed last. After an interrupt, nobody must wait for a call that never ran.
        if row in self._on_loop:
            self._event_loop().submit(row, call)
        else:
            self._inbox(row).put(call)
        self._starts[row], self.calls[row] = self._clock(), call

    def arrivals(self) -> list[int]:
        """The rows whose results are in, as soon as there is one. Some call must be pending."""
        calls = self.calls
        self._check_time()
        while True:
            self._woken_by = {row for row in self._woken_by if row in calls and calls[row].is_done}
            if self._woken_by:
                return sorted(self._woken_by)
            self._wait()

    def result(self, row: int) -> Any:
        """Wait for the env's call, and return or raise what it did.

        Raises:
            CancelledError: If the worker's job is no longer wanted.
            StepTimeoutError: If the call has taken too long.
        """
        while not self.calls[row].is_done:
            self._wait()
        return self.calls.pop(row).result()

    def build(self, row: int, function: Callable[[], T]) -> T:
        self._on_loop.discard(row)
        return self.run(row, logs.on_any_thread(function))

    def run(self, row: int, function: Callable[[], T]) -> T:
        # As without threads, this cannot be cancelled, and it is the parent that times it.
        self.start(row, function)
        while not self.calls[row].is_done:
            self._sleep(_LOOK_SECONDS)
        result: T = self.result(row)
        return result

    def settle(self) -> None:
        if self.calls:
            self._cancel_coroutines()
            self._finish_calls()
            self.calls.clear()

    def close(self, envs: list[object], first: int = 0) -> None:
        self._cancel_coroutines()
        self._finish_calls(_GRACE_SECONDS)
        for row in {*self.stuck, *self._running()}:
            self._end_row(row)  # and so another thread closes this env
        self.calls.clear()
        while len(envs) > first:
            if hasattr(env := envs.pop(), "close"):
                self.start(len(envs), env.close)
        while self.calls:
            if not self._sleep(_GRACE_SECONDS) and self.stuck:
                break  # whatever an env is stuck on may hold up the others too
            for row in [row for row, call in self.calls.items() if call.is_done]:
                updates.warn_if_raises(self.calls.pop(row).result)
        self.calls.clear()
        self.stuck.clear()
        for row in [row for row in (*self._threads, *self._on_loop) if row >= first]:
            self._end_row(row)
            self._on_loop.discard(row)
        if self._loop is not None and not (self._threads or self._on_loop):
            loop, self._loop = self._loop, None
            loop.stop()
            loop.thread.join(_GRACE_SECONDS)

    def _running(self) -> list[int]:
        return [row for row, call in self.calls.items() if not call.is_done]

    def _finish_calls(self, seconds: float = math.inf) -> None:
        deadline = perf_counter() + seconds
        while self._running() and perf_counter() < deadline:
            self._sleep(_LOOK_SECONDS)

    def _sleep(self, seconds: float) -> bool:
        """Returns True, early, once a call has ended."""
        with contextlib.suppress(Empty):
            self._woken_by.add(self._wake.get(timeout=seconds))
            while not self._wake.empty():
                self._woken_by.add(self._wake.get())
            return True
        return False

    def _wait(self) -> None:
        self._sleep(min(_LOOK_SECONDS, self._timeout / 8))
        self._check_time()

    def _check_time(self) -> None:
        heartbeat = self._heartbeat
        if heartbeat.cells[CANCEL] >= heartbeat.sequence:
            raise CancelledError
        if self._timeout == math.inf:
            return  # the parent warns if no env at all moves for long
        heartbeat.cells[BEAT] += 1  # the parent leaves it to this worker to time its envs
        while self._starting_over:
            if (row := self._starting_over.pop()) in self.calls:
                self._starts[row], self.calls[row] = self._clock(), self.calls.pop(row)
        latest_start = self._clock() - self._timeout
        for row, call in self.calls.items():
            if self._starts[row] >= latest_start:
                break  # the rest are younger still
            if call.is_done:
                continue
            error = StepTimeoutError(f"made no progress for {self._timeout:g} s (step_timeout).")
            error.add_note(self._stack(row))
            self.stuck.add(row)
            self.calls[row] = failed = PendingCall(row, call.function, self._wake)
            failed.end(error=error)

    def _clock(self) -> float:
        """It skips most of a long gap, in which the whole process may have been suspended."""
        now = perf_counter()
        self._watched += min(now - self._last_look, self._timeout / 4)
        self._last_look = now
        return self._watched

    def _stack(self, row: int) -> str:
        def lines_of(thread: threading.Thread) -> list[str]:
            return traceback.format_stack(sys._current_frames()[thread.ident or 0])

        lines = ["The env's stack:\n"]
        if row in self._threads:
            lines += lines_of(self._threads[row].thread)
        if self._loop is not None:  # another env may be blocking it
            lines += [*self._loop.stack(row), "The event loop's:\n", *lines_of(self._loop.thread)]
        return "".join(lines).rstrip()

    def _event_loop(self) -> "EventLoop":
        with self._loop_lock:
            if self._loop is None:
                from mpsampler.envs.event_loop import EventLoop  # asyncio is slow to import

                self._loop = EventLoop()
            return self._loop

    def _cancel_coroutines(self) -> None:
        if self._loop is not None:
            self._loop.cancel_calls()

    def _inbox(self, row: int) -> SimpleQueue[PendingCall | None]:
        if row not in self._threads:
            inbox: SimpleQueue[PendingCall | None] = SimpleQueue()
            run = contextvars.copy_context().run  # numpy's settings, among others
            arguments = self._serve, row, inbox
            thread = threading.Thread(target=run, args=arguments, name=f"env {row}", daemon=True)
            start_thread(thread)
            self._threads[row] = _Thread(thread, inbox)
        return self._threads[row].inbox

    def _end_thread(self, row: int) -> None:
        if row in self._threads:
            self._threads.pop(row).inbox.put(None)

    def _end_row(self, row: int) -> None:
        self._end_thread(row)
        if self._loop is not None:
            self._loop.submit(row, None)

    def _serve(self, row: int, inbox: SimpleQueue[PendingCall | None]) -> None:
        this_thread.run_coroutine = functools.partial(self._run_coroutine, row)
        this_thread.restart_clock = functools.partial(self._starting_over.add, row)
        while call := inbox.get():
            try:
                call.end(awaited(call.function()))
            except BaseException as error:
                call.end(error=error)
            del call  # or its result would live until the next one

    def _run_coroutine(self, row: int, coroutine: Coroutine[object, None, object]) -> object:
        wake: SimpleQueue[int] = SimpleQueue()
        self._event_loop().submit(row, call := PendingCall(row, lambda: coroutine, wake))
        wake.get()
        return call.result()
