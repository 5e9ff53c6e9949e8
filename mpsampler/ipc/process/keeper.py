"""The small process that stands between a parent and each worker, and cleans up after it.

A worker stuck in C code cannot notice that its parent has died, and a killed worker cannot end
its own children. The keeper runs no user code, so it can always do both. It holds one end of a
socket, the lifeline: it reads orders there, takes end-of-file as the order to stop, and writes
the worker's exit code once the worker and all of its descendants are gone.
"""

import contextlib
import importlib
import os
import pkgutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from mpsampler.ipc.system import host, processes
from mpsampler.ipc.system.ward import Ward

KILL = b"k"
DUMP_STACK = b"s"
STILL_CLOSING = b"+"  # tells the parent that the worker has been given more time
CUT_SHORT = b"!"  # follows the exit code of a worker that was killed for closing too slowly
CLOSE_SECONDS = 30.0  # for each env to close, by default
_LEAST_START_SECONDS = 3.0

_STOP_SIGNALS = signal.SIGTERM, processes.STOP

#: In a worker that is ending, how far it has come; 0 before.
closing_progress = 0


class Stop(BaseException):
    """Raised in the worker by SIGTERM or the order to stop, so that ``finally`` blocks run."""


class Settings(NamedTuple):
    """What a new interpreter must be told to become a keeper or a worker. It travels as JSON.

    Attributes:
        serve: The name of the function that the worker runs.
    """

    serve: str
    path: list[str]
    argv: list[str]
    folder: str
    umask: int
    close_timeout: float
    cpus: list[int]

    def enter(self) -> Callable[[socket.socket], None]:
        """Take on the caller's surroundings, and return what to run."""
        os.umask(self.umask)
        with contextlib.suppress(OSError):  # it may have been removed
            os.chdir(self.folder)
        importlib.invalidate_caches()
        sys.path[:], sys.argv[:] = self.path, self.argv
        serve: Callable[[socket.socket], None] = pkgutil.resolve_name(self.serve)
        return serve


def keep(lifeline: socket.socket, worker: Ward, close_timeout: float) -> None:
    """In the keeper: carry out orders until the worker has ended, and then report."""
    lifeline.setblocking(True)  # whatever socket.setdefaulttimeout says
    deadline, cut_short, is_closing = None, False, False
    allowed = seconds_to_start_closing(close_timeout)
    while (code := worker.exit_code()) is None:
        if deadline is None:
            has_orders, has_progressed = worker.wait(lifeline, 0.5)
        else:
            has_orders, has_progressed = worker.wait(None, 0.05)
        if has_progressed:
            allowed, is_closing = close_timeout, True
            if deadline is not None:
                deadline = time.monotonic() + allowed
                with contextlib.suppress(OSError):
                    lifeline.send(STILL_CLOSING)
        orders = _read(lifeline) if has_orders else None
        if deadline is not None:
            if time.monotonic() > deadline:
                cut_short = True
                worker.kill()
            elif not is_closing:
                # Python leaves a signal unhandled if it comes just before a call that blocks.
                worker.stop()
        elif orders:
            if KILL in orders:
                worker.kill()
            elif DUMP_STACK in orders:
                worker.dump_stack()
        # A forked child of the parent keeps the lifeline open, so end-of-file can miss a death.
        elif orders == b"" or worker.is_orphaned():
            deadline = time.monotonic() + allowed
            worker.stop()
    worker.finish(lifeline, str(code).encode() + CUT_SHORT * cut_short)


def _read(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(256)
    except OSError:
        return b""


def run(serve: Callable[[socket.socket], None], sock: socket.socket) -> None:
    """In the worker: serve until the queues close or the order to stop comes, and return."""
    host.register_at_fork(after_in_child=_restore_signals)
    sock.setblocking(True)  # whatever socket.setdefaulttimeout says
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, _raise_stop)
        processes.take_orders()
        serve(sock)
        finish_undisturbed()
    except Stop as stop:
        if stop.args[0] != processes.STOP:
            flush_output()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)  # so that the exit code names the cause
    finally:
        # An order may still be on its way. An exiting interpreter drops its handlers before it
        # flushes the user's files, but what it was told to ignore stays ignored.
        signal.signal(processes.STOP, signal.SIG_IGN)
        sock.detach()  # the parent takes the end of the queues for the worker's death


def finish_undisturbed() -> None:
    """In the worker: from here on, no order to stop interrupts the clean-up."""
    for number in _STOP_SIGNALS:
        signal.signal(number, _ignore)
    report_closing(starts=True)


def report_closing(*, starts: bool = False) -> None:
    """In a worker that is ending: one more part is done, so the time-out begins anew."""
    global closing_progress
    if starts or closing_progress:
        closing_progress += 1
        processes.report_progress()


def seconds_to_start_closing(close_timeout: float) -> float:
    """A worker that takes longer to notice the order to stop is stuck outside Python's reach."""
    return min(close_timeout, max(_LEAST_START_SECONDS, close_timeout / 10))


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        try:  # noqa: SIM105  # this runs after every job
            stream.flush()
        except Exception:
            pass


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by programs that an env starts."""


def _raise_stop(number: int, _: object) -> None:
    finish_undisturbed()
    raise Stop(number)


def _restore_signals() -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) in (_raise_stop, _ignore):
            signal.signal(number, signal.SIG_DFL)
