"""Shared counters, through which a parent watches and cancels its workers without messages."""

from collections.abc import Callable

from mpsampler.ipc.memory.segments import Segment

# A worker's cells. BEAT rises while it makes progress, ITEM is the env that it is working on,
# PHASE what it is doing, and UPDATE the serial number of the payload that it is applying. DONE and
# BYTES measure its batch so far. WAITING is 1 more than the group whose turn it waits for, or 0.
# The parent writes CANCEL, and others only while the worker idles.
BEAT, ITEM, PHASE, UPDATE, DONE, BYTES, WAITING, PID, CANCEL = range(9)

# The exchange's cells lie on cache lines of their own, since the other side spins on them. There is
# a TURN for each group of envs. Only the first worker's PARENT_ASLEEP is used.
TURN, ASLEEP, PARENT_ASLEEP = 16, 18, 24

_CELLS = 32


class CancelledError(Exception):
    """The parent no longer wants the result of this command."""


def counters_size(n_workers: int) -> int:
    return 8 * _CELLS * n_workers


class ProgressCounters:
    """All workers' cells, in a segment of ``counters_size`` bytes, or else in private memory."""

    def __init__(self, n_workers: int, segment: Segment | None = None) -> None:
        size = counters_size(n_workers)
        cells = memoryview(segment.memory if segment else bytearray(size))[:size].cast("q")
        self.rows = [cells[w * _CELLS : (w + 1) * _CELLS] for w in range(n_workers)]
        self.columns = [cells[cell::_CELLS] for cell in range(_CELLS)]

    def total(self, cell: int) -> int:
        return sum(self.columns[cell])


class Heartbeat:
    """One worker's view of the counters. Without arguments, a view of private ones."""

    def __init__(self, counters: ProgressCounters | None = None, worker: int = 0) -> None:
        self.counters = counters or ProgressCounters(1)
        self.cells = self.counters.rows[worker]
        #: The sequence number of the command that the worker is on.
        self.sequence = 1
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
        if cells[CANCEL] >= self.sequence:
            raise CancelledError
        if self.listener is not None:
            self.listener()

    def enter(self, phase: int) -> None:
        self.cells[PHASE] = phase
        self.cells[BEAT] += 1
