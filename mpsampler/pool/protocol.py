"""The commands that a pool sends to its workers, and the replies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpsampler.caller.context import CallerContext
from mpsampler.data.layout import Target
from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.memory.payload import Inherited, Payload
from mpsampler.ipc.memory.segments import Segment
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.driver import Driver
from mpsampler.workers.quota import Quota

# What a worker is doing, in its PHASE cell. A new worker's cell holds LOADING.
LOADING, RUNNING, COPYING = range(3)
#: Imports and copies of whole batches are not the env's doing, and may outlast its timeout.
UNTIMED_PHASES = (LOADING, COPYING)

#: The serial numbers of the agent, the parameters and the env update that a worker applied last.
#: 0 stands for none, or for one that it applied only in part.
Holdings = tuple[int, int, int]
NOTHING: Holdings = (0, 0, 0)


class Collect(NamedTuple):
    """Collect a quota, into the command's target if it has one.

    Attributes:
        fresh: Whether to abandon the episodes that an earlier call left running.
        shared: Whether the worker shares memory with the parent, and so can ``Place`` its steps.
        own_batch: Whether its steps make a batch alone.
    """

    quota: Quota
    fresh: bool
    shared: bool
    own_batch: bool


class Place(NamedTuple):
    """Copy the steps of the latest ``Collect`` into the command's target."""


class Call(NamedTuple):
    """Call every env; the payload is ``(name or function, args, kwargs)``."""

    request: Payload


class Describe(NamedTuple):
    """Reply with a ``Description``."""


#: One of the above, or of a vector env's own. None only asks for a reply.
Job = tuple[Any, ...] | None


class Collected(NamedTuple):
    """The result of a ``Collect``: a ``WorkerBatch`` or a whole batch, and what filters saw."""

    data: Any
    statistics: dict[Any, Any]


class Importable(NamedTuple):
    """Wraps a result in which plain pickle can find every class, which makes it quicker to send."""

    value: Any


class Description(NamedTuple):
    """What a sampler must know about a worker to plan its quota.

    Attributes:
        fragment_multiple: ``timesteps_per_call``, or 0 if the worker collects whole episodes.
        direct: Whether the worker can write into the batch's segment.
        lockstep: Whether its envs are one vector env.
        equal_steps: Whether all its envs take a real step in every tick of a fragment.
        built_in: Whether the worker is a built-in one, or a subclass of one.
        autoresets: Whether its envs reset themselves.
        outline: What the envs of a rebuilt worker must match; see ``Envs.outline``.
        running_statistics: The names of the wrappers whose state a rebuilt env would lack.
    """

    spec: EnvSpec
    n_envs: int
    fragment_multiple: int
    direct: bool
    lockstep: bool
    equal_steps: bool
    multi_agent: bool
    built_in: bool
    autoresets: bool
    outline: str
    running_statistics: tuple[str, ...] = ()


class Setup(NamedTuple):
    """What a new worker needs, once.

    Attributes:
        make_driver: Called with the loaded ``factory``, ``seed`` and the worker's context.
        counters: None on another machine.
        settings: None in the caller's own process.
    """

    make_driver: Callable[[Any, int, WorkerContext], Driver]
    factory: Payload
    worker: int
    n_workers: int
    seed: int
    first_episode_id: int
    counters: Segment | None
    settings: CallerContext | None
    max_batch_bytes: int
    check_finite: bool
    threads: int
    parent_acts: bool
    reseed_generators: bool


class Updates(NamedTuple):
    """The rarer things that a worker lacks.

    Attributes:
        rebuild: Whether it closes its envs before it applies ``envs``.
        registry: The caller's context, with the ids and modules that it has added by now.
        outline: The spaces and number that its envs must have afterwards, if that is known.
    """

    agent: Payload | None
    envs: tuple[Payload, ...]
    rebuild: bool
    setup: Setup | None = None
    registry: CallerContext | None = None
    outline: str | None = None

    def has_inherited(self) -> bool:
        return Inherited in map(type, (self.agent, *self.envs))


class Command(NamedTuple):
    """A job, and all that brings the worker up to date for it.

    ``settings`` are the observation filters and the reset options. Each is None if there is none.
    """

    job: Job
    version: int = 0
    target: Target | None = None
    params: tuple[Payload, ...] = ()
    settings: tuple[Payload | None, Payload | None] = (None, None)
    updates: Updates | None = None

    def with_payloads(self, convert: Callable[[Payload], Payload]) -> "Command":
        """The same command, with each payload that may be large replaced by ``convert`` of it."""
        job, version, target, params, (filters, options), updates = self
        if isinstance(job, Call):
            job = Call(convert(job.request))
        if updates is not None:
            agent, envs, _, setup, *_ = updates
            updates = updates._replace(
                agent=agent and convert(agent),
                envs=tuple(map(convert, envs)),
                setup=setup and setup._replace(factory=convert(setup.factory)),
            )
        settings = filters and convert(filters), options and convert(options)
        return Command(job, version, target, tuple(map(convert, params)), settings, updates)

    def segments(self) -> list[Segment]:
        """The segments that must be attached before this can be unpickled."""
        job, _, target, params, settings, updates = self
        holders = [target, *params, *settings, job.request if type(job) is Call else None]
        found = []
        if updates is not None:
            holders += [updates.agent, *updates.envs, updates.setup and updates.setup.factory]
            found = [updates.setup.counters] if updates.setup and updates.setup.counters else []
        for holder in holders:
            if holder is not None and holder.segment is not None:
                found.append(holder.segment)
        return found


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
    #: Seconds spent in the envs, in the policy, on updates, and on the whole command.
    seconds: tuple[float, float, float, float]
    failure: Failure | None
    result: Any
