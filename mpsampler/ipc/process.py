"""Starting, watching and ending one worker process, from the parent's side."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from mpsampler.ipc import keeper, pickling
from mpsampler.ipc.channel import NO_SIGNAL, Channel
from mpsampler.ipc.segments import unnamed_file

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_END_SECONDS = keeper.GRACE_SECONDS + 1.5
_SEND_SECONDS = 120  # a stopped process reads nothing, and must not block its parent for ever


class Launcher:
    """Starts processes in the surroundings of the moment it was made, also weeks later."""

    def __init__(self, serve: Callable[[socket.socket], None], method: str, threads: int) -> None:
        self._serve = serve
        self._method = method
        self._environment = {**os.environ, **dict.fromkeys(_THREAD_LIMITS, str(threads))}
        self._folder = os.getcwd()
        self._settings = {
            "path": [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            "argv": sys.argv[:1],
            "module": serve.__module__,
            "name": serve.__name__,
            "parent": os.getpid(),
        }

    def start(self) -> "Process":
        queues, far_queues = socket.socketpair()
        lifeline, far_lifeline = socket.socketpair()
        queues.settimeout(_SEND_SECONDS)
        lifeline.setblocking(True)  # whatever socket.setdefaulttimeout says
        far_lifeline.setblocking(True)
        far_queues.setblocking(True)
        process = Process(Channel(queues), lifeline, unnamed_file())
        with far_queues, far_lifeline:
            fds = far_lifeline.fileno(), far_queues.fileno(), process.stacks
            try:
                if self._method == "fork":
                    process.keeper_pid = self._fork(fds, queues, lifeline)
                else:
                    process.popen = self._exec(fds)
                    process.keeper_pid = process.popen.pid
            except BaseException:
                process.release()
                raise
        return process

    def _exec(self, fds: tuple[int, int, int]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", keeper.__file__, json.dumps({**self._settings, "fds": fds})],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            env=self._environment,
            cwd=self._folder if os.path.isdir(self._folder) else None,
            process_group=0,  # so that Ctrl-C at a terminal reaches only the parent
        )

    def _fork(self, fds: tuple[int, int, int], *near_ends: socket.socket) -> int:
        keeper.flush_output()  # or the child would print the same text again
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            os.setpgid(0, 0)
            for end in near_ends:
                end.close()
            os.environ.update({name: self._environment[name] for name in _THREAD_LIMITS})
            pickling.disown_classes()
            keeper.split(*fds, parent)
            keeper.run_forked(self._serve, fds[1])
        finally:
            os._exit(1)


class Process:
    """A worker and its keeper. The lifeline becomes readable when the worker has ended."""

    def __init__(self, channel: Channel, lifeline: socket.socket, stacks: int) -> None:
        self.channel = channel
        self.lifeline = lifeline
        self.stacks = stacks
        self.keeper_pid = 0
        self.popen: subprocess.Popen[bytes] | None = None
        self._stacks_read = 0

    def stack(self) -> str:
        """What the worker's threads are doing now, even if one is stuck in C code."""
        self._order(keeper.DUMP_STACK)
        text = ""
        for _ in range(20):
            time.sleep(0.025)
            more = self.new_stacks()
            if text and not more:
                break
            text += more
        return text

    def new_stacks(self) -> str:
        """The stacks written since the last look; a crash writes one too."""
        data = os.pread(self.stacks, 1 << 20, self._stacks_read)
        self._stacks_read += len(data)
        return data.decode(errors="replace").split("\nExtension modules:")[0]

    def kill(self) -> None:
        self._order(keeper.KILL)

    def ask_to_stop(self) -> None:
        # Unlike close, shutdown also works while a forked child holds a copy of the socket.
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def wait(self, since: float) -> str:
        """Wait for the end that was ordered at ``since``, force it if it is late, and name it."""
        poller = select.poll()
        poller.register(self.lifeline, select.POLLIN)
        report = b""
        if poller.poll(max(0.0, since + _END_SECONDS - time.monotonic()) * 1000):
            with contextlib.suppress(OSError):
                report = self.lifeline.recv(64)
        if self.keeper_pid:
            # Until the keeper is reaped, no other process can be given its group's number.
            for send in os.killpg, os.kill:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(self.keeper_pid, signal.SIGKILL)
            if self.popen is not None:
                self.popen.wait()
            else:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(self.keeper_pid, 0)
            self.keeper_pid = 0
        if not report:
            return "lost its keeper process"
        code = int(report)
        if code >= 0:
            return f"exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def release(self) -> None:
        self.channel.close()
        self.lifeline.close()
        stacks, self.stacks = self.stacks, -1
        if stacks >= 0:
            os.close(stacks)

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.send(order, NO_SIGNAL)
