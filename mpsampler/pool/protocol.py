"""The jobs that a pool sends to its workers, the commands that carry them, and the replies."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from mpsampler.caller.context import CallerContext
from mpsampler.data.layout import Target
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.spec import EnvSpec
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.envs.group import Envs
from mpsampler.errors import WorkerError, worker_error_class
from mpsampler.ipc.memory.payload import Inherited, Payload
from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.signals import ignoring
from mpsampler.policies.filters import Statistics
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.exchange import Tables, each_table
from mpsampler.pool.options import Options

# What a worker is doing, in its PHASE cell. A new worker's cell holds LOADING.
LOADING, RUNNING, COPYING = range(3)
#: Imports and copies of whole batches are not the env's doing, and may outlast its timeout.
UNTIMED_PHASES = (LOADING, COPYING)

#: In the UPDATE cell: an env update that has waited for the end of an episode.
WAITING_UPDATE = -1

#: The serial numbers of the agent, the parameters and the env update that a worker applied last.
#: 0 stands for none, or for one that it applied only in part.
Holdings = tuple[int, int, int]
NOTHING: Holdings = (0, 0, 0)

#: The literal seed and the options of one episode's reset. None leaves either as it would be.
Reset = tuple[int | None, Payload | None]


class Quota(NamedTuple):
    """A worker's work in one call.

    Attributes:
        unit: With ``"fragment"`` every env takes ``amounts[i]`` steps, wherever its episode
            stands. With ``"steps"`` env i runs whole episodes until it has that many steps, and
            with ``"episodes"`` it runs that many episodes. An env whose amount is 0 stays idle.
        amounts: One number for each env.
        total: If not 0, the quota is balanced: envs go on until all workers together have this
            many steps, and a fragment is a multiple of its amount.
        seeds: For each env, the seed of each of its episodes, if they are prescribed.
        resets: Likewise, what the caller wants each episode's reset to be given.
    """

    unit: Literal["fragment", "steps", "episodes"]
    amounts: tuple[int, ...]
    total: int = 0
    seeds: tuple[Sequence[int], ...] | None = None
    resets: tuple[Sequence[Reset], ...] | None = None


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


class Tasks(NamedTuple):
    """Some of the episodes of ``obtain_episodes``.

    Attributes:
        next_episode_id: Where the worker's ids go on afterwards. Its random streams start anew
            from this too, so that no later call depends on which tasks it happened to get.
        episode: Which episode of the call it is, if there is only one, for error messages.
        skips: Whether a failure is the job's result. If so, no env has more than one episode.
        lends_agent: Whether the agent takes ``parameters``, if any, and then counts as not held.
    """

    collect: Collect
    next_episode_id: int
    episode: int | None
    skips: bool
    lends_agent: bool
    parameters: Payload | None


class Place(NamedTuple):
    """Copy the steps of the latest ``Collect`` into the command's target."""


class Call(NamedTuple):
    """Call the envs, and reply with ``Called``. The driver says what ``request`` holds.

    Attributes:
        after_reset: Whether the envs have been reset, or those that they replace had been.
        watched: Whether to find out if the call changes the envs.
        name: Of the method or attribute, if the caller gave one.
    """

    request: Payload
    after_reset: bool = False
    watched: bool = False
    name: str = ""


class Describe(NamedTuple):
    """Reply with the driver's description of its envs."""


class Serve(NamedTuple):
    """Step the envs at each turn of the exchange, until another command comes. It has no reply."""


Job = Collect | Tasks | Place | Call | Describe | Serve


class Collected(NamedTuple):
    """The result of a ``Collect``: the steps, and what each policy's filter saw.

    ``max_episode_length`` is the envs' afterwards, which a stream's update may have changed.
    """

    data: WorkerBatch | AnyBatch
    statistics: dict[object, Statistics]
    max_episode_length: int | None


class PartlyCollected(NamedTuple):
    """The result of ``Tasks`` in which some envs failed while the others went on."""

    collected: Collected | None
    failures: "dict[int, Failure]"  # by env


class Called(NamedTuple):
    """The result of a ``Call``. ``changed`` is None if that could not be found out."""

    results: list[Any]
    changed: bool | None


class LastCall(NamedTuple):
    """The result of a command without a job, if the last job was a ``Call`` that reached the envs.

    The parent may have missed its reply. ``serial`` is that of its request.
    """

    serial: int
    changed: bool | None
    raised: bool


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
        updates_envs_singly: Whether one env can take an update while the others' episodes go on.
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
    updates_envs_singly: bool = False


class Driver(abc.ABC):
    """Holds a worker's envs and agent, and does its jobs: a sampler's, or a vector env's."""

    @property
    @abc.abstractmethod
    def envs(self) -> Envs: ...

    @abc.abstractmethod
    def run(self, job: Collect | Place | Describe | Serve, target: Target | None) -> object:
        """Do a job, and return its result."""

    @abc.abstractmethod
    def call(self, request: Any) -> list[Any]:
        """Do what a ``Call`` asks for, and return a result for each env."""

    @abc.abstractmethod
    def reset_new_envs(self) -> None:
        """Reset the envs that have not been reset since they were built."""

    @abc.abstractmethod
    def reseed_envs(self) -> None:
        """After repeated calls, which may have seeded the envs as they had seeded earlier ones."""

    @abc.abstractmethod
    def update_envs(self, update: Any) -> None: ...

    @abc.abstractmethod
    def close_envs(self) -> None: ...

    def update_agent(self, update: object) -> None:
        raise NotImplementedError

    def play(self, job: Tasks) -> Collected | None:
        raise NotImplementedError

    def set_attributes(self, update: object) -> None:
        """Apply a ``SetAttrUpdate``, or a list of them, and leave all else as it is."""
        raise NotImplementedError

    def postpone(self, update: object) -> bool:
        """Keep an env update for each env's next episode, if episodes run on between jobs."""
        return False

    def catch_up(self) -> None:  # noqa: B027
        """Apply the postponed updates now, because what follows builds on them."""

    def locate(self, error: BaseException) -> str:
        """In which env, episode and step an exception was raised, as far as that is known."""
        return ""

    def shutdown(self) -> None:  # noqa: B027
        """Called once, before the envs are closed for the last time."""


class Setup(NamedTuple):
    """What a new worker needs, once.

    Attributes:
        make_driver: Called with the loaded ``factory``, ``seed`` and the worker's context.
        counters: None on another machine.
        settings: None in the caller's own process.
        by_letter: Whether every turn of the exchange is a letter.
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
    options: Options
    by_letter: bool
    rebuilt: bool


class Updates(NamedTuple):
    """The rarer things that a worker lacks.

    Attributes:
        envs: The env updates to apply, and among them the calls to repeat.
        rebuild: Whether it closes its envs before it applies ``envs``.
        registry: The caller's context, with the ids and modules that it has added by now.
        outline: The spaces and number that its envs must have afterwards, if that is known.
        at_next_episode: Whether ``envs`` must let the running episodes end.
    """

    agent: Payload | None
    envs: tuple[Payload | Call, ...]
    rebuild: bool
    setup: Setup | None = None
    registry: CallerContext | None = None
    outline: str | None = None
    at_next_episode: bool = False

    def has_inherited(self) -> bool:
        return Inherited in map(type, (self.agent, *self.envs))


class Command(NamedTuple):
    """A job, and all that brings the worker up to date for it. Without one, it only gets a reply.

    ``settings`` are the observation filters and the reset options. Each is None if there is none.
    """

    job: Job | None
    version: int = 0
    target: Target | None = None
    params: tuple[Payload, ...] = ()
    settings: tuple[Payload | None, Payload | None] = (None, None)
    updates: Updates | None = None
    tables: Tables | None = None

    def with_payloads(self, convert: Callable[[Payload], Payload]) -> "Command":
        """The same command, with each payload that may be large replaced by ``convert`` of it."""

        def converted(item: Any) -> Any:
            if isinstance(item, Call):
                return item._replace(request=convert(item.request))
            if isinstance(item, Tasks):
                return item._replace(parameters=converted(item.parameters))
            return convert(item) if isinstance(item, Payload) else item

        if (updates := self.updates) is not None:
            setup = updates.setup
            updates = updates._replace(
                agent=converted(updates.agent),
                envs=tuple(map(converted, updates.envs)),
                setup=setup and setup._replace(factory=convert(setup.factory)),
            )
        return self._replace(
            job=converted(self.job),
            params=tuple(map(convert, self.params)),
            settings=(converted(self.settings[0]), converted(self.settings[1])),
            updates=updates,
        )

    def segments(self) -> list[Segment]:
        """The segments that must be attached before this can be unpickled."""
        holders = [self.target, *self.params, *self.settings, *each_table(self.tables)]
        found = []
        if type(self.job) is Call:
            holders.append(self.job.request)
        elif type(self.job) is Tasks:
            holders.append(self.job.parameters)
        if (updates := self.updates) is not None:
            holders += [own.request if isinstance(own, Call) else own for own in updates.envs]
            holders += [updates.agent, updates.setup and updates.setup.factory]
            found = [updates.setup.counters] if updates.setup and updates.setup.counters else []
        for holder in holders:
            if holder is not None and holder.segment is not None:
                found.append(holder.segment)
        return found


class Failure(NamedTuple):
    """An exception or a death, as text: exceptions cannot always be pickled.

    ``summary`` is written to follow the words "worker 3". ``kind`` is the exception's class.
    """

    summary: str
    traceback: str = ""
    died: bool = False
    restart_may_help: bool = True
    kind: Payload | None = None
    #: Whether a watched call had changed some envs before it raised.
    changed_envs: bool = False

    def as_error(self, worker: int, *, keep_type: bool) -> WorkerError:
        arguments = f"worker {worker}{self.summary}", worker, self.traceback
        if keep_type and self.kind is not None:
            with ignoring(Exception):  # the class may be unknown here, or allow no subclass
                return worker_error_class(self.kind.load())(*arguments)
        return WorkerError(*arguments)


class Reply(NamedTuple):
    holdings: Holdings
    next_episode_id: int
    #: Seconds spent in the envs, in the policy, on updates, and on the whole command.
    seconds: tuple[float, float, float, float]
    failure: Failure | None
    result: object
