"""Starting, watching and ending one worker process, from the parent's side."""

import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from mpsampler.errors import SamplerError
from mpsampler.ipc import pickling
from mpsampler.ipc.channel import NO_SIGNAL, Channel
from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.process import exiting, keeper, openmp, resources
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_KEEPER_SECONDS = 1.5  # for the keeper to end a worker's descendants and report
_STACK_BYTES = 64 << 10
_SEND_SECONDS = 120  # a stopped process reads nothing, and must not block its parent for ever

# Runs the keeper as a script, without importing the package, from a folder or a zip file alike.
_RUN_KEEPER = (
    "import pkgutil, sys; exec(pkgutil.get_importer(sys.argv[1]).find_spec('keeper')"
    ".loader.get_code('keeper'), {'__name__': '__main__'})"
)


class Launcher:
    """Starts processes in the surroundings of the moment it was made, also weeks later.

    Args:
        serve: What each worker runs. It must be importable by its name.
        method: ``"exec"`` for a new interpreter, or ``"fork"`` for a copy of this one.
        threads: The size of each worker's numeric thread pools.
        close_timeout: Seconds that a worker gets to close before it is killed; may be infinite.
    """

    def __init__(
        self,
        serve: Callable[[socket.socket], None],
        method: str,
        threads: int,
        close_timeout: float = keeper.GRACE_SECONDS,
    ) -> None:
        if method != "fork" and (getattr(sys, "frozen", False) or not sys.executable):
            raise SamplerError(
                "Workers need a Python interpreter to start, and a frozen or embedding app has "
                'none that can be run. Use start_method="fork", or LocalSampler.'
            )
        self._serve = serve
        self._method = method
        self._threads = threads
        self.close_timeout = float(close_timeout)
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name not in openmp.BINDING_VARIABLES
        } | dict.fromkeys(_THREAD_LIMITS, str(threads))
        self._folder = os.getcwd()
        self._cpus = sorted(resources.allowed_cpus())
        self.n_cpus = resources.usable_cpus()
        self.running: set[int] = set()  # the process ids of the keepers
        self._keeper_folder = os.path.dirname(os.path.abspath(keeper.__file__))
        self._settings = {
            "path": [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            "argv": sys.argv[:1],
            "module": serve.__module__,
            "name": serve.__name__,
            "parent": os.getpid(),
            "grace": self.close_timeout,
            "cpus": self._cpus,
        }

    def start(self) -> "Process":
        try:
            return self._start()
        except OSError as error:
            if error.errno != errno.EMFILE or raised_by_signal_handler(error):
                raise
            raise SamplerError(
                f"Too many open files to start a worker beside the {len(self.running)} that run. "
                "Raise the limit with ulimit -n, or use fewer workers with more envs in each."
            ) from None

    def _start(self) -> "Process":
        stacks = Segment.create(_STACK_BYTES)
        resources.make_room_for_descriptors(stacks.fd)
        queues, far_queues = socket.socketpair()
        lifeline, far_lifeline = socket.socketpair()
        queues.settimeout(_SEND_SECONDS)
        lifeline.setblocking(True)  # whatever socket.setdefaulttimeout says
        far_lifeline.setblocking(True)
        far_queues.setblocking(True)
        process = Process(Channel(queues), lifeline, stacks.without_descriptor(), self)
        fds = far_lifeline.fileno(), far_queues.fileno(), stacks.fd
        try:
            with far_queues, far_lifeline:
                if self._method == "fork":
                    self._fork(process, fds)
                else:
                    process.popen = self._exec(fds)
                    process.keeper_pid = process.popen.pid
            self.running.add(process.keeper_pid)
        except BaseException:
            process.kill()
            process.wait(time.monotonic())
            process.release()
            raise
        return process

    def _exec(self, fds: tuple[int, int, int]) -> "subprocess.Popen[bytes]":
        settings = json.dumps({**self._settings, "fds": fds})
        folder = None
        with ignoring(OSError):  # it may have been removed
            os.stat(self._folder)
            folder = self._folder
        return subprocess.Popen(
            [sys.executable, *_flags(), "-P", "-c", _RUN_KEEPER, self._keeper_folder, settings],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            env=self._environment,
            cwd=folder,
            process_group=0,  # so that Ctrl-C at a terminal reaches only the parent
        )

    def _fork(self, process: "Process", fds: tuple[int, int, int]) -> None:
        for stream in sys.stdout, sys.stderr:  # or the child would print the same text again
            with ignoring(Exception):
                stream.flush()
        openmp.end_idle_threads()
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            # Python drops whatever a signal handler raises in the hooks that run at a fork.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            process.keeper_pid = os.fork()
            if not process.keeper_pid:
                self._run_forked(process, fds, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run_forked(self, process: "Process", fds: tuple[int, int, int], parent: int) -> NoReturn:
        """In the child, which must never return into the caller's code."""
        code = 1
        try:
            exiting.disown_exit_work(forked=True)
            exiting.unlock_output()
            os.setpgid(0, 0)
            process.release()
            for name in openmp.BINDING_VARIABLES:
                os.environ.pop(name, None)
            os.environ.update({name: self._environment[name] for name in _THREAD_LIMITS})
            openmp.limit_threads(self._threads)
            pickling.disown_classes()
            keeper.split(*fds, parent, self.close_timeout, self._cpus)
            keeper.run(self._serve, fds[1])
            exiting.join_threads()
            exiting.do_exit_work()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            keeper.flush_output()
            os._exit(code)


def _flags() -> list[str]:
    """This interpreter's options, as multiprocessing passes them on, and those that it omits."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += "-X", name if value is True else f"{name}={value}"
    return flags


class Process:
    """A worker and its keeper. The lifeline becomes readable when the worker has ended."""

    def __init__(
        self, channel: Channel, lifeline: socket.socket, stacks: Segment, launcher: Launcher
    ) -> None:
        self.channel = channel
        self.lifeline = lifeline
        self.keeper_pid = 0
        self.popen: subprocess.Popen[bytes] | None = None
        #: After ``wait``: whether the worker was killed because it did not close in time.
        self.cut_short = False
        self._launcher = launcher
        self._stacks = stacks
        self._stacks_read = 0
        self._grace: float | None = None  # known once it has been asked to stop

    def stack(self) -> str:
        """What the worker's threads are doing now, even if one is stuck in C code."""
        self._stacks.memory[:] = bytes(self._stacks.size)
        self._stacks_read = 0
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
        data = self._stacks.memory[self._stacks_read :].rstrip(b"\0")
        self._stacks_read += len(data)
        return data.lstrip(b"\0").decode(errors="replace").split("\nExtension modules:")[0]

    def kill(self) -> None:
        self._order(keeper.KILL)

    def ask_to_stop(self) -> None:
        if self._grace is None:
            # Even a prompt exit takes some CPU, for which the workers of one core take turns.
            launcher = self._launcher
            others = max(0, len(launcher.running) // launcher.n_cpus - 1)
            self._order(keeper.MORE_TIME * others)
            self._grace = launcher.close_timeout + keeper.MORE_SECONDS * others
        # Unlike close, shutdown also works while a forked child holds a copy of the socket.
        with ignoring(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def wait(self, since: float) -> str:
        """Wait for the end that was ordered at ``since``, force it if it is late, and name it.

        It can be repeated after an interrupt.
        """
        grace = keeper.GRACE_SECONDS if self._grace is None else self._grace
        report = self._report(since + grace + _KEEPER_SECONDS)
        self._end_keeper()
        if not report:
            self.cut_short = report is None and self._grace is not None
            return "lost its keeper process"
        self.cut_short = report.endswith(keeper.CUT_SHORT)
        code = int(report.removesuffix(keeper.CUT_SHORT))
        if code >= 0:
            return f"exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def _report(self, deadline: float) -> bytes | None:
        """What the keeper wrote before it ended, or None if it has not ended by ``deadline``."""
        poller = select.poll()
        poller.register(self.lifeline, select.POLLIN)
        while not poller.poll(1000 * min(max(0.0, deadline - time.monotonic()), 60)):
            if time.monotonic() >= deadline:
                return None
        with ignoring(OSError):
            return self.lifeline.recv(64, socket.MSG_PEEK)
        return b""

    def _end_keeper(self) -> None:
        if not self.keeper_pid:
            return
        # Until the keeper is reaped, no other process can be given its group's number.
        for send in os.killpg, os.kill:
            with ignoring(ProcessLookupError, PermissionError):
                send(self.keeper_pid, signal.SIGKILL)
        pid, self.keeper_pid = self.keeper_pid, 0
        self._launcher.running.discard(pid)
        if self.popen is not None:
            self.popen.wait()
        else:
            with ignoring(ChildProcessError):
                os.waitpid(pid, 0)

    def release(self) -> None:
        self.channel.close()
        self.lifeline.close()

    def _order(self, order: bytes) -> None:
        with ignoring(OSError):
            self.lifeline.send(order, NO_SIGNAL)
