"""Whose turn it is: calls run one at a time and in order, in the caller or in the background."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from mpsampler.errors import SamplerError

T = TypeVar("T")

_CLOSE_SECONDS = 5.0


class CallQueue:
    """A context manager that admits one caller, and a queue of work that has been submitted."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        # Re-entrant, so that a thread can go on after an interrupt that left one held.
        self._caller = threading.RLock()
        self._running = threading.RLock()
        self._queue_lock = threading.Lock()
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        if os.getpid() != self.pid:
            raise SamplerError(
                "The sampler belongs to the process that made it, and this is a forked child. "
                "Make a new sampler here."
            )
        if not self._caller.acquire(blocking=False):
            raise SamplerError(
                "Another thread is in a call of this sampler. Use one thread, or a lock."
            )

    def __exit__(self, *_: object) -> None:
        self._caller.release()

    @property
    def busy(self) -> bool:
        return any(not future.done() for _, future in self._queue.copy())

    def run(self, work: Callable[[], T]) -> T:
        """Do ``work`` on this thread, after all that was submitted."""
        if self._queue:  # an interrupt may have come between queueing work and starting on it
            self._keep_draining()
        for _, future in self._queue.copy():
            if not future.done() and threading.current_thread() is self._thread:
                raise SamplerError("A future's callback cannot wait for later calls. Use submit.")
            future.exception()
        with self._running:
            return work()

    def submit(self, work: Callable[[], T], *, background: bool) -> "Future[T]":
        future: Future[T] = Future()
        # It cannot be cancelled, because later requests build on its updates.
        future.set_running_or_notify_cancel()
        if not background:
            self._complete(work, future, Exception)
            return future
        self._queue.append((work, future))
        self._keep_draining()
        return future

    def _keep_draining(self) -> None:
        with self._queue_lock:
            if self._queue and (self._thread is None or not self._thread.is_alive()):
                # A daemon that ends with its queue: it delays no exit and keeps no sampler alive.
                self._thread = threading.Thread(target=self._drain, name="mpsampler", daemon=True)
                self._thread.start()

    def _drain(self) -> None:
        with self._queue_lock:
            # A thread whose start was interrupted may have been given up for dead, and replaced.
            if threading.current_thread() is not self._thread:
                return
        while True:
            self._complete(*self._queue[0], BaseException)
            with self._queue_lock:
                self._queue.popleft()
                if not self._queue:
                    self._thread = None
                    return

    def _complete(
        self, work: Callable[[], T], future: "Future[T]", caught: type[BaseException]
    ) -> None:
        try:
            with self._running:
                result = work()
        except caught as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def finally_do(self, clean_up: Callable[[], None]) -> None:
        """Run ``clean_up`` once the running call has noticed that it should end."""
        acquired = self._running.acquire(timeout=_CLOSE_SECONDS)
        try:
            clean_up()
        finally:
            if acquired:
                self._running.release()
