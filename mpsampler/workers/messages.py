"""The commands that a sampler sends to a worker's host, and the replies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.payload import Inherited, Payload
from mpsampler.ipc.segments import Segment
from mpsampler.workers.share import Quota

# What a worker is doing, in its PHASE cell. A new worker's cell holds LOADING.
LOADING, UPDATING, RUNNING, COPYING = range(4)
#: Imports and copies of whole batches are not the env's doing, and may outlast its timeout.
UNTIMED_PHASES = (LOADING, COPYING)


class Setup(NamedTuple):
    """What a new host needs, once."""

    factory: Payload
    worker: int
    n_workers: int
    seed: int
    first_episode_id: int
    board: Segment | None  # None on another machine
    max_batch_bytes: int
    check_finite: bool
    threads: int


class Holdings(NamedTuple):
    """The serial numbers of the latest payloads that a worker has applied; 0 for none."""

    agent: int = 0
    params: int = 0
    envs: int = 0


class Updates(NamedTuple):
    """What a worker lacks. With ``rebuild`` it first closes its envs."""

    agent: Payload | None
    params: tuple[Payload, ...]
    envs: tuple[Payload, ...]
    rebuild: bool

    def has_inherited(self) -> bool:
        return Inherited in map(type, (self.agent, *self.envs))


class Target(NamedTuple):
    """Rows ``start`` to ``start + count`` of a batch of ``steps`` rows."""

    segment: Segment
    steps: int
    start: int
    count: int  # type: ignore[assignment]


class Collect(NamedTuple):
    """Collect a share.

    Attributes:
        fresh: Whether to abandon the episodes that an earlier call left running.
        shared: Whether the worker shares memory with the parent, and so can ``Place`` its steps.
    """

    share: Quota
    target: Target | None
    fresh: bool
    shared: bool


class Place(NamedTuple):
    """Copy the steps of the latest ``Collect`` into a segment."""

    target: Target


class Collected(NamedTuple):
    """The result of a ``Collect``: a ``Part`` or a whole batch, and what the filters saw."""

    data: Any
    statistics: dict[Any, Any]


class Call(NamedTuple):
    """Call every env; the payload is ``(name, args, kwargs)``."""

    request: Payload


class Describe(NamedTuple):
    """Reply with a ``Description``."""


Job = Collect | Place | Call | Describe | None


class Command(NamedTuple):
    setup: Setup | None
    updates: Updates | None
    job: Job
    filters: Payload | None = None

    def with_payloads(self, convert: Callable[[Payload], Payload]) -> "Command":
        """The same command, with each payload replaced by ``convert(payload)``."""
        setup, updates, job, filters = self
        if setup is not None:
            setup = setup._replace(factory=convert(setup.factory))
        if updates is not None:
            agent, params, envs, rebuild = updates
            converted = tuple(map(convert, params)), tuple(map(convert, envs))
            updates = Updates(agent and convert(agent), *converted, rebuild)
        if isinstance(job, Call):
            job = Call(convert(job.request))
        return Command(setup, updates, job, filters and convert(filters))

    def segments(self) -> list[Segment]:
        """The segments that must be attached before this can be unpickled."""
        job = self.job
        holders: list[Any] = [self.filters, self.setup and self.setup.factory]
        if self.updates is not None:
            holders += [self.updates.agent, *self.updates.params, *self.updates.envs]
        if isinstance(job, Collect | Place):
            holders.append(job.target)
        elif isinstance(job, Call):
            holders.append(job.request)
        found = [h.segment for h in holders if h is not None and h.segment is not None]
        return [*found, self.setup.board] if self.setup and self.setup.board else found


class Description(NamedTuple):
    """What a sampler must know about a worker to plan its share.

    Attributes:
        fragment_multiple: ``timesteps_per_call``, or 0 if the worker collects whole episodes.
        direct: Whether the worker can write into the batch's segment.
        lockstep: Whether its envs are one vector env.
        equal_steps: Whether all its envs take a real step in every tick of a fragment.
    """

    spec: EnvSpec
    n_envs: int
    fragment_multiple: int
    direct: bool
    lockstep: bool
    equal_steps: bool
    multi_agent: bool


class Failure(NamedTuple):
    """An exception or a death, as text: exceptions cannot always be pickled.

    ``summary`` is written to follow the words "worker 3".
    """

    summary: str
    traceback: str = ""
    died: bool = False
    restart_may_help: bool = True


class Reply(NamedTuple):
    pid: int
    holdings: Holdings
    next_episode_id: int
    result: Any
    failure: Failure | None
    #: Seconds spent in the envs, in the policy, on updates, and on the whole command.
    seconds: tuple[float, float, float, float]
