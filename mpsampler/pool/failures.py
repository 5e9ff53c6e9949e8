"""Counting workers' failures, and deciding whether each is rebuilt, retired or given up on."""

import logging
from collections.abc import Iterable

from mpsampler.pool.options import Options
from mpsampler.pool.protocol import Failure

_log = logging.getLogger("mpsampler")


class Failures:
    """One pool's.

    Attributes:
        in_a_row: By worker, for those whose last job failed.
        available: The workers that are neither retired nor retiring.
        retiring: Those that have failed too often, and will be retired if others succeed.
        may_retire: Whether a worker that keeps raising can now leave its work to the others.
        unsaved: What the envs of a rebuilt worker lack, for the warning about its restart.
    """

    def __init__(self, n_workers: int, options: Options) -> None:
        self.in_a_row: dict[int, int] = {}
        self.available = list(range(n_workers))
        self.retiring: dict[int, Failure] = {}
        self.retired: set[int] = set()
        self.restarts = 0
        self.may_retire = False
        self.unsaved = ""
        self._options = options
        self._excused: dict[int, bool] = {}  # by worker, for the first of its failures in a row

    def ends_worker(self, failure: Failure) -> bool:
        return failure.died or self._is_worth_a_restart(failure)

    def _is_worth_a_restart(self, failure: Failure) -> bool:
        return self._options.on_error == "restart" and failure.restart_may_help

    def count(self, worker: int, failure: Failure, *, excused: bool) -> Failure | None:
        """For a failure that has ended its worker. Returns what to raise if it is one too many.

        Args:
            excused: Whether it came from an update that the others may not have tried yet, so
                that their success shows nothing. A worker that began so is not retired.
        """
        count = self.in_a_row[worker] = self.in_a_row.get(worker, 0) + 1
        most = self._options.max_restarts
        if count == 1:
            self._excused[worker] = excused
        may_retire = self.may_retire and not self._excused[worker]
        if count <= most:
            self.note_restart(worker, failure)
        elif may_retire and self._is_worth_a_restart(failure) and len(self.available) > 1:
            self.retiring[worker] = failure
            self.available = [other for other in self.available if other != worker]
        else:
            streak = f" (Failure {count} in a row; max_restarts={most}.)"
            return failure._replace(summary=failure.summary + streak)
        return None

    def note_restart(self, worker: int, failure: Failure) -> None:
        self.restarts += 1
        lost = self.unsaved and f" {self.unsaved} start anew."
        details = f"\n{failure.traceback.rstrip()}" if failure.traceback else ""
        _log.warning("Restarting: worker %d%s%s%s", worker, failure.summary, lost, details)

    def succeeded(self, workers: Iterable[int]) -> None:
        """Workers are retired only once others then succeed: bad input must not cost any."""
        for worker in workers if self.in_a_row else ():
            self.in_a_row.pop(worker, None)
        for worker, failure in list(self.retiring.items()):
            self.retired.add(worker)
            del self.retiring[worker]
            _log.warning(
                "Retiring after %d failures in a row, and the others will do its work: worker %d%s",
                self.in_a_row.pop(worker),
                worker,
                failure.summary,
            )

    def forgive(self, workers: Iterable[int]) -> None:
        """After a call that failed, whose input may have been to blame."""
        self.retiring.clear()
        self.in_a_row.clear()
        self.available = [worker for worker in workers if worker not in self.retired]
