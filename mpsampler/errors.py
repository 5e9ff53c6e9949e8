"""The exceptions that mpsampler raises, and wording errors and warnings for the user."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator

__all__ = [
    "SamplerError",
    "WorkerError",
    "as_value_error",
    "one_line",
    "warn_caller",
    "worker_error_class",
]


class SamplerError(RuntimeError):
    """A sampler could not do what was asked."""


class WorkerError(SamplerError):
    """Env or policy code raised in a worker, or a worker kept dying.

    Attributes:
        worker: The number of the worker.
        remote_traceback: The worker's traceback as text; empty if it left none.
    """

    def __init__(self, message: str, worker: int | None = None, remote_traceback: str = "") -> None:
        BaseException.__init__(self, message)  # not that of the class that it may stand for
        self.worker = worker
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        message = BaseException.__str__(self)
        if not self.remote_traceback:
            return message
        return f"{message}\n\nIn the worker:\n{self.remote_traceback.rstrip()}"


@functools.lru_cache(256)
def worker_error_class(cause: type[BaseException]) -> type[WorkerError]:
    """A ``WorkerError`` that can also be caught as what was raised in the worker."""
    # These would end a loop or the program without a word.
    if issubclass(cause, StopIteration | StopAsyncIteration) or not issubclass(cause, Exception):
        return WorkerError
    if issubclass(WorkerError, cause):
        return WorkerError

    def reduce(error: WorkerError) -> tuple[object, ...]:
        return WorkerError, error.args, vars(error)

    namespace = {"__module__": __name__, "__reduce__": reduce, "__new__": _new_error}
    return type("WorkerError", (WorkerError, cause), namespace)


def _new_error(cls: type[WorkerError], *_: object) -> WorkerError:
    """Without arguments, since ``OSError`` would read an error number from them."""
    return super(WorkerError, cls).__new__(cls)


def one_line(error: BaseException) -> str:
    """The error's message, with its type unless it was written for users. It is never blank."""
    text = " ".join(str(error).partition("\n\nIn the worker:")[0].split())
    ours = type(error).__module__.startswith("mpsampler.")
    if text and (ours or isinstance(error, ValueError | TypeError | OSError | ImportError)):
        return text
    return f"{type(error).__name__}: {text}".rstrip(": ")


@contextlib.contextmanager
def as_value_error(context: str) -> Iterator[None]:
    """Raise whatever the block raises as a one-line ``ValueError`` that starts with ``context``."""
    try:
        yield
    except Exception as error:  # unpickling, and users' modules and envs, can raise anything
        raise ValueError(f"{context}: {one_line(error)}") from error


def warn_caller(message: str) -> None:
    """Give a warning that points to the code that called mpsampler."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mpsampler."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
