"""Numbered requests and their answers in shared memory, between two processes that both spin.

On cold caches a message over a socket takes as long as several steps of a cheap env, and a mailbox
takes no system call. It is only ever a shortcut, because it can neither wake a process nor tell of
its death. Whoever gets no answer soon asks for the same one over the socket.
"""

import os
import platform
from collections.abc import Sequence

from mpsampler.ipc.waiting import Waiter

#: Whether other CPUs see one CPU's writes in the order in which it made them. Python has no
#: barrier, so elsewhere only a system call orders memory, and nobody may listen to a mailbox.
ORDERED = platform.machine() == "x86_64"

# The parent writes the first two cells, and the worker the others.
_ASKED, _ARGUMENT, _LISTENING, _ANSWERED, _SIZE = range(5)
_HEADER_BYTES = 64
_NOT_HERE = -1


class Mailboxes:
    """The parent's view of all its workers', which it asks together.

    Both sides write each number last, after all that it announces.
    """

    def __init__(self, memories: Sequence[memoryview]) -> None:
        self._boxes = list(map(_parts, memories))
        self._number = 0

    def ask(self, argument: int) -> bool:
        """Make the next request. Returns whether every worker was listening."""
        number = self._number = self._number + 1
        listening = True
        for cells, _ in self._boxes:
            cells[_ARGUMENT] = argument
            cells[_ASKED] = number
            if not cells[_LISTENING]:
                listening = False
        return listening

    def answers(self, waiter: Waiter) -> list[bytes] | None:
        """None if one is not there after a bounded spin, or must come over the socket."""
        os.sched_yield()  # if a worker shares this core, it is usually the last to finish
        answers = []
        for cells, body in self._boxes:
            if cells[_ANSWERED] != self._number and not waiter.spin(self._are_answered):
                return None
            if (size := cells[_SIZE]) == _NOT_HERE:
                return None
            answers.append(body[:size].tobytes() if size else b"")
        return answers

    def _are_answered(self) -> bool:
        for cells, _ in self._boxes:  # noqa: SIM110  # a generator would be one more call
            if cells[_ANSWERED] != self._number:
                return False
        return True


class Mailbox:
    """A worker's view of its own."""

    def __init__(self, memory: memoryview) -> None:
        self._cells, self._body = _parts(memory)
        self._number = 0

    def listen(self, listening: bool) -> None:
        self._cells[_LISTENING] = listening

    def has_request(self) -> bool:
        return self._cells[_ASKED] != self._number

    def take(self) -> int:
        """After ``has_request``: its argument."""
        self._number = self._cells[_ASKED]
        return self._cells[_ARGUMENT]

    def answer(self, body: bytes | None) -> None:
        """Answer the request that was taken. None, or too many bytes, refer it to the socket."""
        if body is None or len(body) > len(self._body):
            self._cells[_SIZE] = _NOT_HERE
        else:
            self._cells[_SIZE] = size = len(body)
            self._body[:size] = body
        self._cells[_ANSWERED] = self._number


def _parts(memory: memoryview) -> tuple[memoryview, memoryview]:
    return memory[:_HEADER_BYTES].cast("q"), memory[_HEADER_BYTES:]
