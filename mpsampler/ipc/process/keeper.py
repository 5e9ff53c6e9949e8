"""The small process that stands between a parent and each worker, and cleans up after it.

A worker stuck in C code cannot notice that its parent has died, and a killed worker cannot end
its own children. The keeper runs no user code, so it can always do both. It holds one end of a
socket, the lifeline: it reads orders there, takes end-of-file as the order to stop, and writes
the worker's exit code once the worker and all of its descendants are gone.
"""

import contextlib
import faulthandler
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from mpsampler.ipc.signals import ignoring

KILL = b"k"
DUMP_STACK = b"s"
STILL_CLOSING = b"+"  # tells the parent that the worker has been given more time
CUT_SHORT = b"!"  # follows the exit code of a worker that was killed for closing too slowly
CLOSE_SECONDS = 30.0  # for each env to close, by default
_LEAST_START_SECONDS = 3.0

# Not SIGTERM, which means that someone else wants the worker gone, and which SDL takes over.
_STOP = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else signal.SIGTERM

_PR_SET_CHILD_SUBREAPER = 36

_keeper = 0  # in a worker, its keeper's process id
#: In a worker that is ending, how far it has come; 0 before.
closing_progress = 0


class Stop(BaseException):
    """Raised in the worker by SIGTERM or the order to stop, so that ``finally`` blocks run."""


def split(
    lifeline: int, queues: int, stacks: int, parent: int, close_timeout: float, cpus: list[int]
) -> None:
    """Fork. The calling process becomes the keeper; only the worker returns."""
    for number in signal.valid_signals():  # a forked parent's handlers do not belong here
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, _ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1])  # until the keeper can take it
    if cpus:
        with contextlib.suppress(OSError):  # they may have been taken away since
            os.sched_setaffinity(0, cpus)
    _adopt_orphans()
    own_pid, worker = os.getpid(), os.fork()
    if worker:
        try:
            os.close(queues)
            _keep(worker, lifeline, stacks, parent, close_timeout)
        finally:
            os._exit(0)
    global _keeper
    _keeper = own_pid
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.close(lifeline)
    os.set_inheritable(queues, False)
    os.set_inheritable(stacks, False)
    faulthandler.enable(stacks)
    # No terminal sends SIGWINCH to a background group, and it is ignored until this line.
    faulthandler.register(signal.SIGWINCH, stacks)


def run(serve: Callable[[socket.socket], None], queues: int) -> None:
    """In the worker: serve until the queues close or the order to stop comes, and return."""
    os.register_at_fork(after_in_child=_restore_signals)
    sock = socket.socket(fileno=queues)
    sock.setblocking(True)  # whatever socket.setdefaulttimeout says
    try:
        for number in signal.SIGTERM, _STOP:
            signal.signal(number, _raise_stop)
        serve(sock)
        finish_undisturbed()
    except Stop as stop:
        if stop.args[0] != _STOP:
            flush_output()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)  # so that the exit code names the cause
    finally:
        sock.detach()  # the parent takes the end of the queues for the worker's death


def finish_undisturbed() -> None:
    """In the worker: from here on, no order to stop interrupts the clean-up."""
    for number in signal.SIGTERM, _STOP:
        signal.signal(number, _ignore)
    report_closing(starts=True)


def report_closing(*, starts: bool = False) -> None:
    """In a worker that is ending: one more part is done, so the time-out begins anew."""
    global closing_progress
    if starts or closing_progress:
        closing_progress += 1
        if _keeper == os.getppid():
            os.kill(_keeper, signal.SIGUSR1)


def seconds_to_start_closing(close_timeout: float) -> float:
    """A worker that takes longer to notice the order to stop is stuck outside Python's reach."""
    return min(close_timeout, max(_LEAST_START_SECONDS, close_timeout / 10))


def end(pid: int) -> None:
    """In a keeper's parent: kill its process group, and reap it. It may be repeated."""
    if not pid:
        return
    with ignoring(ChildProcessError):
        # Until the keeper is reaped, no other process can be given its group's number.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for send in os.killpg, os.kill:
            with ignoring(ProcessLookupError, PermissionError):
                send(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        try:  # noqa: SIM105  # this runs after every job
            stream.flush()
        except Exception:
            pass


def _ignore(*_: Any) -> None:
    """Unlike SIG_IGN, a handler is not inherited by programs that an env starts."""


def _raise_stop(number: int, _: object) -> None:
    finish_undisturbed()
    raise Stop(number)


def _restore_signals() -> None:
    for number in signal.SIGTERM, _STOP:
        if signal.getsignal(number) in (_raise_stop, _ignore):
            signal.signal(number, signal.SIG_DFL)


def _adopt_orphans() -> None:
    """Have the worker's orphans become this process's children, even from other sessions."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _keep(worker: int, lifeline: int, stacks: int, parent: int, close_timeout: float) -> None:
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1:
        signal.signal(number, _ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    poller.register(wakeups, select.POLLIN)
    deadline, cut_short, is_closing = None, False, False
    allowed = seconds_to_start_closing(close_timeout)
    while (code := _reap(worker)) is None:
        ready = dict(poller.poll(500 if deadline is None else 50))
        if wakeups in ready and signal.SIGUSR1 in os.read(wakeups, 256):
            allowed, is_closing = close_timeout, True
            if deadline is not None:
                deadline = time.monotonic() + allowed
                with contextlib.suppress(OSError):
                    os.write(lifeline, STILL_CLOSING)
        orders = None
        if lifeline in ready:
            try:
                orders = os.read(lifeline, 256)
            except OSError:
                orders = b""
        if deadline is not None:
            if time.monotonic() > deadline:
                cut_short = True
                os.kill(worker, signal.SIGKILL)
            elif not is_closing:
                # Python leaves a signal unhandled if it comes just before a call that blocks.
                os.kill(worker, _STOP)
        elif orders:
            if KILL in orders:
                os.kill(worker, signal.SIGKILL)
            elif DUMP_STACK in orders:
                os.lseek(stacks, 0, os.SEEK_SET)  # which moves the worker's position too
                os.kill(worker, signal.SIGWINCH)
        # A forked child of the parent keeps the lifeline open, so end-of-file can miss a death.
        elif orders == b"" or os.getppid() != parent:
            poller.unregister(lifeline)
            deadline = time.monotonic() + allowed
            os.kill(worker, _STOP)
            os.kill(worker, signal.SIGCONT)  # a suspended worker can close its envs too
    _end_descendants()
    with contextlib.suppress(OSError):
        os.write(lifeline, str(code).encode() + CUT_SHORT * cut_short)
    os.killpg(0, signal.SIGKILL)  # where orphans cannot be adopted, they are still in this group


def _reap(worker: int) -> int | None:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status)
        if pid == 0:
            return None


def _end_descendants() -> None:
    start = time.monotonic()
    asked = set()
    while time.monotonic() - start < 1.0:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() - start > 0.4:
                    child.kill()
                elif child.pid not in asked:  # so that it can remove its files first
                    asked.add(child.pid)
                    child.terminate()
        time.sleep(0.01)
