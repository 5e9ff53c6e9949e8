"""A pair of queues between two processes, over a socket pair."""

import array
import errno
import socket
import struct
import weakref
from collections.abc import Iterable

from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler
from mpsampler.ipc.system import memory, sockets
from mpsampler.ipc.system.poller import Bell

_HEADER = struct.Struct("<qqII")  # tag, bytes that follow, segments attached, segments dropped
_HEADER_SIZE = _HEADER.size
_NUDGE = _HEADER.pack(0, 0, 0, 0)
_BELL_OFFER, _RING = _HEADER.pack(0, 1, 0, 0) + b"b", struct.pack("=Q", 1)
_NEW_FIELDS = 3  # a segment that is attached has its id, its size and its handle
# The socket's buffer takes a message of this size in one system call, so Ctrl-C cannot split it.
_ATOMIC = 96 << 10
_NO_SIGNAL = sockets.NO_SIGNAL
_GONE = (errno.EPIPE, errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN)
_BROKEN = (*_GONE, errno.EAGAIN, errno.ETIMEDOUT)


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
        timeout = sockets.timeout_option(int(sock.gettimeout() or 0))
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _ATOMIC)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _ATOMIC)
        self._socket = sock
        self._buffer = memoryview(bytearray(_ATOMIC))
        self._receive = sockets.receiver(sock, self._buffer)
        self._offered: dict[int, weakref.ref[Segment]] = {}
        self._delivered: set[int] = set()
        self._deaths: list[weakref.ref[Segment]] = []
        self._attached: dict[int, Segment] = {}
        self._leaving: list[Segment | None] = []
        self._bell: Bell | None = None  # the other end's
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
                self._socket.sendall(message, _NO_SIGNAL)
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
        sizes = [segment.size for segment in new.values()]
        handles = [segment.handle for segment in new.values()]
        changes = [*new, *sizes, *sockets.give(self._socket, handles), *dropped]
        body = array.array("q", changes).tobytes() + body
        message = _HEADER.pack(tag, len(body), len(new), len(dropped)) + body
        sockets.send(self._socket, message, handles)
        self._delivered.update(new)
        self._delivered.difference_update(dropped)
        for key in dropped:
            del self._offered[key]
        return message

    def offer_bell(self, bell: Bell | None) -> None:
        """Have the other end's ``nudge`` write to this, which costs less than a message."""
        if bell is not None:
            with ignoring(ConnectionError):  # the next message will tell
                sockets.send(self._socket, _BELL_OFFER, [bell.fileno()])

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
                if total - size == _HEADER_SIZE and not (n_new or n_dropped or fds):  # as is usual
                    return [(tag, data[_HEADER_SIZE:], total)]
            while data:
                data = self._read(data, _HEADER_SIZE, fds)
                tag, size, n_new, n_dropped = _HEADER.unpack_from(data)
                start = _HEADER_SIZE + 8 * (_NEW_FIELDS * n_new + n_dropped)
                stop = _HEADER_SIZE + size
                data = self._read(data, stop, fds)
                if n_new or n_dropped:
                    self._change(array.array("q", data[_HEADER_SIZE:start]), n_new, fds)
                elif not tag and size and fds:
                    self._bell = Bell(fds.pop(0))
                messages.append((tag, data[start:stop], stop))
                data = data[stop:]
        finally:
            for fd in fds:
                memory.close(fd)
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
            count, rights, _, _ = self._receive()
        except OSError as error:
            _raise_if_broken(error)
            raise
        for _, _, packed in rights:
            fds.extend(array.array("i", packed))
        if not count:
            raise ChannelClosedError
        return self._buffer[:count].tobytes()

    def _change(self, changes: "array.array[int]", n_new: int, fds: list[int]) -> None:
        ids, sizes, handles = (changes[i * n_new : (i + 1) * n_new] for i in range(_NEW_FIELDS))
        try:
            fds.extend(sockets.take(self._socket, handles))
        except OSError as error:
            _raise_if_broken(error)
            raise
        if len(fds) < n_new:
            raise OSError("Too many open files to receive shared memory. See ulimit -n.")
        for key in changes[_NEW_FIELDS * n_new :]:
            # A message that arrived just before this one may still refer to it.
            self._leaving.append(self._attached.pop(key, None))
        for key, size in zip(ids, sizes, strict=True):
            if key not in self._attached:
                self._attached[key] = Segment(key, size, fds[0])
            memory.close(fds.pop(0))

    def close(self) -> None:
        self._socket.close()
        self._bell = None
        self._attached.clear()
        self._leaving.clear()


def nudge(channels: Iterable[Channel]) -> None:
    """Wake the other end of each, by its bell or else by an empty message with the tag 0."""
    for channel in channels:
        if (bell := channel._bell) is not None:
            bell.write(_RING)
            continue
        try:
            channel._socket.send(_NUDGE, _NO_SIGNAL)
        except OSError as error:
            if error.errno not in _BROKEN or raised_by_signal_handler(error):
                raise


def _raise_if_broken(error: OSError) -> None:
    if error.errno in _BROKEN and not raised_by_signal_handler(error):
        raise ChannelClosedError from error
