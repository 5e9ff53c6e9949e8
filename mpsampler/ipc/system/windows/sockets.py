"""Socket pairs, the handles that travel over them, and waiting for them."""

import _winapi
import errno
import math
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.ipc.system import host
from mpsampler.ipc.system.poller import READABLE, Bell, Poller, Received

assert sys.platform == "win32"

NO_SIGNAL = 0

_MOST_SOCKETS = 512  # for select

#: The process that holds the handles which are under way on each socket, unless that is this one.
#: It is the worker's keeper, so those of a message that is never read are closed when that ends.
holders: "weakref.WeakKeyDictionary[socket.socket, int]" = weakref.WeakKeyDictionary()


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()  # a TCP connection on loopback
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return ends


def timeout_option(seconds: int) -> bytes:
    """The value for ``SO_SNDTIMEO`` or ``SO_RCVTIMEO``."""
    return struct.pack("L", 1000 * seconds)


def give(sock: socket.socket, handles: Sequence[int]) -> list[int]:
    """Copy handles into the socket's holder, and return its numbers for them.

    So a block lasts until the message about it has been read, even if its maker does not.
    """
    try:
        return copy_handles(handles, holders.get(sock, _winapi.GetCurrentProcess()))
    except OSError as error:
        _raise_if_ended(error)
        raise


def take(sock: socket.socket, numbers: Sequence[int]) -> Iterator[int]:
    """Move the handles that ``give`` has numbered into this process."""
    this = _winapi.GetCurrentProcess()
    move = _winapi.DUPLICATE_SAME_ACCESS | _winapi.DUPLICATE_CLOSE_SOURCE
    try:
        for number in numbers:
            yield _winapi.DuplicateHandle(holders.get(sock, this), number, this, 0, False, move)
    except OSError as error:
        _raise_if_ended(error)
        raise


def _raise_if_ended(error: OSError) -> None:
    if error.errno in (errno.EACCES, errno.EBADF) and not raised_by_signal_handler(error):
        raise OSError(errno.EPIPE, "The keeper has ended") from error


def copy_handles(handles: Sequence[int], process: int) -> list[int]:
    this, same = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
    return [_winapi.DuplicateHandle(this, handle, process, 0, False, same) for handle in handles]


def send(sock: socket.socket, message: bytes, handles: Sequence[int]) -> None:
    """Send a message that mentions handles, after ``give``."""
    sock.sendall(message)


def receiver(sock: socket.socket, buffer: memoryview) -> Callable[[], Received]:
    """A function that reads into ``buffer``, and answers as ``recvmsg_into`` does."""
    return lambda: (sock.recv_into(buffer), [], 0, None)


def poller(*, for_many: bool = False) -> tuple[Poller, int]:
    """A new poll set, and how many units of its timeout make a second."""
    return _Selector(), 1


def open_bell(poller: Poller) -> Bell | None:
    """``select`` takes only sockets, so an empty message has to do."""
    return None


class _Selector:
    def __init__(self) -> None:
        self._fds: set[int] = set()

    def register(self, fd: int, events: int) -> None:
        if len(self._fds) == _MOST_SOCKETS:
            raise ValueError(
                f"On Windows a pool can have {_MOST_SOCKETS // 2} workers at most. "
                "Use fewer, with more envs in each."
            )
        self._fds.add(fd)

    def unregister(self, fd: int) -> None:
        self._fds.remove(fd)

    def poll(self, timeout: float | None) -> list[tuple[int, int]]:
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        while True:
            left = max(0.0, deadline - time.perf_counter())
            ready = self._select(min(left, host.LONGEST_WAIT or left))
            if ready or not left:
                return [(fd, READABLE) for fd in ready]

    def _select(self, seconds: float) -> list[int]:
        if not (fds := self._fds.copy()):  # which select refuses
            time.sleep(seconds)
            return []
        try:
            return select.select(fds, (), (), seconds)[0]
        except OSError as error:
            if fds <= self._fds or raised_by_signal_handler(error):
                raise
            return []  # another thread has unregistered a socket, and closed it
