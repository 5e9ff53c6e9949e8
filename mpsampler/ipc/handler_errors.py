"""Telling what a signal handler raised from what the code that it interrupted raised.

A handler can raise anything, between any two instructions. The usual one raises TimeoutError,
which is an OSError, so the type of an exception does not say where it came from.
"""

import contextlib
import inspect
import itertools
import signal
import traceback
from types import FrameType


def raised_by_handler(error: BaseException) -> bool:
    """Whether ``error`` came out of a signal handler that is written in Python."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers or _was_called_as_handler(frame) for frame in frames)


def _was_called_as_handler(frame: FrameType) -> bool:
    """Its arguments are a number and the frame that it interrupted, even if it is now removed."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return frame.f_back is not None and any(
        isinstance(number, int) and interrupted is frame.f_back
        for number, interrupted in itertools.pairwise(arguments)
    )


class ignoring(contextlib.suppress):
    """Like ``contextlib.suppress``, but lets through what a signal handler raised."""

    def __exit__(self, kind, error, trace) -> bool:  # type: ignore[no-untyped-def]
        return bool(super().__exit__(kind, error, trace)) and not raised_by_handler(error)
