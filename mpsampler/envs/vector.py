"""A gymnasium vector env or an EnvPool env, stepped in one call."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from mpsampler.data.fields import REWARD, DataError
from mpsampler.data.infos import InfoLog, snapshot, unbatch
from mpsampler.data.nest import Array, take
from mpsampler.envs import group
from mpsampler.envs.updates import sub_envs_of

_log = logging.getLogger("mpsampler")

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
_ENVPOOL_BOOKKEEPING = ("env_id", "players")

_Unbatched = dict[Any, tuple[Array, Array | None]]


class _KeptOptions(dict[str, Any]):
    """gymnasium's vector envs pop the mask, before their wrappers look for it."""

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)


class _KeepsLastObservation(Wrapper[Any, Any, Any, Any]):
    """gymnasium keeps ``final_obs`` without a copy, across a reset that may overwrite it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def is_vector(env: Any) -> bool:
    return isinstance(env, VectorEnv) or is_envpool(env)


def is_envpool(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "all_env_ids")


class VectorGroup(group.EnvGroup):
    """Hides the three autoreset modes: ``step`` always leaves the true last observations."""

    lockstep = True

    def __init__(self, env: Any, max_episode_length: int | None) -> None:
        inner = env.unwrapped
        self.env = env
        self._envpool = is_envpool(env)
        self._mode = _autoreset_mode(env)
        self.resets_by_stepping = self._mode is AutoresetMode.NEXT_STEP
        if self._envpool:
            limit = inner.config["max_episode_steps"]
            limit = limit if limit < 2**31 - 1 else None
        else:
            limit = getattr(env.spec, "max_episode_steps", None)
            limit = getattr(env.spec, "kwargs", {}).get("max_episode_steps", limit)
        limit = limit if limit is None or limit > 0 else None
        self.can_cut = self._mode is AutoresetMode.DISABLED
        if max_episode_length and not self.can_cut and (not limit or max_episode_length < limit):
            raise ValueError(group.CANNOT_CUT)
        spaces = env.single_observation_space, env.single_action_space
        super().__init__([env], group.make_spec(*spaces, max_episode_length, limit))
        self.n = env.num_envs
        self._running = False
        self._latest_info: _Unbatched = {}
        self._first_observations: list[Array] = []
        self._inner_keys: set[Any] | None = None
        self._doubts_final_obs = isinstance(inner, AsyncVectorEnv)
        if self._mode is AutoresetMode.SAME_STEP:
            if env is not inner:
                inner.step = self._step_inner
            for row, sub_env in enumerate(sub_envs_of(env)):
                if not isinstance(sub_env, _KeepsLastObservation):
                    inner.envs[row] = _KeepsLastObservation(sub_env)

    @property
    def broken(self) -> bool:
        # AsyncVectorEnv ends the process of an env that has raised.
        return None in getattr(self.env.unwrapped, "parent_pipes", ())

    def _step_inner(self, actions: Any) -> Any:
        """Note the info's keys before wrappers add theirs, which are about the step that ended."""
        inner = self.env.unwrapped
        result = type(inner).step(inner, actions)
        self._inner_keys = set(result[-1])
        return result

    def seed_env(self, row: int, seed: int) -> None:
        if not self._envpool:  # it is seeded when it is made, and only then
            super().seed_env(row, seed)

    def forget_episodes(self) -> None:
        self._running = False

    def reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> list[dict[Any, Any]]:
        if not self._running:
            seed = self._seeds.pop(0, None)
            result = self.env.reset() if seed is None else self.env.reset(seed=seed)
            self._running = True
            self._take_reset(result, None)
        elif self._mode is AutoresetMode.DISABLED:
            self._reset_rows(rows)
        elif self._mode is AutoresetMode.SAME_STEP:
            self.observations = self._first_observations
        if not self._latest_info:
            return [{}] * len(rows)
        return [
            {
                key: snapshot(values[row])
                for key, (values, mask) in self._latest_info.items()
                if mask is None or mask[row]
            }
            for row in rows
        ]

    def _reset_rows(self, rows: Sequence[int]) -> None:
        mask = np.zeros(self.n, bool)
        mask[rows] = True
        self._take_reset(self.env.reset(options=_KeptOptions(reset_mask=mask.copy())), mask)

    def _take_reset(self, result: Any, mask: Array | None) -> None:
        observations, info = group.unpack_reset(result)
        arrays = self.fields.observation.many(observations, self.n)
        if mask is None:
            self.observations = arrays
        else:
            for kept, new in zip(self.observations, arrays, strict=True):
                kept[mask] = new[mask]
        self._latest_info = self._unbatch(info)

    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[group.End]]:
        n = self.n
        result = self.env.step(self.fields.action.nest(actions))
        try:
            observations, rewards, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise group.wrong_step_result(result) from None
        self.observations = self.fields.observation.many(observations, n)
        if type(rewards) is not np.ndarray or rewards.shape != (n,) or rewards.dtype.kind != "f":
            rewards = REWARD.many(rewards, n)
        done = np.logical_or(terminated, truncated)
        if done.shape != (n,):
            raise DataError(f"terminated or truncated has shape {done.shape}, not {(n,)}.")
        ended = done.nonzero()[0].tolist()
        self._latest_info = self._unbatch(info) if info else {}
        if ended and self._mode is AutoresetMode.SAME_STEP:
            self._restore_last_step(info, ended, infos, position)
            if self._inner_keys is not None:
                added = [key for key in self._latest_info if key not in self._inner_keys]
                _record({key: self._latest_info.pop(key) for key in added}, infos, position, None)
            _record(self._latest_info, infos, position, ~done)
        elif info:
            _record(self._latest_info, infos, position, None)
        ends = [(row, bool(terminated[row])) for row in ended]
        if ended and len(rows) < n:
            ends = self._without_idle(ends, rows)
        return rewards, ends

    def _without_idle(self, ends: list[group.End], rows: Sequence[int]) -> list[group.End]:
        wanted = set(rows)
        idle = [row for row, _ in ends if row not in wanted]
        if idle:
            self.release(idle)
        return [end for end in ends if end[0] in wanted]

    def release(self, rows: Sequence[int]) -> None:
        if self._mode is AutoresetMode.DISABLED:  # it refuses to step an env that has finished
            self._reset_rows(rows)

    def _restore_last_step(
        self, info: dict[Any, Any], ended: list[int], infos: InfoLog, position: int
    ) -> None:
        if "final_obs" not in info:
            raise DataError(
                'The vector env reset an episode in its last step but gave no info["final_obs"], '
                "so the last observation is lost. Check its autoreset_mode."
            )
        self._first_observations = self.observations
        self.observations = [array.copy() for array in self.observations]
        for row in ended:
            self.fields.observation.write(self.observations, row, take(info["final_obs"], row))
        if self._doubts_final_obs:
            self._doubts_final_obs = False
            self._warn_of_reused_arrays(ended)
        # ALE gives no final_info. Its last steps then have no info, rather than the reset's.
        done = np.zeros(self.n, bool)
        done[ended] = True
        _record(unbatch("final_info", info.get("final_info", {}), self.n), infos, position, done)

    def _warn_of_reused_arrays(self, ended: list[int]) -> None:
        pairs = zip(self.observations, self._first_observations, strict=True)
        same = [np.array_equal(last[ended], first[ended]) for last, first in pairs if last.ndim > 1]
        if same and all(same):
            _log.warning(
                "A last observation from AsyncVectorEnv equals the next episode's first. If the "
                "envs reuse their observation arrays, its SAME_STEP mode loses the true ones: "
                "return copies, or use another autoreset_mode."
            )

    def _unbatch(self, info: dict[Any, Any]) -> _Unbatched:
        left_out = _ENVPOOL_BOOKKEEPING if self._envpool else _FINAL_KEYS
        return unbatch("info", {k: v for k, v in info.items() if k not in left_out}, self.n)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if hasattr(self.env.unwrapped, "call"):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return super().call(name, args, kwargs)


def _autoreset_mode(env: Any) -> AutoresetMode:
    # ALE writes its mode into the metadata that all VectorEnvs share, so metadata comes last.
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None and env.metadata is not VectorEnv.metadata:
        mode = env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            "The vector env does not say how it resets. Give its class "
            'metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}, or the '
            "mode that it has."
        )
    return AutoresetMode(mode)


def _record(info: _Unbatched, infos: InfoLog, position: int, wanted: Array | None) -> None:
    for key, (values, mask) in info.items():
        if wanted is not None:
            mask = wanted if mask is None else mask & wanted
        if mask is None:
            infos.add_block(position, key, values)
        else:
            rows = mask.nonzero()[0]
            infos.add_scattered(rows + position, key, values[rows])
