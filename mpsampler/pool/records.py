"""What a pool knows about one worker, and so what it must send it."""

from dataclasses import dataclass, field

from mpsampler.caller.context import CallerContext
from mpsampler.errors import WorkerError
from mpsampler.pool.call_log import CallLog, EnvCall
from mpsampler.pool.desired_state import DesiredState, WorkerState
from mpsampler.pool.protocol import (
    NOTHING,
    Call,
    Called,
    Collected,
    Command,
    Holdings,
    Job,
    LastCall,
    PartlyCollected,
    Updates,
)


@dataclass(slots=True)
class WorkerRecord:
    """It outlives the worker's incarnations."""

    worker: int
    next_episode_id: int
    running: bool = False
    holdings: Holdings = NOTHING
    #: The serial numbers of undone updates that it has. It reports them until its next job.
    undone: frozenset[int] = frozenset()
    #: The number of its latest command, the command, and the state that it was sent under.
    sequence: int = 0
    command: Command | None = None
    state: DesiredState | None = None
    #: Whatever must stay alive until it replies, because it may still use that memory.
    pinned: object = None
    #: The outline of its envs, and the serial number of the env update that gave them.
    outline: tuple[str, int] = ("", 0)
    registry: CallerContext | None = None
    incarnations: int = 0
    calls: CallLog = field(default_factory=CallLog)
    #: The latest call and its job, until its outcome is in ``calls``.
    call: tuple[EnvCall, Call] | None = None
    has_stepped: bool = False  # in any incarnation
    served_as: int = 1  # the incarnation that was last given ``Serve``

    @property
    def job(self) -> Job | None:
        return self.command.job if self.command else None

    def discount_undone(self, valid: WorkerState) -> None:
        """After the worker has said what it holds. Whatever is newer than ``valid`` is void."""
        (agent, params, envs), (*of_agent, of_envs) = self.holdings, valid.holdings()
        newer = {serial for serial in (agent, params) if serial > max(of_agent)}
        if envs > of_envs:
            newer.add(envs)
        self.calls.forget_updates_after(of_envs)
        self.undone = self.undone.intersection(self.holdings).union(newer)
        if not self.undone.isdisjoint((agent, params)):
            agent = params = 0
        self.holdings = agent, params, 0 if envs in self.undone else envs

    def complete(
        self, updates: Updates, own: WorkerState, registry: CallerContext | None
    ) -> Updates:
        """Add to env updates the ids that they may need, and what rebuilt envs must be like."""
        if updates.rebuild:
            if gap := self.calls.take_gap(own.replaced_at()):
                raise WorkerError(
                    f"worker {self.worker} has to build its envs again, and they will lack {gap}. "
                    "Make that change again, or use set_attr or an env update, which last. The "
                    "next call goes on without it.",
                    self.worker,
                )
            updates = updates._replace(envs=self.calls.among(own))
        outline, serial = self.outline
        has_registry = self.running and self.registry == registry
        return updates._replace(
            registry=None if has_registry else registry,
            outline=outline if serial == own.envs_serial() else None,
        )

    def take_result(self, result: object, earliest: DesiredState) -> object:
        """Note what a job has done to the envs. A call's result is what each env returned."""
        if type(result) is Collected or type(result) is PartlyCollected:
            self.has_stepped = True
        elif type(result) is Called:
            self.calls.forget_before(earliest.workers[self.worker].replaced_at())
            self._note_call(result)
            return result.results
        return result

    def take_last_call(self, last: LastCall) -> None:
        """Note a call whose reply an exception has kept from the parent."""
        if self.call is not None and self.call[0].request.serial == last.serial:
            if last.raised:
                self.note_failed_call(changed=bool(last.changed))
            else:
                self._note_call(Called([], last.changed))

    def note_failed_call(self, *, changed: bool) -> None:
        assert self.call is not None
        self.calls.add_failed(*self.call, changed=changed)
        self.call = None

    def _note_call(self, outcome: Called) -> None:
        assert self.call is not None and self.state is not None
        self.calls.add(*self.call, outcome, self.state.workers[self.worker].envs)
        self.call = None
