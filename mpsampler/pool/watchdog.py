"""Noticing workers that have stopped making progress."""

import time
from collections.abc import Iterable

from mpsampler.ipc.progress_counters import BEAT, ITEM, PHASE, ProgressCounters
from mpsampler.workers.messages import UNTIMED_PHASES

#: Without a timeout, this long without progress earns a warning. It is also the least time
#: allowed for starting an interpreter, importing and unpickling.
STALL_SECONDS = 60.0


class Watchdog:
    """Watches the board during one exchange. Its clocks start at its first look."""

    def __init__(self, board: ProgressCounters, timeout: float | None) -> None:
        self._board = board
        self._timeout = timeout
        self._seen: dict[int, tuple[tuple[int, int], float]] = {}
        self._reported: set[int] = set()

    def forget(self, worker: int) -> None:
        self._seen.pop(worker, None)

    def stalled(self, workers: Iterable[int]) -> list[tuple[int, float]]:
        """The workers that have stood still for too long, with the seconds; each stall once."""
        now, found = time.monotonic(), []
        for worker in workers:
            cells = self._board.rows[worker]
            mark = cells[BEAT], cells[ITEM]
            last, since = self._seen.get(worker, (None, now))
            if mark != last:
                self._seen[worker] = mark, now
                self._reported.discard(worker)
                continue
            allowed = self._timeout or STALL_SECONDS
            if cells[PHASE] in UNTIMED_PHASES:
                allowed = max(allowed, STALL_SECONDS)
            if now - since > allowed and worker not in self._reported:
                self._reported.add(worker)
                found.append((worker, allowed))
        return found
