"""A process of its own for each contender.

No contender then shares threads, an allocator or a garbage collector with another, its CPU time
and memory can be told apart, and a peer that crashes takes nothing else down.
"""

import contextlib
import pickle
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.serve import FAILED, LOG, serve
from mpsampler.ipc.channel import ChannelClosedError
from mpsampler.ipc.process.launcher import Launcher
from mpsampler.ipc.process.resources import allowed_cpus
from mpsampler.ipc.waiting import Waiter

__all__ = ["BenchProcess", "shared_launchers"]

_PATIENCE_SECONDS = 900

# By what they import first. Importing torch or a peer takes longer than timing it.
_launchers: dict[tuple[str, ...], Launcher] = {}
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


def _mirror_working_directory(folder: Path) -> Path:
    """Let an env read the user's files by relative path, while its logs land in ``folder``.

    Returns the folder to work in, which is the user's own for one who may not make links.
    """
    folder.mkdir()
    try:
        for entry in Path.cwd().iterdir():
            if entry.name != "MUJOCO_LOG.TXT":
                (folder / entry.name).symlink_to(entry, entry.is_dir())
    except OSError:
        return Path.cwd()
    return folder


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
                _launchers[imports] = Launcher(serve, "exec", 1, modules=imports, quiet=True)
            scratch = tempfile.TemporaryDirectory(prefix="mpsampler-bench-")
            self._scratch = Path(stack.enter_context(scratch))
            folder = _mirror_working_directory(self._scratch / "cwd")
            (self._scratch / LOG).touch()
            self._process = _launchers[imports].start()
            stack.callback(self._process.discard)
            self._answers: deque[tuple[int, bytes, int]] = deque()
            self._waiter = Waiter(for_many=False)
            self._waiter.watch(self._process.channel.fileno())
            # A peer's forked children keep the channel open, so end-of-file alone can miss a death.
            self._waiter.watch(self._process.lifeline.fileno())
            self._send((self._scratch, folder))
            self._root = psutil.Process(self.receive())
            self._resources = stack.pop_all()
        if cores and (allowed := sorted(allowed_cpus())):
            self._root.cpu_affinity(allowed[:cores])
        self.send(build)

    def send(self, request: Callable[..., Any]) -> None:
        """Have the process call ``request`` on the object that it built."""
        self._send(request)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ChannelClosedError):  # receive says so
            self._process.channel.send(0, cloudpickle.dumps(message))

    def ready(self, timeout: float) -> bool:
        """Whether ``receive`` would not block."""
        return bool(self._answers or self._waiter.wait(timeout))

    def receive(self) -> Any:
        if not self.ready(_PATIENCE_SECONDS):
            raise BenchError(f"no answer in {_PATIENCE_SECONDS} s")
        channel = self._process.channel
        if not self._answers and channel.fileno() in dict(self._waiter.wait(0)):
            with contextlib.suppress(ChannelClosedError):
                self._answers += channel.receive()
        if self._answers:
            tag, body, _ = self._answers.popleft()
            if tag == FAILED:
                raise BenchError(pickle.loads(body))
            return pickle.loads(body)
        ending = f"its process {self._process.wait(time.monotonic())}"
        log = (self._scratch / LOG).read_text(errors="replace")
        raise BenchError(": ".join([ending, *log.strip().splitlines()[-1:]]))

    def processes(self) -> list[psutil.Process]:
        """This process and all its descendants."""
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def close(self) -> None:
        """End the process and all that it started. It holds nothing worth a gentler end."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
