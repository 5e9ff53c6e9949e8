"""The caller's side of joint envs: their results by member, and a row for each member."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, iterate

from mpsampler.data.nest import Array, Nest
from mpsampler.ipc.memory.payload import Payload
from mpsampler.vector import arguments, joint, tables
from mpsampler.vector.env_workers import Actions, EnvWorkers, Results
from mpsampler.vector.infos import batch_dicts
from mpsampler.vector.joint import FINAL_INFO, FINAL_OBSERVATION, PRESENT, Info, MemberArrays
from mpsampler.vector.tables import Chosen

Step = tuple[Any, Any, Any, Any, dict[Any, Any]]

_STATES = joint.STATE, joint.FINAL_STATE


class MemberResults(NamedTuple):
    """The arrays are by env and then member. So are the infos, which leave out empty ones.

    Attributes:
        common: For each env, the items of its info that are about no member.
    """

    observations: list[Array]
    present: Array
    rewards: Array
    terminations: Array
    truncations: Array
    infos: list[dict[int, Info]]
    common: list[Info]


class MemberReader:
    def __init__(self, workers: EnvWorkers, *, same_step: bool) -> None:
        members = workers.descriptions[0].members
        assert members is not None
        self.members, self.places = members, MemberArrays(members)
        self._workers, self._same_step = workers, same_step

    def read(self, chosen: Chosen, results: Results, lost: Sequence[int]) -> MemberResults:
        """``lost`` are the positions in ``chosen`` of the envs whose episodes were lost."""
        *arrays, flags, rewards = results.observations
        present, terminations, truncations = flags.swapaxes(0, 1).copy()
        read = MemberResults(arrays, present, rewards, terminations, truncations, [], [])
        for info in self._workers.infos.dicts(chosen.envs, tables.INFO):
            infos, common = joint.split_info(info)
            states = {key: common.pop(key) for key in _STATES if key in common}
            for member in range(len(self.members.names)) if common else ():
                infos.setdefault(member, {}).update(common)  # why an episode was lost
            read.infos.append(infos)
            read.common.append(states)
        for position in lost:
            self._truncate(read, position, chosen.envs[position])
        return read

    def _truncate(self, read: MemberResults, position: int, env: int) -> None:
        """The joint observation is the one that the caller got last, with its old flags."""
        if self._same_step:
            (final,) = self._workers.infos.dicts([env], tables.FINAL_OBSERVATION)
            (note,) = self._workers.infos.dicts([env], tables.FINAL_INFO)
            *last, (acting, _, _), _ = final["observation"]
            for member, info in read.infos[position].items():
                info[FINAL_OBSERVATION] = self.places.copy_of(last, member)
                info[FINAL_INFO] = dict(note)
                if self.members.are_agents:
                    info[FINAL_INFO][PRESENT] = bool(acting[member])
        else:
            acting = ~(read.terminations[position] | read.truncations[position])
            read.present[position] = acting
            for member in np.flatnonzero(~acting).tolist():
                self.places.blank([array[position] for array in read.observations], member)
        read.rewards[position] = 0.0
        read.terminations[position], read.truncations[position] = ~acting, acting


def _are_equal(first: object, second: object) -> bool:
    if first is second:
        return True
    try:
        first, second = arguments.without_tensors((first, second))
        return data_equivalence(first, second, exact=True)
    except (TypeError, ValueError, RuntimeError):  # their == gives no single answer
        return False


def batch_infos(infos: Mapping[int, Info], present: Array | None, n: int) -> Info:
    """Members' infos by row, as gymnasium gives them."""
    finals = {
        row: own.pop(FINAL_OBSERVATION) for row, own in infos.items() if FINAL_OBSERVATION in own
    }
    batched = batch_dicts(infos, n)
    if finals:
        observations, ended = np.empty(n, object), np.zeros(n, bool)
        for row, observation in finals.items():
            observations[row], ended[row] = observation, True
        batched |= {FINAL_OBSERVATION: observations, f"_{FINAL_OBSERVATION}": ended}
    if present is not None:
        batched |= {PRESENT: present, f"_{PRESENT}": np.ones(n, bool)}
    return batched


class MemberLayout(Protocol):
    """How a vector env lays out the members of its envs. Rows are the caller's."""

    def resets(self, seed: Any, options: Any) -> tuple[dict[int, Any], dict[int, Payload]]: ...

    def envs_of(self, rows: tuple[int, ...]) -> tuple[int, ...]: ...

    def rows_of(self, envs: Sequence[int]) -> Array: ...

    def freeze_actions(self, chosen: Chosen, actions: Any) -> Actions: ...

    def as_step(self, chosen: Chosen, results: Results, *, reset: bool = False) -> Step: ...


class Rows:
    """A row for each member, in order of env and then of member.

    Attributes:
        width: How many rows each env has.
    """

    def __init__(self, workers: EnvWorkers, *, same_step: bool) -> None:
        self._workers, self._reader = workers, MemberReader(workers, same_step=same_step)
        members = self._reader.members
        self.width, self.are_agents = len(members.names), members.are_agents
        self._action_space = batch_space(members.specs[0].action_space, 1)

    def resets(self, seed: Any, options: Any) -> tuple[dict[int, Any], dict[int, Payload]]:
        """Like ``arguments.resets``, for lists and masks that may have an item for each row."""
        n, width = self._workers.n, self.width
        if isinstance(seed, numbers.Integral) and not self.are_agents:
            seed = [int(seed) + env * width for env in range(n)]
        elif seed is not None and not isinstance(seed, numbers.Integral) and len(seed) == n * width:
            seed = self.by_env(seed, "seed") if self.are_agents else self.seeds_of_sub_envs(seed)
        if isinstance(options, list | tuple) and len(options) == n * width:
            options = self.by_env(options, "options")
        elif isinstance(options, Mapping) and "reset_mask" in options:
            mask = options["reset_mask"]
            if np.shape(mask) == (n * width,):
                options = {**options, "reset_mask": np.array(self.by_env(mask, "reset_mask"))}
        return arguments.resets(n, seed, options)

    def seeds_of_sub_envs(self, seeds: Sequence[Any]) -> list[Any]:
        """Not every vector env takes a list, so each gets one seed where that means the same."""
        result = []
        for start in range(0, len(seeds), self.width):
            own = [None if s is None else int(s) for s in seeds[start : start + self.width]]
            first = own[0]
            implied = [None if first is None else first + row for row in range(self.width)]
            result.append(first if own == implied else own)
        return result

    def by_env(self, values: Sequence[Any], name: str) -> list[Any]:
        """The value that each env's rows have in common."""
        firsts = list(values[:: self.width])
        for row, value in enumerate(values):
            if not _are_equal(value, firsts[env := row // self.width]):
                raise ValueError(
                    f"{name} differs between rows {env * self.width} and {row}, "
                    f"but both belong to env {env}, which can take only one."
                )
        return firsts

    def shared(self, calls: Sequence[tuple[object, ...]]) -> list[tuple[object, ...]]:
        """Equal arguments for rows of one env become one object, for which it is called once."""
        if not self.are_agents:
            return list(calls)
        result: list[tuple[object, ...]] = []
        for row, own in enumerate(calls):
            earlier = result[row - row % self.width :]
            result.append(next((other for other in earlier if _are_equal(own, other)), own))
        return result

    def envs_of(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        envs = tuple(row // self.width for row in rows[:: self.width])
        if self.rows_of(envs).tolist() != list(rows):
            raise ValueError(
                f"env_id must have all {self.width} rows of each env in order, as recv gives "
                f"them, but is {list(rows)}."
            )
        return envs

    def rows_of(self, envs: Sequence[int]) -> Array:
        rows: Array = np.array(envs, np.int32)[:, np.newaxis] * self.width
        return (rows + np.arange(self.width, dtype=np.int32)).ravel()

    def freeze_actions(self, chosen: Chosen, actions: Any) -> Actions:
        actions, count = arguments.without_tensors(actions), len(chosen.envs)
        is_array = type(actions) is np.ndarray and self._action_space.shape is not None
        if not (is_array and actions.ndim):
            actions = tuple(iterate(self._action_space, actions))
        if len(actions) != count * self.width:
            raise ValueError(
                f"Got {len(actions)} actions for {count} envs with {self.width} rows each."
            )
        if is_array:
            by_env = actions.reshape(count, self.width, *actions.shape[1:])
        else:
            by_env = [actions[i : i + self.width] for i in range(0, len(actions), self.width)]
        return self._workers.freeze_actions(chosen, by_env)

    def read(
        self, chosen: Chosen, results: Results, *, reset: bool = False
    ) -> tuple[Results, Array, dict[int, Info]]:
        """The results, who is present, and the infos that are not empty, all by row."""
        lost = [] if reset else results.truncations.nonzero()[0].tolist()
        read = self._reader.read(chosen, results, lost)
        arrays = [array.reshape(-1, *array.shape[2:]) for array in read.observations]
        observations: Nest = self._reader.places.fields[0].nest(arrays)
        infos = {
            position * self.width + member: info
            for position, own in enumerate(read.infos)
            for member, info in own.items()
        }
        outcomes = read.rewards.ravel(), read.terminations.ravel(), read.truncations.ravel()
        return Results(observations, *outcomes), read.present.ravel(), infos

    def listed(self, infos: Mapping[int, Info], present: Array) -> list[Info]:
        """A dict for every row."""
        listed = [infos.get(row, {}) for row in range(len(present))]
        if self.are_agents:
            for info, is_present in zip(listed, present.tolist(), strict=True):
                info[PRESENT] = is_present
        return listed

    def as_step(self, chosen: Chosen, results: Results, *, reset: bool = False) -> Step:
        results, present, infos = self.read(chosen, results, reset=reset)
        says_who = self.are_agents or not present.all()
        return *results, batch_infos(infos, present if says_who else None, len(present))
