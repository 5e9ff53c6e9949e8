"""Starting, signalling and ending processes: the parent's side, the keeper's and the worker's."""

import contextlib
import ctypes
import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import host
from mpsampler.ipc.system.ward import Ends, Ward

assert sys.platform != "win32"

#: The order to stop. Not SIGTERM, which means that someone else wants the worker gone, and which
#: SDL takes over.
STOP = signal.SIGRTMIN + 5 if sys.platform == "linux" and host.LINUX else signal.SIGUSR2

_PR_SET_CHILD_SUBREAPER = 36
_OPEN_MAX = 10240  # as many descriptors as macOS promises

_keeper = 0  # in a worker, its keeper's process id


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def make_room_for_descriptors(highest: int) -> None:
    """Raise the soft limit once descriptor ``highest`` is past half of it."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * highest + 64 and soft != hard:
        wanted = 4 * max(soft, highest)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        for limit in wanted, max(soft, min(wanted, _OPEN_MAX)):
            with ignoring(OSError, ValueError):  # a system may allow less than its hard limit
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def spawn(
    keeper: Sequence[str],
    worker: Sequence[str],
    environment: Mapping[str, str],
    channel: socket.socket,
    ends: Ends,
) -> Callable[[], None]:
    """Start a keeper and its worker, each a new interpreter with these arguments.

    The keeper must call ``take_ward``, and the worker ``join_keeper``, with any further arguments.

    Args:
        channel: This process's end of the worker's queues.

    Returns:
        A function that kills what is left of both, and waits for that. It may be repeated.
    """
    fds = ends.descriptors()
    popen = subprocess.Popen(
        [sys.executable, *keeper, *map(str, fds), str(os.getpid()), sys.executable, *worker],
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        env=environment,
        process_group=0,  # so that Ctrl-C at a terminal reaches only the parent
    )

    def reap() -> None:
        if popen.returncode is None:
            kill_group(popen.pid)
            popen.wait()

    return reap


def kill_group(keeper: int) -> None:
    """Until the keeper is reaped, no other process can be given its group's number."""
    for send in os.killpg, os.kill:
        with ignoring(ProcessLookupError, PermissionError):
            send(keeper, signal.SIGKILL)


def take_ward(arguments: Sequence[str]) -> tuple[socket.socket, Ward]:
    """In a keeper that ``spawn`` started: its lifeline and its worker."""
    lifeline, queues, stacks, parent = map(int, arguments[:4])
    become_keeper()
    os.set_inheritable(lifeline, False)
    command = [*arguments[4:], str(os.getpid()), str(queues), str(stacks)]
    worker = os.posix_spawn(command[0], command, os.environ)
    os.close(queues)
    return socket.socket(fileno=lifeline), Child(worker, stacks, parent)


def become_keeper() -> None:
    """Before the worker is started."""
    for number in signal.valid_signals():  # a forked parent's handlers do not belong here
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, _ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1])  # until the keeper can take it
    if host.LINUX:  # the worker's orphans become this process's children, even from other sessions
        with contextlib.suppress(OSError, AttributeError):
            c_library().prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def join_keeper(arguments: Sequence[int | str]) -> socket.socket:
    """In a new worker. Returns its end of the queues."""
    global _keeper
    _keeper, queues, stacks = map(int, arguments)
    signal.signal(signal.SIGINT, _ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.set_inheritable(queues, False)
    os.set_inheritable(stacks, False)
    faulthandler.enable(stacks)
    # No terminal sends SIGWINCH to a background group, and it is ignored until this line.
    faulthandler.register(signal.SIGWINCH, stacks)
    return socket.socket(fileno=queues)


def take_orders() -> None:
    """In a worker, once it handles ``STOP``. Signals come unasked."""


def report_progress() -> None:
    """In a worker that is closing."""
    if _keeper == os.getppid():
        os.kill(_keeper, signal.SIGUSR1)


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by programs that an env starts."""


class Child:
    """A worker that is this keeper's child, in its process group."""

    def __init__(self, pid: int, stacks: int, parent: int) -> None:
        self._pid, self._stacks, self._parent = pid, stacks, parent
        self._descendants: set[psutil.Process] = set()
        self._wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for name in "SIGCHLD", "SIGTERM", "SIGHUP", "SIGPIPE", "SIGUSR1":
            signal.signal(signal.Signals[name], _ignore)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def wait(self, lifeline: socket.socket | None, seconds: float) -> tuple[bool, bool]:
        poller = select.poll()
        poller.register(self._wakeups, select.POLLIN)
        if lifeline is not None:
            poller.register(lifeline, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(1000 * seconds)}
        signals = os.read(self._wakeups, 256) if self._wakeups in ready else b""
        return bool(ready - {self._wakeups}), signal.SIGUSR1 in signals

    def exit_code(self) -> int | None:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self._pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                return None

    def is_orphaned(self) -> bool:
        return os.getppid() != self._parent

    def stop(self) -> None:
        self._note_descendants()
        os.kill(self._pid, STOP)
        os.kill(self._pid, signal.SIGCONT)  # a suspended worker can close its envs too

    def kill(self) -> None:
        self._note_descendants()
        os.kill(self._pid, signal.SIGKILL)

    def dump_stack(self) -> None:
        os.lseek(self._stacks, 0, os.SEEK_SET)  # which moves the worker's position too
        os.kill(self._pid, signal.SIGWINCH)

    def finish(self, lifeline: socket.socket, report: bytes) -> None:
        start, waited, asked = time.monotonic(), 0.0, set()
        # The time is up only after a round of kills, however long this process had no CPU.
        while waited < 1.0 and (left := self._survivors()):
            waited = time.monotonic() - start
            for process in left:
                with contextlib.suppress(psutil.Error):
                    if waited > 0.4:
                        process.kill()
                    elif process.pid not in asked:  # so that it can remove its files first
                        asked.add(process.pid)
                        process.terminate()
            time.sleep(0.01)
        with contextlib.suppress(OSError):
            lifeline.send(report)
        os.killpg(0, signal.SIGKILL)  # where orphans cannot be adopted, most are in this group

    def _note_descendants(self) -> None:
        """Where orphans cannot be adopted, they can be found only while the worker lives."""
        if not host.LINUX:
            self._descendants.update(psutil.Process().children(recursive=True))

    def _survivors(self) -> list[psutil.Process]:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return [process for process in self._descendants if process.is_running()]
        return psutil.Process().children(recursive=True)
