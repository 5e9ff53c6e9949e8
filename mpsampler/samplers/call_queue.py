"""A sampler's calls run one at a time and in order, in the caller or in the background."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from mpsampler.errors import SamplerError
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.ipc.threads import Future, start_thread
from mpsampler.samplers.stream import Dispatcher

T = TypeVar("T")


class CallQueue:
    """A context manager that admits one caller, and a queue of work that has been submitted."""

    def __init__(self, running: "threading.RLock") -> None:
        """``running`` is held by whichever thread uses the pool."""
        self._pid = os.getpid()
        # Re-entrant, so that a thread can go on after an interrupt that left one held.
        self._caller = threading.RLock()
        self._running = running
        self._queue_lock = threading.Lock()
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._thread: threading.Thread | None = None
        self._stream: Dispatcher | None = None

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise SamplerError(
                "The sampler belongs to the process that made it, and this is a forked child. "
                "Make a new sampler here."
            )
        if self.is_streaming:
            raise SamplerError("A stream is open. Leave its with block, or drain it, first.")
        if not self._caller.acquire(blocking=False):
            raise SamplerError(
                "Another thread is in a call of this sampler. Use one thread, or a lock."
            )

    def __exit__(self, *_: object) -> None:
        self._caller.release()

    @property
    def is_streaming(self) -> bool:
        return self._stream is not None and self._stream.blocks_calls

    @property
    def busy(self) -> bool:
        """Whether work has been submitted, other than a stream's, and is not done."""
        stream = self._stream and self._stream.run
        return any(work != stream and not future.done() for work, future in self._queue.copy())

    def in_order(self) -> contextlib.AbstractContextManager[object]:
        """Wait for all that was submitted. Returns the lock to hold during a call."""
        if self._queue:
            self._keep_draining()  # an interrupt may have come between queueing and starting
            for _, future in self._queue.copy():
                if not future.done() and threading.current_thread() is self._thread:
                    raise SamplerError(
                        "A future's callback cannot wait for later calls. Use submit."
                    )
                future.exception()
        return self._running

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

    def open_stream(self, dispatcher: Dispatcher, *, background: bool) -> None:
        self._stream = dispatcher
        if background:
            self.submit(dispatcher.run, background=True)

    def _keep_draining(self) -> None:
        with self._queue_lock:
            if self._queue and (self._thread is None or not self._thread.is_alive()):
                # A daemon that ends with its queue: it delays no exit and keeps no sampler alive.
                self._thread = threading.Thread(target=self._drain, name="mpsampler", daemon=True)
                start_thread(self._thread)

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
            if raised_by_signal_handler(error):
                raise
            future.set_exception(error)
        else:
            future.set_result(result)

    def stop_stream(self) -> None:
        if self._stream is not None:
            self._stream.stop()
