"""Noticing workers that have stopped making progress."""

import math
import time
from collections.abc import Mapping

from mpsampler.ipc.memory.progress_counters import BEAT, ITEM, PHASE, ProgressCounters
from mpsampler.pool.protocol import UNTIMED_PHASES

#: Without a timeout, this long without progress earns a warning. It is also the least time
#: allowed for starting an interpreter, importing and unpickling.
STALL_SECONDS = 60.0
_LOOK_SECONDS = 0.02


class Watchdog:
    """Watches the progress counters. A worker's clock starts when it is first seen standing."""

    def __init__(self, counters: ProgressCounters) -> None:
        self._counters = counters
        self._seen: dict[int, tuple[tuple[int, int, int], float]] = {}
        self._next_look = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def forget(self, worker: int) -> None:
        self._seen.pop(worker, None)

    def stalled(
        self, sequences: Mapping[int, int], timeout: float | None
    ) -> list[tuple[int, float]]:
        """The workers that have stood still for too long, with the seconds; each stall once.

        Args:
            sequences: For each worker that should be making progress, its command's number.
        """
        now, found, seen = time.monotonic(), [], {}
        self._next_look = now + _LOOK_SECONDS
        for worker, sequence in sequences.items():
            cells = self._counters.rows[worker]
            mark = sequence, cells[BEAT], cells[ITEM]
            last, since = self._seen.get(worker, (None, now))
            allowed = timeout or STALL_SECONDS
            if cells[PHASE] in UNTIMED_PHASES:
                allowed = max(allowed, STALL_SECONDS)
            if mark != last:
                since = now
            elif now - since > allowed:
                found.append((worker, allowed))
                since = math.inf
            seen[worker] = mark, since
        self._seen = seen
        return found
