"""Ordinary envs, stepped one after another."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import gymnasium
import numpy as np

from mpsampler.data.arguments import takes_keyword
from mpsampler.data.fields import DataError, as_flag, as_reward
from mpsampler.data.infos import InfoLog, snapshot
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec, longest
from mpsampler.envs import group
from mpsampler.envs.copies import copy_of
from mpsampler.envs.recording import RecordedSteps, Recording
from mpsampler.envs.updates import layers_of
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.seeding.generators import derive, seed_generators


class TakesInfos(Protocol):
    def add(self, position: int, info: Mapping[Any, Any]) -> None: ...


class EnvList(group.EnvGroup):
    """Checks and copies all that an env returns before the next one runs: they may share it."""

    def __init__(
        self, envs: Sequence[Any], max_episode_length: int | None, recording: Recording
    ) -> None:
        specs = [_spec_of(env, max_episode_length) for env in envs]
        super().__init__(envs, group.common_spec(specs, "env"))
        self._limit, self._recording = max_episode_length, recording
        self._limits = [spec.max_episode_length for spec in specs]
        # Whose ``step`` and whose ``reset`` are called.
        self._stepped = [self._recorded(env) for env in envs]
        self._reset = self.envs
        # Most observations are arrays that already match their space. These three recognise
        # such a one in a few comparisons; for other spaces they match nothing.
        field = self.fields.observation.single
        plain = field is not None and not field.dtype.hasobject
        self._expected = (np.ndarray, field.shape, field.dtype) if field and plain else (None,) * 3

    def view(self) -> Self:
        """The same envs, with arrays of observations of its own."""
        return copy.copy(self)

    def _recorded(self, env: Any) -> Any:
        return RecordedSteps(env, self._recording) if self._recording else env

    def replace_env(self, row: int, env: Any) -> None:
        spec = _spec_of(env, self._limit)
        if (new := group.outline(spec)) != (old := group.outline(self.spec)):
            raise DataError(f"the updated env has {new}, but the running ones have {old}.")
        self._limits[row] = spec.max_episode_length
        self.spec = replace(self.spec, max_episode_length=longest(self._limits))
        self._put(row, env)

    def _put(self, row: int, env: Any) -> None:
        self.envs[row], self._stepped[row] = env, self._recorded(env)  # views share both lists

    def seed_env(self, row: int, seed: int) -> None:
        super().seed_env(row, seed)
        env = self.envs[row]
        # reset(seed=) leaves the spaces' generators alone, and some envs ignore its seed.
        env.action_space.seed(derive(seed, "actions"))
        env.observation_space.seed(derive(seed, "observations"))
        if isinstance(env, gymnasium.Env):
            # In place, because the env may have put another kind of generator there.
            seed_generators([env.unwrapped.np_random], seed)

    def forget_episodes(self) -> None:
        self.observations = self.fields.observation.empty(self.n)

    def reset(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        infos = []
        kind, shape, dtype = self._expected
        for row in rows:
            self.cells[ITEM] = row
            if row in self._seeds or row in self._options or self.reset_options is not None:
                result = self._reset_with_keywords(row)
            else:
                result = self._reset[row].reset()
            if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
                result = group.unpack_reset(result)
            first, info = result
            if type(first) is kind and first.shape == shape and first.dtype is dtype:
                self.observations[0][row] = first
            else:
                self.fields.observation.write(self.observations, row, first)
            infos.append({key: snapshot(value) for key, value in info.items()} if info else {})
        self.cells[ITEM] = -1
        return infos

    def _keywords(self, row: int) -> dict[str, Any]:
        """Those of the env's next reset. The env may change its options."""
        keywords = {"seed": self._seeds[row]} if row in self._seeds else {}
        options = self._options.get(row, self.reset_options)
        return keywords if options is None else {**keywords, "options": copy_of(options)}

    def _reset_with_keywords(self, row: int) -> Any:
        keywords, seed = self._keywords(row), self._seeds.pop(row, None)
        self._options.pop(row, None)
        try:
            return self._reset[row].reset(**keywords)
        except BaseException as error:
            if seed is None:
                raise
            self._seeds[row] = derive(seed, "again")
            if isinstance(error, TypeError) and not all(
                takes_keyword(layer.reset, "seed") for layer in layers_of(self.envs[row])
            ):
                raise DataError(
                    f"reset() must take seed= ({error}). {group.OLD_GYM_ADVICE}"
                ) from error
            raise

    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[group.End]]:
        # With the old arrays freed first, the allocator hands back the same memory, still cached.
        self.observations = []
        self.observations = self.fields.observation.empty(self.n)
        by_row = actions[0] if self.fields.action.single else self.by_row(actions, rows)
        return self.step_in_place(by_row, rows, infos, position)

    def by_row(self, actions: list[Array], rows: Sequence[int]) -> dict[int, Any]:
        return {row: self.fields.action.row(actions, row) for row in rows}

    def step_in_place(
        self, actions: Any, rows: Sequence[int], infos: TakesInfos, position: int
    ) -> tuple[list[float], list[group.End]]:
        """Like ``step``, with ``actions[row]`` for each env, and into the same ``observations``."""
        envs, cells, arrays = self._stepped, self.cells, self.observations
        kind, shape, dtype = self._expected
        observations: Any = arrays[0] if arrays else None
        rewards = [0.0] * self.n
        ends = []
        for row in rows:
            cells[ITEM] = row
            result = envs[row].step(actions[row])
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise group.wrong_step_result(result) from None
            if (
                type(observation) is kind
                and observation.shape == shape
                and observation.dtype is dtype
            ):
                observations[row] = observation
            else:
                self.fields.observation.write(arrays, row, observation)
            rewards[row] = reward if isinstance(reward, float) else as_reward(reward)
            if info:
                infos.add(position + row, info)
            try:
                if not (terminated or truncated):
                    continue
            except (ValueError, RuntimeError):
                pass  # an array or a tensor of several flags, which as_flag explains
            if not type(terminated) is type(truncated) is bool:
                terminated = as_flag("terminated", terminated)
                truncated = as_flag("truncated", truncated)
            ends.append(self._end(row, observation, terminated, truncated, info))
        cells[ITEM] = -1
        return rewards, ends

    def _end(
        self, row: int, observation: Any, terminated: bool, truncated: bool, info: Any
    ) -> group.End:
        return row, terminated


def _spec_of(env: Any, max_episode_length: int | None) -> EnvSpec:
    # TimeLimit's public spec is None around an env that was not made from an id.
    limits = [
        getattr(layer, "_max_episode_steps", None)
        for layer in layers_of(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
    ]
    spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    return group.make_spec(*spaces, max_episode_length, *limits)
