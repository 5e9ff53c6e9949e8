"""Starting, watching and ending one worker process, from the parent's side."""

import errno
import functools
import mmap
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from mpsampler.errors import SamplerError
from mpsampler.ipc.channel import Channel
from mpsampler.ipc.process import fork_server, forking, keeper, openmp, resources, spawning
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler
from mpsampler.ipc.system import host, memory, processes, sockets
from mpsampler.ipc.system.ward import Ends
from mpsampler.ipc.waiting import Waiter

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
        method: ``"exec"`` for a clean interpreter, or ``"fork"`` for a copy of this one.
        threads: The size of each worker's numeric thread pools.
        close_timeout: Seconds that a worker gets for each part of closing; may be infinite.
        modules: What most workers will import, which a fork server does for them.
        quiet: Give the fork server no output, for workers that will open their own.
    """

    def __init__(
        self,
        serve: Callable[[socket.socket], None],
        method: str,
        threads: int,
        close_timeout: float = keeper.CLOSE_SECONDS,
        modules: Sequence[str] = (),
        *,
        quiet: bool = False,
    ) -> None:
        if method == "fork" and not host.FORKS:
            raise SamplerError(
                'start_method="fork" works only on Linux. Leave it out, and have the workers build '
                "what cannot be pickled: give them a function that makes it. Or use LocalSampler."
            )
        if method != "fork" and (getattr(sys, "frozen", False) or not sys.executable):
            raise SamplerError(
                "Workers need a Python interpreter to start, and a frozen or embedding app has "
                'none that can be run. Use start_method="fork" (on Linux), or LocalSampler.'
            )
        self._serve = serve
        self._method = method
        self._threads = threads
        self.close_timeout = float(close_timeout)
        self._limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
        self.running: set[Process] = set()
        environment = {name: value for name, value in os.environ.items() if _is_passed_on(name)}
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._recipe = fork_server.Recipe(
            (sys.executable, *_flags()),
            tuple(sorted((environment | self._limits).items())),
            _in_use(path),
            (serve.__module__, *modules),
            fork_server.inheritance() if host.FORKS else (),
            quiet,
        )
        os.umask(umask := os.umask(0o077))  # the only way to read it
        self._settings = keeper.Settings(
            serve=f"{serve.__module__}:{serve.__name__}",
            path=path,
            argv=sys.argv[:1],
            folder=os.getcwd(),
            umask=umask,
            close_timeout=self.close_timeout,
            cpus=sorted(resources.allowed_cpus()),
        )

    def close(self) -> None:
        """End whatever an interrupt has left running, and let go of the fork server."""
        for process in list(self.running):
            process.discard()
        fork_server.release(self)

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
        file, stacks = memory.create_file(_STACK_BYTES)
        with open(file, "wb", buffering=0):  # only to close it
            processes.make_room_for_descriptors(file)
            queues, far_queues = sockets.pair()
            lifeline, far_lifeline = sockets.pair()
            queues.settimeout(_SEND_SECONDS)
            process = Process(Channel(queues), lifeline, stacks, self)
            try:
                with far_queues, far_lifeline:
                    self.running.add(process)
                    self._start_keeper(process, queues, Ends(far_lifeline, far_queues, file))
            except BaseException:
                process.discard()
                raise
        return process

    def _start_keeper(self, process: "Process", queues: socket.socket, ends: Ends) -> None:
        if self._method == "fork":
            copy = forking.Copy(self._serve, self._settings, lambda: self._prepare_copy(process))
            process.reap = copy.reap
            copy.start(ends.descriptors())
        elif host.FORKS:
            server = fork_server.ForkServer.shared(self._recipe, self)
            ticket = fork_server.new_ticket()
            process.reap = functools.partial(server.reap, ticket)
            server.fork(ticket, self._settings, ends.descriptors())
        else:
            flags, environment = self._recipe.command[1:], dict(self._recipe.environment)
            process.reap = spawning.spawn(flags, environment, self._settings, queues, ends)

    def _prepare_copy(self, process: "Process") -> None:
        process.release()
        for name in [name for name in os.environ if not _is_passed_on(name)]:
            del os.environ[name]
        os.environ.update(self._limits)
        openmp.limit_threads(self._threads)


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


def _flags() -> list[str]:
    """This interpreter's options, as multiprocessing passes them on, and those that it omits."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += "-X", name if value is True else f"{name}={value}"
    return flags


class Process:
    """A worker and its keeper. The lifeline becomes readable when the worker has ended."""

    def __init__(
        self, channel: Channel, lifeline: socket.socket, stacks: mmap.mmap, launcher: Launcher
    ) -> None:
        self.channel = channel
        self.lifeline = lifeline
        #: Kills what is left of the keeper and the worker, and waits until they are gone.
        self.reap: Callable[[], None] = lambda: None
        #: After ``wait``: whether the worker was killed because it did not close in time.
        self.cut_short = False
        self._launcher = launcher
        self._stacks = stacks
        self._stacks_read = 0
        self._was_asked_to_stop = False
        self._last_words = b""

    def stack(self) -> str:
        """What the worker's threads are doing now. On Windows, nothing while C holds the GIL."""
        self._stacks[:] = bytes(_STACK_BYTES)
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
        data = self._stacks[self._stacks_read :].rstrip(b"\0")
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
        report = self._last_words or self._report(since)
        self._last_words = report or b""
        if self in self._launcher.running:
            self.reap()
            self._launcher.running.remove(self)
        if not report:
            self.cut_short = report is None and self._was_asked_to_stop
            return "lost its keeper process"
        self.cut_short = report.endswith(keeper.CUT_SHORT)
        return processes.describe_exit(int(report.removesuffix(keeper.CUT_SHORT)))

    def _report(self, since: float) -> bytes | None:
        """What the keeper wrote before it ended, or None if it has not ended in its time."""
        if self.lifeline.fileno() < 0:
            return b""
        timeout = self._launcher.close_timeout if self._was_asked_to_stop else _KILL_SECONDS
        deadline, waiter = since + timeout + _KEEPER_SECONDS, Waiter(for_many=False)
        waiter.watch(self.lifeline.fileno())
        while True:
            while not waiter.wait(min(max(0.0, deadline - time.monotonic()), 60)):
                if time.monotonic() >= deadline:
                    return None
            report = b""
            with ignoring(OSError):
                report = self.lifeline.recv(64, socket.MSG_PEEK)
            if not report.startswith(keeper.STILL_CLOSING):
                return report
            self.lifeline.recv(1)
            deadline = time.monotonic() + timeout + _KEEPER_SECONDS

    def discard(self) -> None:
        """Kill it, wait for that, and release it."""
        self.kill()
        self.wait(time.monotonic())
        self.release()

    def release(self) -> None:
        self.channel.close()
        self.lifeline.close()

    def _order(self, order: bytes) -> None:
        with ignoring(OSError):
            self.lifeline.send(order, sockets.NO_SIGNAL)
