"""Making a keeper and its worker by forking: from the fork server, or from the caller itself."""

import contextlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from mpsampler.ipc import pickling
from mpsampler.ipc.process import exiting, keeper, openmp
from mpsampler.ipc.signals import ignoring

if sys.platform != "win32":
    from mpsampler.ipc.system.posix import processes

_Descriptors = tuple[int, int, int]  # the lifeline, the queues, and the file for stacks


def split(fds: _Descriptors, parent: int, settings: keeper.Settings) -> socket.socket:
    """Fork. The calling process becomes the keeper; only the worker returns, with its queues."""
    lifeline, queues, stacks = fds
    processes.become_keeper()
    if settings.cpus:
        with contextlib.suppress(OSError):  # they may have been taken away since
            os.sched_setaffinity(0, settings.cpus)
    own_pid, worker = os.getpid(), os.fork()
    if worker:
        try:
            os.close(queues)
            ward = processes.Child(worker, stacks, parent)
            keeper.keep(socket.socket(fileno=lifeline), ward, settings.close_timeout)
        finally:
            os._exit(0)
    os.close(lifeline)
    return processes.join_keeper((own_pid, queues, stacks))


def end(pid: int) -> None:
    """In a keeper's parent: kill its process group, and reap it. It may be repeated."""
    if pid:
        with ignoring(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # is it still ours?
            processes.kill_group(pid)
            os.waitpid(pid, 0)


class Copy:
    """A keeper and a worker that are copies of this process.

    Args:
        prepare: What the copy does before it splits.
    """

    def __init__(
        self,
        serve: Callable[[socket.socket], None],
        settings: keeper.Settings,
        prepare: Callable[[], None],
    ) -> None:
        self._serve, self._settings, self._prepare = serve, settings, prepare
        self._keeper = 0

    def start(self, fds: _Descriptors) -> None:
        for stream in sys.stdout, sys.stderr:  # or the child would print the same text again
            with ignoring(Exception):
                stream.flush()
        openmp.end_idle_threads()
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            # Python drops whatever a signal handler raises in the hooks that run at a fork.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._keeper = os.fork()
            if not self._keeper:
                self._run(fds, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def reap(self) -> None:
        end(self._keeper)

    def _run(self, fds: _Descriptors, parent: int) -> NoReturn:
        """In the child, which must never return into the caller's code."""
        code = 1
        try:
            exiting.disown_exit_work(forked=True)
            exiting.unlock_output()
            os.setpgid(0, 0)
            self._prepare()
            pickling.disown_classes()
            keeper.run(self._serve, split(fds, parent, self._settings))
            exiting.join_threads()
            exiting.do_exit_work()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            keeper.flush_output()
            os._exit(code)
