"""A pair of queues between two processes, over a socket pair."""

import array
import os
import socket
import struct
import weakref
from collections.abc import Iterable

from mpsampler.ipc.segments import Segment

_HEADER = struct.Struct("<qqII")  # tag, bytes that follow, segments attached, segments dropped
_MOST_DESCRIPTORS = 64


class Channel:
    """One end of the pair. Each direction has one writer and one reader, so it needs no lock.

    A message is a tag and some bytes. It also attaches the segments that the other end has not
    seen yet, and detaches those that have since died at this end.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._room = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
        self._shared: dict[int, weakref.ref[Segment]] = {}
        self._dropped: list[int] = []
        self._attached: dict[int, Segment] = {}
        #: True if an interrupt left a message half moved, after which the stream is unusable.
        self.torn = False
        self.last_size = 0  # of the latest message received

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, tag: int, body: bytes, segments: Iterable[Segment] = ()) -> int:
        """Returns the number of bytes sent.

        Raises:
            ConnectionError: If the other end is closed.
        """
        self.torn = True
        new = {segment.id: segment for segment in segments if segment.id not in self._shared}
        if new or self._dropped:
            message = self._send_with_changes(tag, body, new)
        else:
            message = _HEADER.pack(tag, len(body), 0, 0) + body
            self._socket.sendall(message, _NO_SIGNAL)
        self.torn = False
        return len(message)

    def _send_with_changes(self, tag: int, body: bytes, new: dict[int, Segment]) -> bytes:
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        for key in dropped:
            del self._shared[key]
        note = self._dropped.append
        for key, segment in new.items():
            self._shared[key] = weakref.ref(segment, lambda _, key=key: note(key))  # type: ignore[misc]
        body = array.array("q", [*new, *dropped]).tobytes() + body
        message = _HEADER.pack(tag, len(body), len(new), len(dropped)) + body
        fds = array.array("i", [segment.fd for segment in new.values()])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if new else []
        sent = self._socket.sendmsg([message], rights, _NO_SIGNAL)
        if sent < len(message):
            self._socket.sendall(memoryview(message)[sent:], _NO_SIGNAL)
        return message

    def receive(self) -> tuple[int, bytes]:
        """Block until a message arrives, and return its tag and its bytes.

        Raises:
            ConnectionError: If the other end is closed.
        """
        self.torn = True
        header, rights, _, _ = self._socket.recvmsg(_HEADER.size, self._room)
        fds = [fd for _, _, data in rights for fd in array.array("i", data)]
        try:
            tag, size, n_new, n_dropped = _HEADER.unpack(self._complete(header, _HEADER.size))
            body = self._complete(b"", size)
            self.last_size = _HEADER.size + size
            if n_new or n_dropped:
                if len(fds) < n_new:
                    raise OSError("Too many open files to receive shared memory. See ulimit -n.")
                ids = array.array("q", body[: 8 * (n_new + n_dropped)])
                for key in ids[n_new:]:
                    del self._attached[key]
                for key, fd in zip(ids, fds, strict=False):
                    self._attached[key] = Segment(fd, key)
                body = body[8 * len(ids) :]
        finally:
            for fd in fds:
                os.close(fd)
        self.torn = False
        return tag, body

    def close(self) -> None:
        self._socket.close()
        self._attached.clear()

    def _complete(self, data: bytes, size: int) -> bytes:
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise ConnectionResetError("The other end of the channel is closed.")
            data += more
        return data


# A program that restored SIGPIPE's default action must not die of writing to a dead worker.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
