"""A process of its own for each contender.

No contender then shares threads, an allocator or a garbage collector with another, its CPU time
and memory can be told apart, and a peer that crashes takes nothing else down.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from mpsampler.bench.errors import BenchError
from mpsampler.ipc.process.resources import allowed_cpus

__all__ = ["BenchProcess", "shared_launchers"]

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PATIENCE_SECONDS = 900


class _Launcher:
    """A fresh interpreter that has imported some modules, and forks the contenders' processes.

    Importing torch or a peer takes longer than timing it, so a run does that only once.
    """

    def __init__(self, imports: tuple[str, ...]) -> None:
        self._requests, theirs = Pipe()
        environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_LIMITS, "1"),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        program = [sys.executable, "-P", "-m", "mpsampler.bench.harness.serve"]
        with theirs:
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), *imports],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                process_group=0,
            )
        self._imports = imports

    def fork(self, descriptor: int, scratch: Path) -> int:
        """Start a process that serves on ``descriptor``, and return its id."""
        try:
            self._requests.send(("fork", scratch))
            send_handle(self._requests, descriptor, self._process.pid)
            return int(self._requests.recv())
        except (EOFError, ConnectionError):
            imports = ", ".join(["mpsampler", *self._imports])
            code = self._process.wait()
            raise BenchError(f"the process that imports {imports} ended with code {code}") from None

    def wait(self, pid: int) -> int:
        """The exit code of a process that ``fork`` started. Ask only once."""
        self._requests.send(("wait", pid))
        return int(self._requests.recv())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()


_launchers: dict[tuple[str, ...], _Launcher] = {}
_users = 0


@contextlib.contextmanager
def shared_launchers() -> Iterator[None]:
    """Keep the launchers alive until the outermost such block ends."""
    global _users
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        while _launchers and not _users:
            _launchers.popitem()[1].close()


def _mirror_working_directory(folder: Path) -> None:
    """Let an env read the user's files by relative path, while its logs land in ``folder``."""
    folder.mkdir()
    with contextlib.suppress(OSError):
        for entry in Path.cwd().iterdir():
            if entry.name != "MUJOCO_LOG.TXT":
                (folder / entry.name).symlink_to(entry)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class BenchProcess:
    """Starts a process that calls ``build()``. The first ``receive`` waits for that to finish.

    ``imports`` names slow modules that it will need, and only saves time. With ``cores``, it and
    all that it starts may use only that many, where the system can confine a process.
    """

    def __init__(
        self, build: Callable[[], Any], imports: tuple[str, ...] = (), cores: int | None = None
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(shared_launchers())
            if imports not in _launchers:
                _launchers[imports] = _Launcher(imports)
            self._launcher = _launchers[imports]
            scratch = tempfile.TemporaryDirectory(prefix="mpsampler-bench-")
            self._scratch = Path(stack.enter_context(scratch))
            _mirror_working_directory(self._scratch / "cwd")
            self._connection, theirs = Pipe()
            stack.enter_context(self._connection)
            with theirs:
                self._process = psutil.Process(self._launcher.fork(theirs.fileno(), self._scratch))
            self._resources = stack.pop_all()
        if cores and (allowed := sorted(allowed_cpus())):
            self._process.cpu_affinity(allowed[:cores])
        self.send(build)

    def send(self, request: Callable[..., Any]) -> None:
        """Have the process call ``request`` on the object that it built."""
        # If the process is dead, receive says so.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(cloudpickle.dumps(request))

    def ready(self, timeout: float) -> bool:
        """Whether ``receive`` would not block."""
        # A peer's forked children keep the pipe open, so end-of-file alone can miss a death.
        return self._connection.poll(timeout) or not _alive(self._process)

    def receive(self) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.ready(1.0):
            if time.monotonic() > deadline:
                raise BenchError(f"no answer in {_PATIENCE_SECONDS} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll():
                succeeded, value = self._connection.recv()
                if not succeeded:
                    raise BenchError(value)
                return value
        ending = f"its process ended with code {self._launcher.wait(self._process.pid)}"
        log = (self._scratch / "log").read_text(errors="replace")
        raise BenchError(": ".join([ending, *log.strip().splitlines()[-1:]]))

    def processes(self) -> list[psutil.Process]:
        """This process and all its descendants."""
        if not _alive(self._process):
            return []
        return [self._process, *self._process.children(recursive=True)]

    def close(self) -> None:
        """End the process and all that it started. It holds nothing worth a gentler end."""
        with self._resources:
            processes = self.processes()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._process.is_running():  # true until it has been waited for
                self._launcher.wait(self._process.pid)
            # mpsampler's workers are in other groups and end by themselves when their parent
            # does. Wait, so that their exit does not run into the next measurement.
            deadline = time.monotonic() + 10
            while any(map(_alive, processes)) and time.monotonic() < deadline:
                time.sleep(0.01)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
