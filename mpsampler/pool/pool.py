"""Getting jobs done by workers that may raise, die or hang."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Final

from mpsampler.caller.context import CallerContext
from mpsampler.data.layout import Target
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import UPDATE
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.ipc.waiting import Doorbell
from mpsampler.pool import protocol
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.call_log import CallLog, EnvCall
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.curriculum import Curriculum
from mpsampler.pool.desired_state import DesiredState
from mpsampler.pool.exchange import IDLE, PENDING
from mpsampler.pool.failures import Failures
from mpsampler.pool.options import Options
from mpsampler.pool.protocol import (
    Call,
    Collect,
    Command,
    Failure,
    Job,
    LastCall,
    Serve,
    Tasks,
    Updates,
)
from mpsampler.pool.supervisor import Supervisor
from mpsampler.pool.versions import Versions
from mpsampler.pool.watchdog import poll_seconds

_CANCEL_SECONDS = 5.0  # a cancelled worker that stands still for this long is replaced
_SERVE = Serve()

#: In place of a result: the worker has failed, and all that it held is gone.
LOST: Final = object()


class WorkerPool(Supervisor):
    """Sends each worker a job along with whatever updates it lacks, and recovers from failures.

    A worker has one job at a time. Its reply, or the end of its turn in the exchange, is the only
    thing that counts as work done: whatever else it wrote is written again, or never read.

    Use it under ``lock``, between ``begin`` and ``end``. If an exception comes between them, from
    anywhere, the next ``begin`` cancels the jobs that were left and asks each worker what it holds.

    Attributes:
        versions: What the workers should hold.
        settings: The observation filters and the reset options.
        registry: The caller's env ids, if it has looked at them since the pool was made.
        interruptions: How often ``begin`` has found that the last call did not end well.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        segments: SegmentPool,
        make_driver: Callable[[Any, int, WorkerContext], protocol.Driver],
        factory: Payload,
        state: DesiredState,
        seed: int,
        owner: str = "sampler",
    ) -> None:
        super().__init__(backend, options, segments, make_driver, factory, state, seed, owner)
        self.versions = Versions(state)
        self.settings: tuple[Payload | None, Payload | None] = None, None
        self.curriculum: Curriculum | None = None
        self.registry: CallerContext | None = None
        self.failures = Failures(len(state.workers), options)
        self._poll_seconds = poll_seconds(options.step_timeout)
        self._in_use = False
        self.interruptions = 0

    def begin(self, *, may_retire: bool = False) -> list[int]:
        """Returns the workers that an exception has left without their agent, and its memory.

        With ``may_retire``, a worker that keeps raising can leave its work to the others.
        """
        self.check_open()
        without_agent = []
        if self._in_use:
            self._settle()
            for worker, state in enumerate(self.versions.current.workers):
                if state.agent and not self._records[worker].holdings[0]:
                    without_agent.append(worker)
        self.backend.wait_for(every_worker=True)
        self._in_use, self.failures.may_retire, self.versions.failed_update = True, may_retire, 0
        return without_agent

    def end(self) -> None:
        """All jobs have been done."""
        self.versions.accept()
        self.failures.succeeded(self.available)
        self._in_use = False

    def confirm(self, worker: int) -> None:
        """In place of ``end``, for a worker that has done a job while the others go on."""
        state = self.sent_under(worker)
        self.failures.in_a_row.pop(worker, None)
        # Success under an older update does not show that the failing workers are to blame.
        if all(self.sent_under(other).version <= state.version for other in self.failures.retiring):
            self.failures.succeeded([worker])
        self.versions.confirm(worker, state, self.available)

    def send(self, worker: int, job: Job, target: Target | None = None, pin: object = None) -> None:
        """Give an idle worker a job, first starting it if it is not running.

        Args:
            target: Where the job writes. ``pin`` is kept for as long as it may.
        """
        # Read together: a stream's reader may meanwhile remove a policy, and then its filter.
        state, settings = self.versions.current, self.settings
        record, own, tables = self._records[worker], state.workers[worker], None
        params, updates = own.missing_from(record.holdings)
        if updates and record.running and self.backend.parallel and updates.has_inherited():
            # The worker has changed its only copy, and a new one comes only with a fork.
            self._stop(worker)
        if not record.running:
            params, updates = own.missing_from(protocol.NOTHING)
        if updates is not None and updates.envs:
            if self.curriculum is not None and self.curriculum.is_open:
                updates = self.curriculum.complete(updates, record, own, self.registry)
            else:
                updates = record.complete(updates, own, self.registry)
        if not record.running:
            updates = (updates or Updates(None, (), False))._replace(setup=self._start(worker))
        if type(job) is Serve:
            tables = self.exchange.join(worker, IDLE)
        elif self.options.inference == "parent" and type(job) in (Collect, Tasks):
            tables = self.exchange.join(worker, PENDING)
        record.state = state
        self._send(
            worker, Command(job, state.version, target, params, settings, updates, tables), pin
        )
        record.running = True
        if updates is not None and updates.registry is not None:
            record.registry = updates.registry

    def is_up_to_date(self, worker: int) -> bool:
        """Whether the worker's next job will come without updates."""
        record = self._records[worker]
        wanted = self.versions.current.workers[worker].holdings()
        return record.running and record.holdings == wanted

    def keep_agent(self, worker: int) -> None:
        """Do not send the agent anew with the next job, which lends it again."""
        record = self._records[worker]
        record.holdings = *self.versions.current.workers[worker].holdings()[:2], record.holdings[2]

    def follow_up(self, worker: int, job: Job, target: Target, pin: object) -> None:
        """Send the second half of a job, without the updates that have come since the first.

        A worker that has died in between gets nothing: ``poll`` has already listed it as ``LOST``.
        """
        record = self._records[worker]
        if record.running and (first := record.command) is not None:
            self._send(worker, Command(job, first.version, target, (), first.settings), pin)

    def call(self, worker: int, call: EnvCall) -> None:
        """Send a ``Call``. If it changes the envs, it is made again in any that replace them."""
        record = self._records[worker]
        job = Call(call.request, record.has_stepped, record.calls.must_watch(call), call.name)
        record.call = call, job
        self.send(worker, job)

    def serve(self, worker: int) -> None:
        """Have a worker take turns in the exchange until its next job."""
        self.send(worker, _SERVE)
        record = self._records[worker]
        record.served_as, record.has_stepped = record.incarnations, True
        # No reply will say so, unless the updates fail.
        record.holdings = self.versions.current.workers[worker].holdings()
        self.busy.discard(worker)
        self.serving.add(worker)

    def was_rebuilt(self, worker: int) -> bool:
        """Whether the envs that the next ``serve`` finds are others than the last one's."""
        record = self._records[worker]
        return not record.running or record.served_as != record.incarnations

    def expect(self, worker: int, outline: str) -> None:
        """Note what the worker's present envs are like, so that rebuilt ones can be checked."""
        self._records[worker].outline = outline, self.versions.current.workers[worker].envs_serial()

    def sent_under(self, worker: int) -> DesiredState:
        """The state that the worker's latest job was sent under."""
        return self._records[worker].state or self.versions.current

    def filters_of(self, worker: int) -> Payload | None:
        """The observation filters that the worker's latest job was sent with."""
        command = self._records[worker].command
        return command.settings[0] if command else None

    def poll(
        self, timeout: float | None = None, bell: Doorbell | None = None
    ) -> list[tuple[int, Any]]:
        """Wait for some workers' results, each of which may be ``LOST``, or for a turn's ``bell``.

        It may return early with neither. A lost worker is rebuilt by its next ``send``, unless it
        has left ``available``. What an env raises in a ``Call`` is that call's result, and the
        ``Failure`` of ``Tasks`` that skip is theirs.

        Raises:
            WorkerError: If the user's code raised elsewhere, or a worker has failed too often.
        """
        if (
            bell
            and timeout != 0
            and self.backend.spin(bell)
            and perf_counter() < self._watchdog.next_look
        ):
            return []
        seconds = self._poll_seconds if timeout is None else min(timeout, self._poll_seconds)
        results: list[tuple[int, Any]] = []
        for worker, outcome in self._receive(seconds, bell, self.options.step_timeout):
            if isinstance(outcome, Failure):
                results.append((worker, self._recover(worker, outcome)))
            elif outcome.failure is not None:
                results.append((worker, self._recover(worker, outcome.failure)))
            else:
                result = self._records[worker].take_result(outcome.result, self._earliest())
                results.append((worker, result))
        return results

    def _earliest(self) -> DesiredState:
        """The earliest state whose envs an undoing may bring back."""
        curriculum = self.curriculum
        return curriculum.before if curriculum and curriculum.is_open else self.versions.accepted

    def _recover(self, worker: int, failure: Failure) -> object:
        """Clear a failed worker away, so that it is started anew or retired, or else raise."""
        record, updating = self._records[worker], self.counters.rows[worker][UPDATE]
        if isinstance(record.job, Call) and record.call and not (updating or failure.died):
            record.note_failed_call(changed=failure.changed_envs)
            return failure.as_error(worker, keep_type=True)
        if isinstance(record.job, Tasks) and record.job.skips and failure.restart_may_help:
            if self.failures.ends_worker(failure):
                self._stop(worker)
                self.failures.note_restart(worker, failure)
            return failure
        if self.failures.ends_worker(failure):
            self._stop(worker)
            self.clear_progress(worker)
            curriculum, state = self.curriculum, self.versions.current
            excused = curriculum is not None and curriculum.is_to_blame(updating, state)
            if (too_many := self.failures.count(worker, failure, excused=excused)) is None:
                return LOST
            failure = too_many
        self.versions.failed_update = updating
        record.calls.forget(updating)
        # A vector env's caller catches its envs' exceptions by type, as with gymnasium's.
        error = failure.as_error(worker, keep_type=self._owner != "sampler")
        if isinstance(record.job, Tasks) and record.job.episode is not None:
            error.add_note(f"Its task was the episode with index {record.job.episode} in the call.")
        raise error

    def complete_call_logs(self) -> None:
        """Find out what became of a ``Call`` whose caller was interrupted, as ``begin`` would."""
        if self._in_use and not self.closed and any(record.call for record in self._records):
            self._settle()

    def _settle(self) -> None:
        """After a call that failed or was interrupted, wait until no worker is still in it."""
        self.interruptions += 1
        self.cancel()
        self.busy.clear()
        self.serving.clear()
        self._settling = True
        for worker, record in enumerate(self._records):
            self.exchange.leave(worker, forget_tables=True)
            if record.running and self.backend.is_intact(worker):
                self._send(worker, Command(None), (record.command, record.pinned))
                continue
            if record.running:
                self.failures.note_restart(
                    worker, Failure(" was cut off in the middle of a message.")
                )
            self._stop(worker, stuck=not record.running)
            self.exchange.leave(worker)
        timeout = self.options.step_timeout or _CANCEL_SECONDS
        while self.busy:
            for worker, outcome in self._receive(self._poll_seconds, None, timeout):
                if isinstance(outcome, Failure):
                    self.failures.note_restart(worker, outcome)
                elif isinstance(outcome.result, LastCall):
                    self._records[worker].take_last_call(outcome.result)
        self._settling = False
        self.failures.forgive(range(len(self._records)))
        # Not by the current state alone, which may have had further updates since an undoing.
        valid = self.versions.restored or self.versions.current
        for record, own in zip(self._records, valid.workers, strict=True):
            record.discount_undone(own)
        self.versions.restored = None
        wanted = [state.holdings() for state in self.versions.current.workers]
        if all(self._records[worker].holdings == wanted[worker] for worker in self.available):
            self.versions.accepted = self.versions.current

    @property
    def available(self) -> list[int]:
        """The workers that are not retired."""
        return self.failures.available

    @property
    def call_logs(self) -> list[CallLog]:
        return [record.calls for record in self._records]

    @property
    def next_episode_ids(self) -> list[int]:
        return [record.next_episode_id for record in self._records]

    @next_episode_ids.setter
    def next_episode_ids(self, ids: list[int]) -> None:
        for record, first in zip(self._records, ids, strict=True):
            record.next_episode_id = first
