"""What the stepping loop needs from a worker's envs."""

import abc
import copy
import reprlib
from collections.abc import Sequence
from typing import Any

from gymnasium import Space

from mpsampler.data.fields import DataError, StepFields
from mpsampler.data.infos import InfoLog
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.envs.seeding import derive
from mpsampler.envs.updates import attribute_of
from mpsampler.ipc.progress_counters import ITEM

#: The row of an env whose episode ended, and whether it terminated rather than was truncated.
End = tuple[int, bool]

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
    #: Whether an env can be reset before its episode has ended.
    can_cut = True

    def __init__(self, envs: Sequence[Any], spec: EnvSpec) -> None:
        self.envs = list(envs)
        self.n = len(envs)
        self.spec = spec
        #: Shared with the board: its ITEM cell is the row being worked on, or -1.
        self.cells: Any = [0] * 8
        self._seeds: dict[int, int] = {}  # for each env's next reset

    @property
    def broken(self) -> bool:
        """Whether an error has left the envs unusable, so that they must be built again."""
        return False

    def seed(self, seed: int) -> None:
        """Have the next reset of each env start a random stream of its own."""
        for row in range(len(self.envs)):
            self.seed_env(row, derive(seed, "reset", index=row))

    def seed_env(self, row: int, seed: int) -> None:
        self._seeds[row] = seed

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method, or read an attribute, of every env."""
        results = []
        for row, env in enumerate(self.envs):
            self.cells[ITEM] = row
            attribute = attribute_of(env, name)
            if callable(attribute):
                own_args, own_kwargs = copy.deepcopy((args, kwargs))
                attribute = attribute(*own_args, **own_kwargs)
            elif args or kwargs:
                raise TypeError(f"The env's {name!r} is not a method, so it takes no arguments.")
            results.append(attribute)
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
    def reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> list[dict[Any, Any]]:
        """Start episodes, put their first observations in place, and return copies of the infos."""

    @abc.abstractmethod
    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[End]]:
        """Step ``rows``, log row i's info at ``position + i``, and return rewards and ends."""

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


def unpack_reset(result: Any) -> tuple[Any, dict[Any, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and hasattr(result[1], "keys")):
        raise DataError(
            f"reset() returned {reprlib.repr(result)}, but (observation, info) was expected. "
            + OLD_GYM_ADVICE
        )
    return result[0], result[1]


def wrong_step_result(result: Any) -> DataError:
    found = f"{len(result)} values" if isinstance(result, tuple | list) else reprlib.repr(result)
    return DataError(
        f"step() returned {found}, but 5 were expected: observation, reward, terminated, "
        f"truncated and info. {OLD_GYM_ADVICE}"
    )


def common_spec(specs: Sequence[EnvSpec], unit: str) -> EnvSpec:
    """One spec for envs whose steps share a batch: the first spaces and the longest limit."""
    first = StepFields(specs[0])
    for spec in specs[1:]:
        if (fields := StepFields(spec)).columns != first.columns:
            raise ValueError(
                f"All envs must have spaces of the same shapes and dtypes, but one {unit} has "
                f"{first.describe()} and another has {fields.describe()}."
            )
    limits = [spec.max_episode_length or 0 for spec in specs]
    longest = max(limits) if all(limits) else None
    return EnvSpec(specs[0].observation_space, specs[0].action_space, longest)
