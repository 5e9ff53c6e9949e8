"""A pair of queues between two processes, over a socket pair."""

import array
import errno
import os
import socket
import struct
import weakref
from collections.abc import Iterable

from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.signals import raised_by_signal_handler

_HEADER = struct.Struct("<qqII")  # tag, bytes that follow, segments attached, segments dropped
_HEADER_SIZE = _HEADER.size
_NUDGE = _HEADER.pack(0, 0, 0, 0)
_MOST_DESCRIPTORS = 128
# The socket's buffer takes a message of this size in one system call, so Ctrl-C cannot split it.
_ATOMIC = 96 << 10
# A program that restored SIGPIPE's default action must not die of writing to a dead worker.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_BROKEN = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN, errno.EAGAIN)


class ChannelClosedError(Exception):
    """The other end has gone, or has let a message wait for longer than the timeout."""


class Channel:
    """One end of the pair. Each direction has one writer and one reader, so it needs no lock.

    A message is a tag and some bytes. It also attaches the segments that the other end has not
    seen yet, and detaches those that have since died at this end. Both can safely be repeated.
    An interrupt may lose whole messages, but leaves the channel usable unless ``torn`` is set.
    """

    def __init__(self, sock: socket.socket) -> None:
        # The kernel keeps the socket's timeout, because Python would poll before every call.
        timeout = struct.pack("ll", int(sock.gettimeout() or 0), 0)
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _ATOMIC)
        self._socket = sock
        self._room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
        self._buffer = memoryview(bytearray(_ATOMIC))
        self._offered: dict[int, weakref.ref[Segment]] = {}
        self._delivered: set[int] = set()
        self._deaths: list[weakref.ref[Segment]] = []
        self._attached: dict[int, Segment] = {}
        self._leaving: list[Segment | None] = []
        self.torn = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, tag: int, body: bytes, segments: Iterable[Segment] = ()) -> int:
        """Returns the number of bytes sent.

        Raises:
            ChannelClosedError: If the other end is closed.
        """
        new = {}
        for segment in segments:
            if segment.id not in self._delivered:
                new[segment.id] = segment
        self.torn = len(body) > _ATOMIC
        try:
            if new or self._deaths:
                message = self._send_with_changes(tag, body, new)
            else:
                message = _HEADER.pack(tag, len(body), 0, 0) + body
                self._socket.sendall(message, NO_SIGNAL)
        except OSError as error:
            _raise_if_broken(error)
            raise
        self.torn = False
        return len(message)

    def _send_with_changes(self, tag: int, body: bytes, new: dict[int, Segment]) -> bytes:
        self._deaths.clear()
        dropped = [key for key, reference in self._offered.items() if reference() is None]
        for key, segment in new.items():
            self._offered[key] = weakref.ref(segment, self._deaths.append)
        body = array.array("q", [*new, *dropped]).tobytes() + body
        message = _HEADER.pack(tag, len(body), len(new), len(dropped)) + body
        fds = array.array("i", [segment.fd for segment in new.values()])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if new else []
        sent = self._socket.sendmsg([message], rights, NO_SIGNAL)
        if sent < len(message):
            self._socket.sendall(memoryview(message)[sent:], NO_SIGNAL)
        self._delivered.update(new)
        self._delivered.difference_update(dropped)
        for key in dropped:
            del self._offered[key]
        return message

    def attach_again(self) -> None:
        """Assume that the other end has lost the messages that attached segments."""
        self._delivered.clear()

    def receive(self) -> list[tuple[int, bytes, int]]:
        """Block until messages arrive, and return the tag, body and full size of each.

        Raises:
            ChannelClosedError: If the other end is closed.
        """
        self._leaving.clear()
        fds: list[int] = []
        try:
            data, messages = self._read_some(fds), []
            if (total := len(data)) >= _HEADER_SIZE:
                tag, size, n_new, n_dropped = _HEADER.unpack_from(data)
                if total - size == _HEADER_SIZE and not (n_new or n_dropped):  # as is usual
                    return [(tag, data[_HEADER_SIZE:], total)]
            while data:
                data = self._read(data, _HEADER_SIZE, fds)
                tag, size, n_new, n_dropped = _HEADER.unpack_from(data)
                start, stop = _HEADER_SIZE + 8 * (n_new + n_dropped), _HEADER_SIZE + size
                data = self._read(data, stop, fds)
                if n_new or n_dropped:
                    self._change(array.array("q", data[_HEADER_SIZE:start]), n_new, fds)
                messages.append((tag, data[start:stop], stop))
                data = data[stop:]
        finally:
            for fd in fds:
                os.close(fd)
        self.torn = False
        return messages

    def _read(self, data: bytes, size: int, fds: list[int]) -> bytes:
        """``data``, read on until it has at least ``size`` bytes."""
        if len(data) >= size:
            return data
        pieces, missing = [data], size - len(data)
        while missing > 0:
            self.torn = True
            pieces.append(self._read_some(fds))
            missing -= len(pieces[-1])
        return b"".join(pieces)

    def _read_some(self, fds: list[int]) -> bytes:
        try:
            count, rights, _, _ = self._socket.recvmsg_into([self._buffer], self._room)
        except OSError as error:
            _raise_if_broken(error)
            raise
        for _, _, packed in rights:
            fds.extend(array.array("i", packed))
        if not count:
            raise ChannelClosedError
        return self._buffer[:count].tobytes()

    def _change(self, ids: "array.array[int]", n_new: int, fds: list[int]) -> None:
        if len(fds) < n_new:
            raise OSError("Too many open files to receive shared memory. See ulimit -n.")
        for key in ids[n_new:]:
            # A message that arrived just before this one may still refer to it.
            self._leaving.append(self._attached.pop(key, None))
        for key in ids[:n_new]:
            if key not in self._attached:
                self._attached[key] = Segment(fds[0], key)
            os.close(fds.pop(0))

    def close(self) -> None:
        self._socket.close()
        self._attached.clear()
        self._leaving.clear()


def nudge(channels: Iterable[Channel]) -> None:
    """Send each an empty message with the tag 0, only to wake the other end if it is there."""
    for channel in channels:
        try:
            channel._socket.send(_NUDGE, NO_SIGNAL)
        except OSError as error:
            if error.errno not in _BROKEN or raised_by_signal_handler(error):
                raise


def _raise_if_broken(error: OSError) -> None:
    if error.errno in _BROKEN and not raised_by_signal_handler(error):
        raise ChannelClosedError from error
