"""Starting, watching and ending one worker process, from the parent's side."""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from mpsampler.errors import SamplerError
from mpsampler.ipc import pickling
from mpsampler.ipc.channel import NO_SIGNAL, Channel
from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.process import exiting, keeper, openmp, resources
from mpsampler.ipc.process.fork_server import ForkServer, Recipe, new_ticket, release
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_KEEPER_SECONDS = 1.5  # for the keeper to end a worker's descendants and report
_LIBRARIES = ("os", "mpsampler", "numpy", "gymnasium", "cloudpickle", "psutil", "torch")
_KILL_SECONDS = 3.0
_STACK_BYTES = 64 << 10
_SEND_SECONDS = 120  # a stopped process reads nothing, and must not block its parent for ever

# An MPI library takes a process that has these for the rank itself, and aborts or hangs in it.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")


class Launcher:
    """Starts processes in the surroundings of the moment it was made, also weeks later.

    Args:
        serve: What each worker runs. It must be importable by its name.
        method: ``"exec"`` for a fork of a clean interpreter, or ``"fork"`` for a copy of this one.
        threads: The size of each worker's numeric thread pools.
        close_timeout: Seconds that a worker gets for each part of closing; may be infinite.
        modules: What most workers will import, which the clean interpreter does for them.
    """

    def __init__(
        self,
        serve: Callable[[socket.socket], None],
        method: str,
        threads: int,
        close_timeout: float = keeper.CLOSE_SECONDS,
        modules: Sequence[str] = (),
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
        self._limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
        self._cpus = sorted(resources.allowed_cpus())
        self.running: set[Process] = set()
        environment = {name: value for name, value in os.environ.items() if _is_passed_on(name)}
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._recipe = Recipe(
            (sys.executable, *_flags()),
            tuple(sorted((environment | self._limits).items())),
            _in_use(path),
            (serve.__module__, *modules),
            _inheritance(),
        )
        os.umask(umask := os.umask(0o077))  # the only way to read it
        self._settings = {
            "serve": f"{serve.__module__}:{serve.__name__}",
            "path": path,
            "argv": sys.argv[:1],
            "folder": os.getcwd(),
            "umask": umask,
            "close_timeout": self.close_timeout,
            "cpus": self._cpus,
        }

    def close(self) -> None:
        """End whatever an interrupt has left running, and let go of the clean interpreter."""
        for process in list(self.running):
            process.kill()
            process.wait(time.monotonic())
            process.release()
        release(self)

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
                self.running.add(process)
                if self._method == "fork":
                    self._fork(process, fds)
                else:
                    process.server = ForkServer.shared(self._recipe, self)
                    process.server.fork(process.ticket, self._settings, fds)
        except BaseException:
            process.kill()
            process.wait(time.monotonic())
            process.release()
            raise
        return process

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
            for name in [name for name in os.environ if not _is_passed_on(name)]:
                del os.environ[name]
            os.environ.update(self._limits)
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


def _is_passed_on(variable: str) -> bool:
    return variable not in openmp.BINDING_VARIABLES and not variable.startswith(_MPI_PREFIXES)


def _in_use(path: list[str]) -> tuple[str, ...]:
    """The path up to the last entry that this package and its libraries need."""
    libraries = [sys.modules.get(name) for name in _LIBRARIES]
    files = [getattr(library, "__file__", None) or "" for library in libraries]
    last = max(
        (i for i, entry in enumerate(path) for file in files if file.startswith(entry)), default=-1
    )
    return tuple(path[: last + 1] or path)


def _inheritance() -> tuple[object, ...]:
    """What a child takes from this process unasked: its output, its rights and its limits."""
    import resource  # Windows has none, and imports this module

    found: list[object] = [os.geteuid(), os.getegid(), os.getpriority(os.PRIO_PROCESS, 0)]
    found += [
        resource.getrlimit(n) for name, n in vars(resource).items() if name.startswith("RLIMIT_")
    ]
    for fd in 1, 2:
        with ignoring(OSError):  # it may be closed
            found.append((fd, (status := os.fstat(fd)).st_dev, status.st_ino))
    return tuple(found)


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
        #: The keeper is a child of this process with this id, or else the server's with the ticket.
        self.keeper_pid = 0
        self.server: ForkServer | None = None
        self.ticket = new_ticket()
        #: After ``wait``: whether the worker was killed because it did not close in time.
        self.cut_short = False
        self._launcher = launcher
        self._stacks = stacks
        self._stacks_read = 0
        self._was_asked_to_stop = False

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
        self._was_asked_to_stop = True
        # Unlike close, shutdown also works while a forked child holds a copy of the socket.
        with ignoring(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def wait(self, since: float) -> str:
        """Wait for the end that was ordered at ``since``, force it if it is late, and name it.

        It can be repeated after an interrupt.
        """
        report = self._report(since)
        if self in self._launcher.running:
            self.server.reap(self.ticket) if self.server else keeper.end(self.keeper_pid)
            self._launcher.running.remove(self)
        if not report:
            self.cut_short = report is None and self._was_asked_to_stop
            return "lost its keeper process"
        self.cut_short = report.endswith(keeper.CUT_SHORT)
        code = int(report.removesuffix(keeper.CUT_SHORT))
        if code >= 0:
            return f"exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def _report(self, since: float) -> bytes | None:
        """What the keeper wrote before it ended, or None if it has not ended in its time."""
        if self.lifeline.fileno() < 0:
            return b""
        timeout = self._launcher.close_timeout if self._was_asked_to_stop else _KILL_SECONDS
        deadline, poller = since + timeout + _KEEPER_SECONDS, select.poll()
        poller.register(self.lifeline, select.POLLIN)
        while True:
            while not poller.poll(1000 * min(max(0.0, deadline - time.monotonic()), 60)):
                if time.monotonic() >= deadline:
                    return None
            report = b""
            with ignoring(OSError):
                report = self.lifeline.recv(64, socket.MSG_PEEK)
            if not report.startswith(keeper.STILL_CLOSING):
                return report
            self.lifeline.recv(1)
            deadline = time.monotonic() + timeout + _KEEPER_SECONDS

    def release(self) -> None:
        self.channel.close()
        self.lifeline.close()

    def _order(self, order: bytes) -> None:
        with ignoring(OSError):
            self.lifeline.send(order, NO_SIGNAL)
