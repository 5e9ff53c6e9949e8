"""Signals: stopping a command in good order, and recognising what a handler has raised."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Self

__all__ = ["StopSignals", "ignoring", "raised_by_signal_handler"]

if sys.platform == "win32":
    _HANG_UP = signal.SIGBREAK  # from Ctrl-Break, or a console that is closed
else:
    _HANG_UP = signal.SIGHUP


def raised_by_signal_handler(error: BaseException) -> bool:
    """Whether ``error`` only passed through the code that was running, and so is not its fault.

    A handler may raise any type, and may have been removed since. But it alone is called with a
    signal's number and then the frame that it interrupted.
    """
    # Not the frame that caught it: reading its variables would tie it and the error in a cycle.
    for frame, _ in itertools.islice(traceback.walk_tb(error.__traceback__), 1, None):
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
        for number, interrupted in itertools.pairwise(arguments):
            if type(number) is int and inspect.isframe(interrupted) and interrupted is frame.f_back:
                return True
    return False


class ignoring(contextlib.suppress):
    """Like ``contextlib.suppress``, but lets through what a signal handler raised."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if error is None or not super().__exit__(kind, error, trace):
            return False
        return not raised_by_signal_handler(error)


class StopSignals:
    """Within a ``with`` block on the main thread, each stop signal raises ``KeyboardInterrupt``.

    Args:
        defer: If given, the first signal only prints this message and is noted in ``received``,
            so that the command can finish what it is doing.

    Attributes:
        received: The numbers of the signals so far.
    """

    def __init__(self, defer: str | None = None) -> None:
        self.received: list[int] = []
        self._defer = defer
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # as it is under nohup
                numbers.append(_HANG_UP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def ignore(self) -> None:
        """For the rest of the block, so that an impatient Ctrl-C cannot abort the last save."""
        for number in self._previous:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, _: object) -> None:
        if number == _HANG_UP and number in self.received:
            return  # both the shell and the terminal may send one
        self.received.append(number)
        if self._defer is None or len(self.received) > 1:
            raise KeyboardInterrupt
        # Not print: the signal may have arrived in the middle of one.
        with contextlib.suppress(OSError):
            os.write(2, f"\n{self._defer}\n".encode())
