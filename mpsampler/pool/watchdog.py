"""Noticing workers that have stopped making progress."""

import math
import time
from collections.abc import Mapping

from mpsampler.ipc.memory.progress_counters import BEAT, ITEM, PHASE, ProgressCounters
from mpsampler.pool.protocol import UNTIMED_PHASES

#: Without a timeout, this long without progress earns a warning. It is also the least time
#: allowed for starting an interpreter, importing and unpickling.
STALL_SECONDS = 60.0
_LOOKS_PER_TIMEOUT = 20


def poll_seconds(timeout: float | None) -> float:
    """The longest that the parent may wait between two looks."""
    return min(0.1, (timeout or math.inf) / _LOOKS_PER_TIMEOUT)


class Watchdog:
    """Watches the progress counters, and adds up for how long each worker was seen standing."""

    def __init__(self, counters: ProgressCounters) -> None:
        self._counters = counters
        self._seen: dict[int, tuple[tuple[int, int, int], float]] = {}
        self._last_look = 0.0
        #: By ``time.perf_counter``.
        self.next_look = 0.0

    def stalled(
        self, sequences: Mapping[int, int], timeout: float | None
    ) -> list[tuple[int, float]]:
        """The workers that have stood still for too long, with the seconds; each stall once.

        Args:
            sequences: For each worker that should be making progress, its command's number.
        """
        now, found, seen = time.perf_counter(), [], {}
        # After a longer gap, the whole job may have been suspended, the workers with it.
        interval = min(1.0, (timeout or math.inf) / _LOOKS_PER_TIMEOUT)
        watched = min(now - self._last_look, interval + poll_seconds(timeout))
        self._last_look, self.next_look = now, now + interval
        for worker, sequence in sequences.items():
            cells = self._counters.rows[worker]
            mark = sequence, cells[BEAT], cells[ITEM]
            last, stood = self._seen.get(worker, (None, 0.0))
            stood = stood + watched if mark == last else 0.0
            allowed = timeout or STALL_SECONDS
            if cells[PHASE] in UNTIMED_PHASES:
                allowed = max(allowed, STALL_SECONDS)
            if stood > allowed:
                found.append((worker, allowed))
                stood = -math.inf
            seen[worker] = mark, stood
        self._seen = seen
        return found
