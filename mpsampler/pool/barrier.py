"""One job for each of some workers, which is done again by any that is lost."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from mpsampler.errors import WorkerError
from mpsampler.pool.pool import LOST, WorkerPool


class Barrier:
    """Starts the jobs at once. ``send`` gives a worker its job."""

    def __init__(
        self, pool: WorkerPool, workers: Iterable[int], send: Callable[[int], None]
    ) -> None:
        self._pool, self._send = pool, send
        self._waiting = set(workers)
        self._results: dict[int, Any] = {}
        for worker in sorted(self._waiting):
            send(worker)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all the jobs. False if ``timeout`` seconds passed first."""
        return wait_until(lambda: not self._waiting, self._poll, timeout)

    def results(self) -> dict[int, Any]:
        """Wait, and return the results in the order of the workers. A retired one has none."""
        self.wait()
        return dict(sorted(self._results.items()))

    def values(self) -> list[Any]:
        """After ``wait`` for calls: each env's result, or else the first exception, raised."""
        results = self.results().values()
        for result in results:
            if isinstance(result, WorkerError):
                raise result
        return [value for own in results for value in own]

    def _poll(self, timeout: float | None) -> None:
        for worker, result in self._pool.poll(timeout):
            if worker not in self._waiting:
                continue
            if result is LOST and worker in self._pool.available:
                self._send(worker)
                continue
            self._waiting.remove(worker)
            if result is not LOST:
                self._results[worker] = result


def wait_until(
    is_done: Callable[[], bool], poll: Callable[[float | None], None], timeout: float | None
) -> bool:
    """Poll until ``is_done()``, or at least once if the time runs out first."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while not is_done():
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        poll(left)
        if left == 0:
            return is_done()
    return True
