"""Shared counters, through which a parent watches and cancels its workers without messages."""

from collections.abc import Callable
from typing import Any

# A worker's cells. The worker writes all but CANCEL, which the parent writes; the parent also
# clears DONE and BYTES while the worker is idle.
BEAT, ITEM, PHASE, DONE, BYTES, CANCEL = range(6)

_CELLS = 16  # two cache lines per worker, so that neighbours do not slow each other


class CancelledError(Exception):
    """The parent no longer wants the result of this command."""


def counters_size(n_workers: int) -> int:
    return 8 * _CELLS * n_workers


class ProgressCounters:
    """All workers' cells, in any writable buffer of at least ``counters_size`` bytes."""

    def __init__(self, buffer: Any, n_workers: int) -> None:
        cells = memoryview(buffer)[: counters_size(n_workers)].cast("q")
        self.rows = [cells[w * _CELLS : (w + 1) * _CELLS] for w in range(n_workers)]
        self._columns = [cells[cell::_CELLS] for cell in range(_CELLS)]

    def total(self, cell: int) -> int:
        return sum(self._columns[cell])


class Heartbeat:
    """One worker's view of the board. Without arguments, a view of a private one."""

    def __init__(self, board: ProgressCounters | None = None, worker: int = 0) -> None:
        self.board = board or ProgressCounters(bytearray(counters_size(1)), 1)
        self.cells = self.board.rows[worker]
        self.command = 1
        #: Called at each beat, for a worker that shares its thread with the parent.
        self.listener: Callable[[], None] | None = None

    def beat(self, done: int) -> None:
        """Report progress.

        Raises:
            CancelledError: If the current command was cancelled.
        """
        cells = self.cells
        cells[BEAT] += 1
        cells[DONE] = done
        if cells[CANCEL] >= self.command:
            raise CancelledError
        if self.listener is not None:
            self.listener()

    def enter(self, phase: int) -> None:
        self.cells[PHASE] = phase
        self.cells[BEAT] += 1
