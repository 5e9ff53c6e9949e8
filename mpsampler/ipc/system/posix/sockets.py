"""Socket pairs, the handles that travel over them, and waiting for them."""

import array
import functools
import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence

from mpsampler.ipc.system import host
from mpsampler.ipc.system.poller import Bell, Poller, Received

assert sys.platform != "win32"

#: A program that restored SIGPIPE's default action must not die of writing to a dead worker.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

_MOST_DESCRIPTORS = 128


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def timeout_option(seconds: int) -> bytes:
    """The value for ``SO_SNDTIMEO`` or ``SO_RCVTIMEO``."""
    return struct.pack("ll", seconds, 0)


def give(sock: socket.socket, handles: Sequence[int]) -> list[int]:
    """What the other end needs to ``take`` these handles. Here they come with the message."""
    return [0] * len(handles)


def take(sock: socket.socket, numbers: Sequence[int]) -> Iterator[int]:
    """The handles that have not come with the message."""
    return iter(())


def send(sock: socket.socket, message: bytes, handles: Sequence[int]) -> None:
    """Send a message that mentions handles, after ``give``."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", handles))] if handles else []
    sent = sock.sendmsg([message], rights, NO_SIGNAL)
    if sent < len(message):
        sock.sendall(memoryview(message)[sent:], NO_SIGNAL)


def receiver(sock: socket.socket, buffer: memoryview) -> Callable[[], Received]:
    """A function that reads into ``buffer``, and answers as ``recvmsg_into`` does."""
    return functools.partial(sock.recvmsg_into, [buffer], socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))


def poller(*, for_many: bool = False) -> tuple[Poller, int]:
    """A new poll set, and how many units of its timeout make a second.

    Args:
        for_many: Spend a descriptor on one whose cost does not grow with its size.
    """
    if sys.platform == "linux" and host.LINUX and for_many:
        return select.epoll(), 1
    return select.poll(), 1000


def open_bell(poller: Poller) -> Bell | None:
    """A counter that wakes ``poller`` at each write, and need never be read, if there is such."""
    if sys.platform != "linux" or not isinstance(poller, select.epoll):
        return None
    bell = Bell(os.eventfd(0))
    poller.register(bell, select.EPOLLIN | select.EPOLLET)
    return bell
