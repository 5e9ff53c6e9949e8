"""Waiting for another thread, so that Ctrl-C gets through on every system."""

import concurrent.futures
import math
import queue
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import host

T = TypeVar("T")


def interruptibly(wait: Callable[[float | None], object], timeout: float | None = None) -> None:
    """Wait for at most ``timeout`` seconds.

    Args:
        wait: Blocks for at most so many seconds, and says whether what it waits for has come.
    """
    if host.LONGEST_WAIT is None:
        wait(timeout)
        return
    deadline = perf_counter() + (math.inf if timeout is None else timeout)
    while (left := deadline - perf_counter()) > 0 and not wait(min(left, host.LONGEST_WAIT)):
        pass


def next_from(items: "queue.SimpleQueue[T]") -> T:
    """Like ``items.get()``."""
    while True:
        try:
            return items.get(timeout=host.LONGEST_WAIT)
        except queue.Empty:
            pass


def start_thread(thread: threading.Thread) -> None:
    """Like ``thread.start()``, which may put an error about its own lock in place of Ctrl-C's."""
    being_handled = sys.exception()
    try:
        thread.start()
    except RuntimeError as error:
        if error.__context__ is None or error.__context__ is being_handled:
            raise
        raise error.__context__ from None


class Future(concurrent.futures.Future[T]):
    """A future whose waits Ctrl-C can end on every system."""

    def result(self, timeout: float | None = None) -> T:
        interruptibly(self._wait, timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        interruptibly(self._wait, timeout)
        return super().exception(0)

    def _wait(self, seconds: float | None) -> bool:
        with ignoring(TimeoutError):
            super().exception(seconds)
        return self.done()
