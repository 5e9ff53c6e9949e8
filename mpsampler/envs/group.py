"""What the stepping loop needs from a worker's envs."""

import abc
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from mpsampler.data.fields import DataError, StepFields, check_finite
from mpsampler.data.infos import InfoLog
from mpsampler.data.nest import Array, Nest
from mpsampler.data.spec import AnySpace, EnvSpec, longest
from mpsampler.envs.calls import ASYNC_ADVICE
from mpsampler.envs.copies import copy_of
from mpsampler.envs.threads import WorkerThread
from mpsampler.envs.updates import attribute_of, sub_envs_of
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.seeding.generators import derive

#: The row of an env whose episode ended, and whether it terminated rather than was truncated.
End = tuple[int, bool]
#: What the ``step`` of a gymnasium env returns.
Step = tuple[Nest, SupportsFloat, bool, bool, dict[str, Any]]

OLD_GYM_ADVICE = "An env written for the old gym package must be ported or wrapped."
CANNOT_CUT = (
    "max_episode_length cannot cut the episodes of a vector env that resets itself. "
    "Give the env that time limit instead, or autoreset_mode=AutoresetMode.DISABLED."
)


class Envs:
    """A worker's envs, of any kind."""

    #: Whether every env moves at every step, wanted or not.
    lockstep = False
    #: Whether an env spends the step after an episode's end on its reset.
    resets_by_stepping = False
    #: Whether that step may be a real one instead, which ``played_on`` then tells for each env.
    may_play_on = False
    played_on: Array
    #: Whether an env can be reset before its episode has ended.
    can_cut = True
    #: False while an env is being replaced, and after that has failed.
    is_whole = True
    #: Where the envs' methods run.
    threads = WorkerThread()

    def __init__(self, envs: Sequence[Any], spec: EnvSpec) -> None:
        self.envs = list(envs)
        self.n = len(envs)
        self.spec = spec
        #: The worker's progress counters: the ITEM cell is the row being worked on, or -1.
        self.cells: memoryview | list[int] = [0] * 8
        #: What every reset is given as ``options``.
        self.reset_options: Mapping[str, object] | None = None
        # For each env's next reset only.
        self._seeds: dict[int, int] = {}
        self._options: dict[int, Mapping[str, object]] = {}

    @property
    def broken(self) -> bool:
        """Whether an error has left the envs unusable, so that they must be built again."""
        return not self.is_whole

    def replace_env(self, row: int, env: object) -> None:
        """Swap in an env with the same spaces, between two of that row's episodes."""
        raise DataError("The envs inside a vector env cannot be updated one at a time.")

    def start_all(self) -> None:
        """Reset every env, only so that it can be looked at."""
        raise NotImplementedError

    def outline(self) -> str:
        """All about these envs that a batch's arrays and a network's shape depend on."""
        return f"{self.n} x ({outline(self.spec)})"

    def seed(self, seed: int) -> None:
        """Have the next reset of each env start a random stream of its own."""
        for row in range(len(self.envs)):
            self.seed_env(row, derive(seed, "reset", index=row))

    def seed_env(self, row: int, seed: int) -> None:
        self._seeds[row] = seed
        self._options.pop(row, None)

    def prescribe_reset(
        self, row: int, seed: int | None, options: Mapping[str, object] | None
    ) -> None:
        """Give the env's next reset exactly this seed and these options, unless they are None."""
        if seed is not None:
            self._seeds[row] = seed
        if options is not None:
            self._options[row] = options

    def take_options(self, row: int) -> dict[str, Any]:
        """The keywords that pass a reset its options: none, or a copy that the env may change."""
        options = self._options.pop(row, self.reset_options)
        return {} if options is None else {"options": copy_of(options)}

    def each_env(self) -> list[Any]:
        """The envs as objects: those inside a vector env, if they are in this process."""
        return [inner for env in self.envs for inner in sub_envs_of(env) or [env]]

    def call(
        self, name: str | Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> list[Any]:
        """Call a method or read an attribute of every env, or pass every env to a function."""

        def call(env: object) -> object:
            attribute = functools.partial(name, env) if callable(name) else attribute_of(env, name)
            if callable(attribute):
                own_args, own_kwargs = copy_of((args, kwargs))
                return attribute(*own_args, **own_kwargs)
            if args or kwargs:
                raise TypeError(f"The env's {name!r} is not a method, so it takes no arguments.")
            return attribute

        results = []
        for row, env in enumerate(self.each_env() if callable(name) else self.envs):
            self.cells[ITEM] = row
            results.append(self.threads.run(row, functools.partial(call, env)))
        self.cells[ITEM] = -1
        return results


class EnvGroup(Envs, abc.ABC):
    """``n`` single-agent envs that are stepped together. Row i of every array is env i."""

    def __init__(self, envs: Sequence[Any], spec: EnvSpec) -> None:
        super().__init__(envs, spec)
        self.fields = StepFields(spec)
        #: What the envs last returned. Each step makes new arrays, so these can be given away.
        self.observations: list[Array] = []

    @abc.abstractmethod
    def forget_episodes(self) -> None:
        """Have the next ``reset`` ignore whatever episodes are running."""

    @abc.abstractmethod
    def reset(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        """Start episodes, put their first observations in place, and return copies of the infos."""

    @abc.abstractmethod
    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[End]]:
        """Step ``rows``, log row i's info at ``position + i``, and return rewards and ends."""

    def start_all(self) -> None:
        self.forget_episodes()
        self.reset(range(self.n))

    def check_finite(self, rows: Sequence[int], rewards: ArrayLike | None = None) -> None:
        """Check what these envs have just returned."""
        self.fields.observation.check_finite(self.observations, rows)
        if rewards is not None:
            check_finite("reward", np.asarray(rewards), rows)

    def release(self, rows: Sequence[int]) -> None:
        """Note that these envs have ended an episode and will not be asked for another."""


def make_spec(observation_space: Any, action_space: Any, *limits: int | None) -> EnvSpec:
    for name, space in ("observation_space", observation_space), ("action_space", action_space):
        if not isinstance(space, Space):
            raise TypeError(
                f"The env's {name} is {reprlib.repr(space)}, not a gymnasium space. "
                + OLD_GYM_ADVICE
            )
    return EnvSpec(observation_space, action_space, min(filter(None, limits), default=None))


def outline(spec: EnvSpec) -> str:
    """The shapes and dtypes of an env's arrays, and the numbers of its choices."""

    def choices(space: AnySpace) -> list[int]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            inner = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
            return [n for own in inner for n in choices(own)]
        if isinstance(space, spaces.MultiDiscrete):
            return list(space.nvec.ravel().tolist())
        return [int(space.n)] if isinstance(space, spaces.Discrete) else []

    counts = ", ".join(map(str, choices(spec.action_space)))
    return StepFields(spec).describe() + (f" of {counts} choices" if counts else "")


def unpack_reset(result: object) -> tuple[Nest, dict[Any, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and hasattr(result[1], "keys")):
        raise DataError(
            f"reset() returned {reprlib.repr(result)}, but (observation, info) was expected. "
            + _advice_for(result)
        )
    return result[0], result[1]


def wrong_step_result(result: object) -> DataError:
    found = f"{len(result)} values" if isinstance(result, tuple | list) else reprlib.repr(result)
    return DataError(
        f"step() returned {found}, but 5 were expected: observation, reward, terminated, "
        f"truncated and info. {_advice_for(result)}"
    )


def _advice_for(result: object) -> str:
    if not inspect.iscoroutine(result):
        return OLD_GYM_ADVICE
    result.close()  # or Python would warn that it was never awaited
    return ASYNC_ADVICE


def common_spec(specs: Sequence[EnvSpec], unit: str) -> EnvSpec:
    """One spec for envs whose steps share a batch: the first spaces and the longest limit."""
    first = StepFields(specs[0])
    for spec in specs[1:]:
        if (fields := StepFields(spec)).columns != first.columns:
            raise ValueError(
                f"All envs must have spaces of the same shapes and dtypes, but one {unit} has "
                f"{first.describe()} and another has {fields.describe()}."
            )
    limit = longest(spec.max_episode_length for spec in specs)
    return EnvSpec(specs[0].observation_space, specs[0].action_space, limit)
