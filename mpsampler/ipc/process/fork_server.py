"""One clean interpreter from which workers fork, so that they share its imports and its pages.

It runs none of the user's code. Its parent sends it orders and never waits for an answer on that
socket, so neither an interrupt nor a second thread can put the two out of step.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpsampler.ipc.process import forking, keeper
from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import host, sockets

_SIZE_BYTES = 4
_REAP_SECONDS = 10.0
_MAIN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from mpsampler.ipc.process.fork_server import main; main(*sys.argv[2:])"
)

_servers: "dict[Recipe, ForkServer]" = {}
_servers_lock = threading.RLock()
_tickets = itertools.count(1)


class Recipe(NamedTuple):
    """All that a server's workers have in common. Launchers with equal recipes share a server.

    Attributes:
        command: The interpreter and its flags.
        modules: What it imports before the first fork.
        inherited: Whatever else a child takes from this process, only to be compared.
    """

    command: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    path: tuple[str, ...]
    modules: tuple[str, ...]
    inherited: tuple[object, ...]
    quiet: bool


class ForkServer:
    """The parent's end. It ends with the last of its users."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._users: set[object] = set()
        self._socket, far_end = sockets.pair()
        output = subprocess.DEVNULL if recipe.quiet else None
        with far_end:
            arguments = json.dumps(recipe.path), str(far_end.fileno()), str(os.getpid())
            self._popen = subprocess.Popen(
                [*recipe.command, "-P", "-c", _MAIN, *arguments, *recipe.modules],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                env=dict(recipe.environment),
                process_group=0,  # so that Ctrl-C at a terminal reaches only the parent
            )

    @staticmethod
    def shared(recipe: Recipe, user: object) -> "ForkServer":
        """A running server for the recipe, which ``user`` must ``release``."""
        with _servers_lock:
            server = _servers.get(recipe)
            if server is None or not server.is_running():
                dead, server = server, ForkServer(recipe)
                _servers[recipe] = server
                if dead is not None:
                    dead._socket.close()
            server._users.add(user)
            return server

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def release(self, user: object) -> None:
        """Once all of the user's workers have been reaped. It may be repeated."""
        with _servers_lock:
            self._users.discard(user)
            if not self._users:
                if _servers.get(self._recipe) is self:
                    del _servers[self._recipe]
                self._popen.kill()
                self._popen.wait()
                self._socket.close()

    def fork(self, ticket: int, settings: keeper.Settings, fds: Sequence[int]) -> None:
        """Start a keeper and its worker. If that fails, the far ends of ``fds`` are closed."""
        with ignoring(ConnectionError):
            self._order({"ticket": ticket, "settings": settings}, fds)

    def reap(self, ticket: int) -> None:
        """Kill what is left of a keeper's process group, and wait until it is gone."""
        with ignoring(OSError):  # the server has ended, and its keepers with it
            done, far_end = socket.socketpair()
            with done:
                with far_end:
                    self._order({"reap": ticket}, [far_end.fileno()])
                poller = select.poll()
                poller.register(done, select.POLLIN)
                poller.poll(1000 * _REAP_SECONDS)

    def _order(self, order: dict[str, Any], fds: Sequence[int]) -> None:
        body = json.dumps(order).encode()
        sockets.send(self._socket, len(body).to_bytes(_SIZE_BYTES) + body, fds)


def release(user: object) -> None:
    """Let go of whichever servers ``user`` has asked for."""
    with _servers_lock:
        for server in list(_servers.values()):
            if user in server._users or not server._users:
                server.release(user)


def inheritance() -> tuple[object, ...]:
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


def new_ticket() -> int:
    """What the parent calls a keeper by, since it does not wait to be told its process id."""
    return next(_tickets)


def main(fd: str, parent: str, *modules: str) -> None:
    """The server. Only a worker returns from here, and then exits as any program does."""
    for number in signal.SIGINT, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    for name in modules:
        with contextlib.suppress(Exception):  # a worker that needs it will report the error
            importlib.import_module(name)
    server = os.getpid()
    with socket.socket(fileno=int(fd)) as orders:
        orders.setblocking(True)
        order, (lifeline, queues, stacks) = _serve(orders, int(parent))
    settings = keeper.Settings(*order["settings"])
    keeper.run(settings.enter(), forking.split((lifeline, queues, stacks), server, settings))


def _serve(orders: socket.socket, parent: int) -> tuple[dict[str, Any], list[int]]:
    """Take orders until the parent is gone. In a new child, return the one that it is for."""
    keepers: dict[int, int] = {}  # by ticket
    poller = select.poll()
    poller.register(orders, select.POLLIN)
    # A forked child of the parent keeps the socket open, so end-of-file alone can miss a death.
    while os.getppid() == parent:
        if not poller.poll(500):
            continue
        size, fds, _, _ = socket.recv_fds(orders, _SIZE_BYTES, 3)
        if not size:
            break
        order = json.loads(orders.recv(int.from_bytes(size), socket.MSG_WAITALL))
        try:
            if "reap" in order:
                forking.end(keepers.pop(order["reap"], 0))
                os.write(fds[0], b".")
            else:
                gc.freeze()  # or each child's collector would write to every page, and so copy it
                keepers[order["ticket"]] = pid = os.fork()
                os.setpgid(pid, 0)
                if not pid:
                    return order, fds
        except ConnectionError:
            pass  # the parent has stopped waiting
        except OSError:
            traceback.print_exc()
        for descriptor in fds:
            os.close(descriptor)
    os._exit(0)


def _forget_servers() -> None:
    """In a forked child, to which they do not belong."""
    global _servers_lock
    _inherited.extend(_servers.values())  # or each would warn that its process still runs
    _servers.clear()
    _servers_lock = threading.RLock()


_inherited: list[ForkServer] = []
host.register_at_fork(after_in_child=_forget_servers)
