"""Ordinary envs, stepped one after another."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from mpsampler.data.fields import DataError, StepFields, as_reward
from mpsampler.data.infos import InfoLog, snapshot
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.envs import group
from mpsampler.envs.recording import RecordedSteps, Recording
from mpsampler.envs.seeding import derive, seed_generators
from mpsampler.envs.updates import layers_of
from mpsampler.ipc.progress_counters import ITEM


class EnvList(group.EnvGroup):
    def __init__(
        self, envs: Sequence[Any], max_episode_length: int | None, recording: Recording
    ) -> None:
        specs = [_spec_of(env, max_episode_length) for env in envs]
        super().__init__(envs, group.common_spec(specs, "env"))
        self._stepped = [RecordedSteps(env, recording) if recording else env for env in envs]
        # Most observations are arrays that already match their space. These three recognise
        # such a one in a few comparisons; for other spaces they match nothing.
        field = self.fields.observation.single
        plain = field is not None and not field.dtype.hasobject
        self._expected = (np.ndarray, field.shape, field.dtype) if field and plain else (None,) * 3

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

    def reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> list[dict[Any, Any]]:
        infos = []
        kind, shape, dtype = self._expected
        if seeds is not None:
            for row, seed in zip(rows, seeds, strict=True):
                self.seed_env(row, seed)
        for row in rows:
            self.cells[ITEM] = row
            result = self._seeded_reset(row) if row in self._seeds else self.envs[row].reset()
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

    def _seeded_reset(self, row: int) -> Any:
        seed = self._seeds.pop(row)
        try:
            return self.envs[row].reset(seed=seed)
        except BaseException as error:
            self._seeds[row] = derive(seed, "again")
            if isinstance(error, TypeError) and "unexpected keyword argument 'seed'" in str(error):
                raise DataError(
                    f"reset() must take seed= ({error}). {group.OLD_GYM_ADVICE}"
                ) from error
            raise

    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[group.End]]:
        envs, cells, fields = self._stepped, self.cells, self.fields
        kind, shape, dtype = self._expected
        # With the old arrays freed first, the allocator hands back the same memory, still cached.
        self.observations = []
        self.observations = arrays = fields.observation.empty(self.n)
        observations = arrays[0] if arrays else np.empty(0)
        by_row: Any = actions[0] if fields.action.single else _by_row(fields, actions, rows)
        rewards = [0.0] * self.n
        ends = []
        for row in rows:
            cells[ITEM] = row
            result = envs[row].step(by_row[row])
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise group.wrong_step_result(result) from None
            # Everything is copied before the next env runs: envs may share their buffers.
            if (
                type(observation) is kind
                and observation.shape == shape
                and observation.dtype is dtype
            ):
                observations[row] = observation
            else:
                fields.observation.write(arrays, row, observation)
            rewards[row] = reward if isinstance(reward, float) else as_reward(reward)
            if info:
                infos.add(position + row, info)
            if terminated or truncated:
                ends.append((row, bool(terminated)))
        cells[ITEM] = -1
        return rewards, ends


def _spec_of(env: Any, max_episode_length: int | None) -> EnvSpec:
    # TimeLimit's public spec is None around an env that was not made from an id.
    limits = [
        getattr(layer, "_max_episode_steps", None)
        for layer in layers_of(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
    ]
    spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    return group.make_spec(*spaces, max_episode_length, *limits)


def _by_row(fields: StepFields, actions: list[Array], rows: Sequence[int]) -> dict[int, Any]:
    return {row: fields.action.row(actions, row) for row in rows}
