"""Getting jobs done by workers that may raise, die or hang."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mpsampler.envs.seeding import derive
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.progress_counters import (
    BYTES,
    CANCEL,
    DONE,
    PHASE,
    ProgressCounters,
    counters_size,
)
from mpsampler.ipc.resources import available_memory
from mpsampler.ipc.segments import Segment
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.desired_state import DesiredState
from mpsampler.pool.options import Options
from mpsampler.pool.watchdog import Watchdog
from mpsampler.workers import messages
from mpsampler.workers.messages import Command, Failure, Holdings, Job, Reply, Setup

_log = logging.getLogger("mpsampler")

_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 5.0  # a cancelled worker that stands still for this long is replaced


@dataclass
class Post:
    """What the parent knows about one worker."""

    next_episode_id: int
    running: bool = False
    pid: int | None = None
    holdings: Holdings = Holdings()  # noqa: RUF009
    incarnations: int = 0
    failures: int = 0  # in a row
    retired: bool = False
    was_called: bool = False


class Supervisor:
    """Sends each worker a job along with whatever updates it lacks, and recovers from failures.

    A reply is the only thing that counts as work done: whatever a worker wrote without replying
    is written again by its successor, or never read.
    """

    def __init__(
        self, backend: Backend, options: Options, factory: Payload, ledger: DesiredState, seed: int
    ) -> None:
        self.backend = backend
        self.ledger = ledger
        self.seed = seed
        self.posts = [Post(worker) for worker in range(len(ledger.recipes))]
        self.restarts = 0
        self.filters: Payload | None = None
        self.closed = False
        self.max_batch_bytes = options.max_batch_bytes or available_memory() // 2
        #: Whether the latest WorkerError came from taking an update, rather than from sampling.
        self.update_failed = False
        self._options = options
        self._factory = factory
        self._board_segment = Segment.create(counters_size(len(self.posts)))
        self.board = ProgressCounters(self._board_segment.memory, len(self.posts))
        backend.board = self.board
        self._number = 0
        self._unsettled = False
        self._retiring: dict[int, Failure] = {}

    def available(self) -> list[int]:
        posts = enumerate(self.posts)
        return [w for w, post in posts if not post.retired and w not in self._retiring]

    def exchange(
        self,
        jobs: Mapping[int, Job],
        *,
        may_retire: bool = False,
        pulse: Callable[[], None] = lambda: None,
    ) -> dict[int, Any]:
        """The result of each job, by worker.

        A worker is missing from it if it was retired, or if it died with the steps that a
        ``Place`` asked for.
        """
        if self._unsettled:
            self._settle()
        self._unsettled = True
        self._number += 1
        try:
            results = self._exchange(jobs, may_retire, pulse)
        except BaseException:
            self.cancel()
            raise
        self._unsettled = False
        return results

    def _exchange(
        self, jobs: Mapping[int, Job], may_retire: bool, pulse: Callable[[], None]
    ) -> dict[int, Any]:
        for worker in jobs:  # all start before any is spoken to, so they load side by side
            if not self.posts[worker].running:
                self._start(worker)
        for worker, job in jobs.items():
            self._send(worker, job)
        waiting, results = set(jobs), {}
        watchdog = Watchdog(self.board, self._options.step_timeout)
        while waiting:
            outcomes = self._receive(waiting, watchdog, self._options.step_timeout, pulse)
            for worker, outcome in outcomes:
                if isinstance(outcome, Reply):
                    if outcome.failure is None:
                        results[worker] = outcome.result
                        waiting.remove(worker)
                        continue
                    outcome = outcome.failure
                job = jobs[worker] if worker in waiting else None
                self._recover(worker, outcome, job, may_retire)
                if worker in self._retiring or isinstance(job, messages.Place) or job is None:
                    waiting.discard(worker)
                else:
                    watchdog.forget(worker)
                    self.clear_progress(worker)
                    self._start(worker)
                    self._send(worker, job)
        return results

    def _receive(
        self,
        waiting: set[int],
        watchdog: Watchdog,
        timeout: float | None,
        pulse: Callable[[], None],
    ) -> list[tuple[int, Reply | Failure]]:
        self.check_open()
        poll = _POLL_SECONDS if timeout is None else min(_POLL_SECONDS, timeout / 4)
        outcomes = self.backend.receive(waiting, self._number, poll, pulse)
        self.check_open()
        if not outcomes:
            pulse()
            for worker, seconds in watchdog.stalled(waiting):
                stack = self.backend.stack(worker)
                what = f" made no progress for {seconds:g} s"
                if timeout is None:
                    advice = "Set step_timeout to have such a worker replaced"
                    _log.warning("Worker %d%s. %s. Its stack:\n%s", worker, what, advice, stack)
                else:
                    self.backend.stop(worker, stuck=True)
                    cause = "step_timeout" if self._options.step_timeout else "in a cancelled call"
                    summary = f"{what} ({cause}) and was killed."
                    outcomes.append((worker, Failure(summary, stack, died=True)))
        for worker, outcome in outcomes:
            post = self.posts[worker]
            if isinstance(outcome, Reply):
                post.pid, post.holdings, post.next_episode_id = outcome[:3]
                self.backend.meter.seconds.append(outcome.seconds)
            else:
                post.running, post.pid = False, None
        return outcomes

    def _start(self, worker: int) -> None:
        post = self.posts[worker]
        post.holdings, post.pid = Holdings(), None
        self.backend.start(worker)
        self.board.rows[worker][PHASE] = messages.LOADING

    def _send(self, worker: int, job: Job) -> None:
        post, recipe, setup = self.posts[worker], self.ledger.recipes[worker], None
        updates = recipe.updates_for(post.holdings)
        if updates and post.running and self.backend.parallel and updates.has_inherited():
            # The worker has changed its only copy, and a new one comes only with a fork.
            post.running = False
            self.backend.stop(worker)
            self._start(worker)
            updates = recipe.updates_for(post.holdings)
        if not post.running:
            # Without the incarnation in its seed, a rebuilt worker would replay old episodes.
            seed = (
                derive(self.seed, "restart", post.incarnations) if post.incarnations else self.seed
            )
            post.incarnations += 1
            setup = Setup(
                self._factory,
                worker,
                len(self.posts),
                seed,
                post.next_episode_id,
                self._board_segment if self.backend.shares_memory else None,
                self.max_batch_bytes,
                self._options.check_finite,
                self._options.threads_per_worker,
            )
        self.backend.send(worker, self._number, Command(setup, updates, job, self.filters))
        post.running = True
        if isinstance(job, messages.Call):
            post.was_called = True

    def _recover(self, worker: int, failure: Failure, job: Job, may_retire: bool) -> None:
        """Clear a failed worker away, so that it is started anew or retired, or else raise."""
        post, options = self.posts[worker], self._options
        updating = self.board.rows[worker][PHASE] in (messages.LOADING, messages.UPDATING)
        restartable = options.on_error == "restart" and failure.restart_may_help
        if not failure.died and (
            not restartable or (isinstance(job, messages.Call) and not updating)
        ):
            raise self._error(worker, failure, updating)
        post.running, post.pid = False, None
        self.backend.stop(worker)
        post.failures += 1
        if post.failures <= options.max_restarts:
            self._note_restart(worker, failure)
        elif may_retire and restartable and len(self.available()) > 1:
            self._retiring[worker] = failure
        else:
            streak = f" (Failure {post.failures} in a row; max_restarts={options.max_restarts}.)"
            raise self._error(worker, failure._replace(summary=failure.summary + streak), updating)

    def _error(self, worker: int, failure: Failure, updating: bool) -> WorkerError:
        self.update_failed = updating
        return WorkerError(f"worker {worker}{failure.summary}", worker, failure.traceback)

    def _note_restart(self, worker: int, failure: Failure) -> None:
        self.restarts += 1
        post = self.posts[worker]
        lost = " Whatever call() changed in its envs is lost." if post.was_called else ""
        post.was_called = False
        details = f"\n{failure.traceback.rstrip()}" if failure.traceback else ""
        _log.warning("Restarting: worker %d%s%s%s", worker, failure.summary, lost, details)

    def _settle(self) -> None:
        """After a call that failed or was interrupted, wait until no worker is still in it."""
        self._number += 1
        waiting = set()
        for worker, post in enumerate(self.posts):
            if post.running and not self.backend.is_intact(worker):
                post.running, post.pid = False, None
                self.backend.stop(worker)
                self._note_restart(worker, Failure(" was cut off in the middle of a message."))
            elif post.running:
                self.backend.send(worker, self._number, Command(None, None, None))
                waiting.add(worker)
        timeout = self._options.step_timeout or _CANCEL_SECONDS
        watchdog = Watchdog(self.board, timeout)
        while waiting:
            for worker, outcome in self._receive(waiting, watchdog, timeout, lambda: None):
                waiting.discard(worker)
                if isinstance(outcome, Failure):
                    self._note_restart(worker, outcome)
        self._unsettled = False

    def prepare(self) -> None:
        """Set all workers' counts of steps and bytes to zero, for a new round of collecting."""
        if self._unsettled:
            self._settle()
        for cells in self.board.rows:
            cells[DONE] = cells[BYTES] = 0

    def workers_are_up_to_date(self) -> bool:
        self.prepare()
        recipes = self.ledger.recipes
        return not any(recipes[w].updates_for(self.posts[w].holdings) for w in self.available())

    def clear_progress(self, worker: int) -> None:
        cells = self.board.rows[worker]
        cells[DONE] = cells[BYTES] = 0

    def end_call(self, *, succeeded: bool) -> None:
        """Workers are retired only by a call that then succeeds: bad input must not cost any."""
        for worker, failure in self._retiring.items() if succeeded else ():
            self.posts[worker].retired = True
            _log.warning(
                "Retiring after %d failures in a row, and the others will cover its share: "
                "worker %d%s",
                self.posts[worker].failures,
                worker,
                failure.summary,
            )
        self._retiring.clear()
        for post in self.posts:
            post.failures = 0

    def cancel(self) -> None:
        for cells in self.board.rows:
            cells[CANCEL] = self._number
        self.backend.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise SamplerError("The sampler is closed.")
