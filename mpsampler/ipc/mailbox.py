"""Numbered requests and their answers in shared memory, between two processes that both spin.

On cold caches a message over a socket takes as long as several steps of a cheap env, and a mailbox
takes no system call. It is only ever a shortcut, because it can neither wake a process nor tell of
its death. Whoever gets no answer soon asks for the same one over the socket.
"""

import platform

#: Whether other CPUs see one CPU's writes in the order in which it made them. Python has no
#: barrier, so elsewhere only a system call orders memory, and nobody may listen to a mailbox.
ORDERED = platform.machine() == "x86_64"

# The parent writes the first two cells, and the worker the others.
_ASKED, _ARGUMENT, _LISTENING, _ANSWERED, _SIZE = range(5)
_HEADER_BYTES = 64
_NOT_HERE = -1


class Mailbox:
    """One process's view of it. Each number is written last, after all that it announces.

    Attributes:
        number: Of the latest request that this process has made or taken.
    """

    def __init__(self, memory: memoryview) -> None:
        self._cells = memory[:_HEADER_BYTES].cast("q")
        self._body = memory[_HEADER_BYTES:]
        self.number = 0

    def ask(self, argument: int) -> int:
        """Make the next request. Returns whether the worker was listening."""
        cells = self._cells
        cells[_ARGUMENT] = argument
        self.number += 1
        cells[_ASKED] = self.number
        return cells[_LISTENING]

    def is_answered(self) -> bool:
        return self._cells[_ANSWERED] == self.number

    def read(self) -> bytes | None:
        """After ``is_answered``: the answer, or None if it must come over the socket."""
        size = self._cells[_SIZE]
        return None if size == _NOT_HERE else self._body[:size].tobytes()

    def listen(self, listening: bool) -> None:
        self._cells[_LISTENING] = listening

    def has_request(self) -> bool:
        return self._cells[_ASKED] != self.number

    def take(self) -> int:
        """After ``has_request``: its argument."""
        self.number = self._cells[_ASKED]
        return self._cells[_ARGUMENT]

    def answer(self, body: bytes | None) -> None:
        """Answer the request that was taken. None, or too many bytes, refer it to the socket."""
        if body is None or len(body) > len(self._body):
            self._cells[_SIZE] = _NOT_HERE
        else:
            self._cells[_SIZE] = size = len(body)
            self._body[:size] = body
        self._cells[_ANSWERED] = self.number
