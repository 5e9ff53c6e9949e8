"""Getting jobs done by workers that may raise, die or hang."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from mpsampler.caller.context import CallerContext
from mpsampler.data.layout import Target
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import BYTES, CANCEL, DONE, PHASE, UPDATE
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.ipc.process.resources import available_memory
from mpsampler.policies.remote import InferenceRequest
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.desired_state import DesiredState
from mpsampler.pool.driver import Driver
from mpsampler.pool.options import Options
from mpsampler.pool.protocol import (
    LOADING,
    NOTHING,
    RUNNING,
    Call,
    Command,
    Failure,
    Holdings,
    Job,
    Reply,
    Setup,
    Updates,
)
from mpsampler.pool.watchdog import Watchdog
from mpsampler.seeding.generators import derive

_log = logging.getLogger("mpsampler")

_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 5.0  # a cancelled worker that stands still for this long is replaced

#: In place of a result: the worker has failed, and all that it held is gone.
LOST: Final = object()


@dataclass(slots=True)
class WorkerRecord:
    """What the parent knows about one worker."""

    next_episode_id: int
    running: bool = False
    pid: int | None = None
    holdings: Holdings = NOTHING
    #: The number of its latest command, the command, and the state that it was sent under.
    sequence: int = 0
    command: Command | None = None
    state: DesiredState | None = None
    #: Whatever must stay alive until it replies, because it may still use that memory.
    pinned: tuple[object, ...] = ()
    unanswered: int = 0  # of its requests for inference
    #: The outline of its envs, and the serial number of the env update that gave them.
    outline: tuple[str, int] = ("", 0)
    registry: CallerContext | None = None
    incarnations: int = 0
    failures: int = 0  # in a row
    retired: bool = False
    was_called: bool = False


class WorkerPool:
    """Sends each worker a job along with whatever updates it lacks, and recovers from failures.

    A worker has one job at a time. Its reply is the only thing that counts as work done: whatever
    it wrote without replying is written again by its successor, or never read.

    Use it between ``begin`` and ``end``. If an exception comes between them, from anywhere, the
    next ``begin`` cancels the jobs that were left and learns from each worker what it holds.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        segments: SegmentPool,
        make_driver: Callable[[Any, int, WorkerContext], Driver],
        factory: Payload,
        state: DesiredState,
        seed: int,
    ) -> None:
        self.backend = backend
        self.options = options
        self.segments = segments
        self.factory = factory
        self.seed = seed
        #: What the next jobs are sent under, and the latest state that workers have accepted.
        self.state = self.accepted = state
        #: The observation filters and the reset options.
        self.settings: tuple[Payload | None, Payload | None] = None, None
        #: The caller's env ids, if it has looked at them since the pool was made.
        self.registry: CallerContext | None = None
        self.records = [WorkerRecord(worker) for worker in range(len(state.workers))]
        #: The workers that are not retired, and those of them that have a job.
        self.available = list(range(len(self.records)))
        self.busy: set[int] = set()
        self.restarts = 0
        self.closed = False
        #: What the envs of a rebuilt worker lack, for the warning about its restart.
        self.unsaved = ""
        self.max_batch_bytes = options.max_batch_bytes or available_memory() // 2
        #: If the latest WorkerError came from taking an update, that payload's serial number.
        self.failed_update = 0
        self.counters = backend.open(len(self.records))
        self._make_driver = make_driver
        self.context = CallerContext.capture() if backend.parallel else None
        self._watchdog = Watchdog(self.counters)
        self._timeout = options.step_timeout
        self._in_use = self._may_retire = False
        #: The workers that have left ``available``, and will be retired if others succeed.
        self.retiring: dict[int, Failure] = {}

    def begin(self, *, may_retire: bool = False) -> list[int]:
        """Returns the workers that an exception has left without their agent, and its memory.

        With ``may_retire``, a worker that keeps raising can leave its work to the others.
        """
        self.check_open()
        without_agent = []
        if self._in_use:
            self._settle()
            for worker, state in enumerate(self.state.workers):
                if self.records[worker].holdings[0] != state.holdings()[0]:
                    without_agent.append(worker)
        self.backend.wait_for(every_worker=True)
        self._in_use, self._may_retire, self.failed_update = True, may_retire, 0
        return without_agent

    def end(self) -> None:
        """All jobs have been done."""
        self.accepted = self.state
        self.succeeded(self.available)
        self._in_use = False

    def succeeded(self, workers: Iterable[int]) -> None:
        """Workers are retired only once others then succeed: bad input must not cost any."""
        for worker in workers:
            self.records[worker].failures = 0
        while self.retiring:
            worker, failure = self.retiring.popitem()
            self.records[worker].retired = True
            _log.warning(
                "Retiring after %d failures in a row, and the others will do its work: worker %d%s",
                self.records[worker].failures,
                worker,
                failure.summary,
            )

    def send(self, worker: int, job: Job, target: Target | None = None, pin: object = None) -> None:
        """Give an idle worker a job, first starting it if it is not running.

        Args:
            target: Where the job writes. ``pin`` is kept for as long as it may.
        """
        record, state = self.records[worker], self.state
        own = state.workers[worker]
        params, updates = own.missing_from(record.holdings)
        if updates and record.running and self.backend.parallel and updates.has_inherited():
            # The worker has changed its only copy, and a new one comes only with a fork.
            self._stop(worker)
        if not record.running:
            params, updates = own.missing_from(NOTHING)
            updates = (updates or Updates(None, (), False))._replace(setup=self._start(worker))
        if updates is not None and updates.envs:
            outline, serial = record.outline
            updates = updates._replace(
                registry=None if record.registry == self.registry else self.registry,
                outline=outline if serial == own.envs_serial() else None,
            )
        command = Command(job, state.version, target, params, self.settings, updates)
        record.state, record.pinned = state, (command, pin)
        self._send(worker, record, command)
        record.running = True
        if updates is not None and updates.registry is not None:
            record.registry = updates.registry

    def follow_up(self, worker: int, job: Job, target: Target, pin: object) -> None:
        """Send the second half of a job, without the updates that have come since the first.

        A worker that has died in between gets nothing: ``poll`` has already listed it as ``LOST``.
        """
        record = self.records[worker]
        if record.running and (first := record.command) is not None:
            command = Command(job, first.version, target, (), first.settings)
            record.pinned = command, pin
            self._send(worker, record, command)

    def _send(self, worker: int, record: WorkerRecord, command: Command) -> None:
        record.sequence += 1
        record.command, record.unanswered = command, 0
        self.busy.add(worker)
        self.backend.send(worker, record.sequence, command)

    def expect(self, worker: int, outline: str) -> None:
        """Note what the worker's present envs are like, so that rebuilt ones can be checked."""
        self.records[worker].outline = outline, self.state.workers[worker].envs_serial()

    def answer(self, worker: int, answer: Payload) -> None:
        """Answer a worker's oldest ``InferenceRequest``. It has two at most."""
        record = self.records[worker]
        record.unanswered -= 1
        self._watchdog.forget(worker)
        record.pinned = (*record.pinned[:2], *record.pinned[2:][-1:], answer)
        self.backend.answer(worker, record.sequence, answer)

    def poll(self, timeout: float = _POLL_SECONDS) -> list[tuple[int, Any]]:
        """Wait for some workers' results, each of which may be ``LOST`` or an ``InferenceRequest``.

        It returns none after ``timeout`` seconds. A lost worker is rebuilt by its next ``send``,
        unless it has left ``available``.

        Raises:
            WorkerError: If the user's code raised, or a worker has failed too often.
        """
        results = self._receive(timeout, self._timeout)
        for index, (worker, outcome) in enumerate(results):
            failure = outcome.failure if type(outcome) is Reply else outcome
            if failure is None:
                results[index] = worker, outcome.result
            elif type(failure) is Failure:
                self._recover(worker, failure)
                results[index] = worker, LOST
        return results

    def run(self, job: Job) -> dict[int, Any]:
        """A barrier: have every available worker do a job, again if it is lost."""
        for worker in self.available:
            self.send(worker, job)
        results = {}
        while self.busy:
            for worker, result in self.poll():
                if result is not LOST:
                    results[worker] = result
                elif worker in self.available and worker not in results:
                    self.send(worker, job)
        return dict(sorted(results.items()))

    def _receive(self, timeout: float, stall_seconds: float | None) -> list[tuple[int, Any]]:
        if stall_seconds is not None:
            timeout = min(timeout, stall_seconds / 4)
        outcomes: list[tuple[int, Any]] = self.backend.receive(self.busy, timeout)
        self.check_open()
        if self._watchdog.is_due() and self.backend.parallel:
            silent = self.busy.difference(worker for worker, _ in outcomes)
            outcomes += self._stop_stalled(silent, stall_seconds)
        for worker, outcome in outcomes:
            record = self.records[worker]
            if type(outcome) is Reply:
                record.pid, record.holdings, record.next_episode_id, seconds, _, _ = outcome
                self.backend.meter.add(seconds)
                self.counters.rows[worker][PHASE] = RUNNING  # so a freeze from here on is timed
            elif type(outcome) is InferenceRequest:
                record.unanswered += 1
                continue
            else:
                record.running, record.pid = False, None
            record.pinned = ()
            self.busy.discard(worker)
        return outcomes

    def _stop_stalled(self, workers: set[int], timeout: float | None) -> list[tuple[int, Failure]]:
        marks = {w: self.records[w].sequence for w in workers if not self.records[w].unanswered}
        failures = []
        for worker, seconds in self._watchdog.stalled(marks, timeout):
            stack = self.backend.stack(worker)
            what = f" made no progress for {seconds:g} s"
            if timeout is None:
                advice = "Set step_timeout to have such a worker replaced"
                _log.warning("Worker %d%s. %s. Its stack:\n%s", worker, what, advice, stack)
            else:
                self._stop(worker, stuck=True)
                cause = "step_timeout" if self._timeout else "in a cancelled call"
                summary = f"{what} ({cause}) and was killed."
                failures.append((worker, Failure(summary, stack, died=True)))
        return failures

    def _start(self, worker: int) -> Setup:
        record, options = self.records[worker], self.options
        record.holdings, record.pid, record.registry = NOTHING, None, None
        self.backend.start(worker)
        cells = self.counters.rows[worker]
        cells[PHASE], cells[UPDATE] = LOADING, self.factory.serial
        # Without the incarnation in its seed, a rebuilt worker would replay old episodes.
        count, record.incarnations = record.incarnations, record.incarnations + 1
        return Setup(
            self._make_driver,
            self.factory,
            worker,
            len(self.records),
            derive(self.seed, "restart", count) if count else self.seed,
            record.next_episode_id,
            self.backend.counters_segment,
            self.context,
            self.max_batch_bytes,
            options.check_finite,
            options.threads_per_worker,
            options.inference == "parent",
            options.reseed_generators,
        )

    def _stop(self, worker: int, *, stuck: bool = False) -> None:
        record = self.records[worker]
        record.running, record.pid = False, None
        self.backend.stop(worker, stuck=stuck)

    def _recover(self, worker: int, failure: Failure) -> None:
        """Clear a failed worker away, so that it is started anew or retired, or else raise."""
        record, options = self.records[worker], self.options
        updating = self.counters.rows[worker][UPDATE]
        in_call = record.command is not None and type(record.command.job) is Call and not updating
        restartable = options.on_error == "restart" and failure.restart_may_help
        if failure.died or (restartable and not in_call):
            self._stop(worker)
            self.clear_progress(worker)
            record.failures += 1
            if record.failures <= options.max_restarts:
                return self._note_restart(worker, failure)
            if self._may_retire and restartable and len(self.available) > 1:
                self.retiring[worker] = failure
                self.available = [other for other in self.available if other != worker]
                return None
            streak = f" (Failure {record.failures} in a row; max_restarts={options.max_restarts}.)"
            failure = failure._replace(summary=failure.summary + streak)
        self.failed_update = updating
        raise WorkerError(f"worker {worker}{failure.summary}", worker, failure.traceback)

    def _note_restart(self, worker: int, failure: Failure) -> None:
        self.restarts += 1
        record = self.records[worker]
        lost = " Whatever call() changed in its envs is lost." if record.was_called else ""
        lost += self.unsaved and f" {self.unsaved} start anew."
        record.was_called = False
        details = f"\n{failure.traceback.rstrip()}" if failure.traceback else ""
        _log.warning("Restarting: worker %d%s%s%s", worker, failure.summary, lost, details)

    def clear_progress(self, worker: int) -> None:
        cells = self.counters.rows[worker]
        cells[DONE] = cells[BYTES] = 0

    def cancel(self) -> None:
        """Have all workers drop their jobs. It does not wait, and is safe on any thread."""
        for cells, record in zip(self.counters.rows, self.records, strict=True):
            cells[CANCEL] = record.sequence
        self.backend.cancel()

    def _settle(self) -> None:
        """After a call that failed or was interrupted, wait until no worker is still in it."""
        self.cancel()
        self.busy.clear()
        for worker, record in enumerate(self.records):
            if record.running and self.backend.is_intact(worker):
                self._send(worker, record, Command(None))
                continue
            if record.running:
                self._note_restart(worker, Failure(" was cut off in the middle of a message."))
            self._stop(worker, stuck=not record.running)
        while self.busy:
            for worker, outcome in self._receive(_POLL_SECONDS, self._timeout or _CANCEL_SECONDS):
                if type(outcome) is Failure:
                    self._note_restart(worker, outcome)
        self.retiring.clear()
        self.available = [w for w, record in enumerate(self.records) if not record.retired]
        for record, state in zip(self.records, self.state.workers, strict=True):
            record.failures = 0
            if record.holdings[1] > state.holdings()[1]:  # parameters that have been undone
                record.holdings = 0, 0, record.holdings[2]
        if all(
            self.records[w].holdings == self.state.workers[w].holdings() for w in self.available
        ):
            self.accepted = self.state

    def check_open(self) -> None:
        if self.closed:
            raise SamplerError("The sampler is closed.")

    @property
    def pids(self) -> list[int | None]:
        return [None if self.closed else record.pid for record in self.records]

    def interrupt(self) -> None:
        """Have all workers begin to stop, and any running call raise. It does not wait."""
        self.closed = True
        self.cancel()
        self.backend.interrupt()

    def close(self) -> None:
        self.backend.close()
        for record in self.records:
            record.command, record.state, record.pinned = None, None, ()
        self.segments.clear()
