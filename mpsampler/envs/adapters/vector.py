"""A gymnasium vector env or an EnvPool env, stepped in one call."""

import copy
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from mpsampler.data.fields import REWARD, DataError, as_flags
from mpsampler.data.infos import InfoLog, Infos, Unbatched, snapshot, unbatch
from mpsampler.data.nest import Array, Nest, take
from mpsampler.envs import group
from mpsampler.envs.updates import attribute_of, layers_of, sub_envs_of

_log = logging.getLogger("mpsampler")

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
_ENVPOOL_BOOKKEEPING = ("env_id", "players")


class _KeptOptions(dict[str, object]):
    """gymnasium's vector envs pop the mask, before their wrappers look for it."""

    def pop(self, key: str, *default: object) -> object:
        return self.get(key, *default)


class _KeepsLastObservation(Wrapper[Nest, Nest, Nest, Nest]):
    """gymnasium keeps ``final_obs`` without a copy, across a reset that may overwrite it."""

    def step(self, action: Nest) -> group.Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def is_vector(env: object) -> bool:
    return isinstance(env, VectorEnv) or is_envpool(env)


def is_envpool(env: object) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "all_env_ids")


def check_flavour(env: Any) -> None:
    """Refuse the vector envs that a worker cannot step truthfully."""
    inner = getattr(env, "unwrapped", env)
    name = type(inner).__name__
    if not is_vector(env):
        if hasattr(env, "num_envs") and hasattr(env, "step_async"):
            raise TypeError(
                f"{type(env).__name__} is a vector env of Stable-Baselines3 or of the old gym "
                "package. Give a factory for one env and set n_envs, or use gymnasium.make_vec."
            )
        return
    if is_envpool(env) and not isinstance(inner, VectorEnv):
        raise TypeError(f"{name} is not EnvPool's gymnasium flavour. Use envpool.make_gymnasium.")
    settings = inner.config if is_envpool(env) else vars(inner)
    if (size := settings.get("batch_size")) and size < inner.num_envs:
        raise ValueError(
            f"{name} has batch_size={size}, so each step returns only some of its "
            f"{inner.num_envs} envs. Leave batch_size out."
        )
    if settings.get("max_num_players", 1) > 1:
        raise ValueError(f"{name} has max_num_players above 1. Use a PettingZoo env instead.")


class VectorGroup(group.EnvGroup):
    """Hides the three autoreset modes: ``step`` always leaves the true last observations."""

    lockstep = True

    def __init__(self, env: Any, max_episode_length: int | None) -> None:
        inner = env.unwrapped
        # A batch keeps infos by key, so there is no use in listing them by env first.
        self.env = env = env.env if type(env) is DictInfoToList else env
        self._envpool = is_envpool(env)
        self._mode = autoreset_mode(env)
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
        self._latest_info: Unbatched = {}
        self._first_observations: list[Array] = []
        self._inner_keys: set[Hashable] | None = None
        self._doubts_final_obs = isinstance(inner, AsyncVectorEnv)
        self._step = env.step
        self._keepers = list(map(_KeepsLastObservation, sub_envs_of(env)))
        if self._mode is autoreset_mode(inner) is AutoresetMode.SAME_STEP:
            if env is inner:
                self._step = self._step_inner
            else:
                inner.step = self._step_inner
        # ALE's life_loss_info=True flags a termination, but plays on without a reset.
        self.may_play_on = type(inner).__module__.startswith("ale_py.")
        self._game_starts = np.zeros(self.n, np.int64)
        self.played_on = np.zeros(self.n, bool)

    @property
    def broken(self) -> bool:
        # AsyncVectorEnv ends the process of an env that has raised.
        return None in getattr(self.env.unwrapped, "parent_pipes", ())

    def _step_inner(self, actions: Nest) -> Any:
        """Note the info's keys before wrappers add theirs, which are about the step that ended."""
        inner: Any = self.env.unwrapped
        if not self._keepers:
            result = type(inner).step(inner, actions)
        else:  # only for this step, so that updates and calls see the user's own envs
            own, inner.envs = inner.envs, self._keepers
            try:
                result = type(inner).step(inner, actions)
            finally:
                inner.envs = own
        self._inner_keys = set(result[-1])
        return result

    def seed_env(self, row: int, seed: int) -> None:
        if not self._envpool:  # it is seeded when it is made, and only then
            super().seed_env(row, seed)

    def forget_episodes(self) -> None:
        self._running = False

    def reset(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        if not self._running:
            seeded: dict[str, Any] = {"seed": self._seeds.pop(0)} if 0 in self._seeds else {}
            result = self.env.reset(**seeded, **self.take_options(0))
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
        options = _KeptOptions(self.take_options(0).get("options", {}), reset_mask=mask.copy())
        self._take_reset(self.env.reset(options=options), mask)

    def _take_reset(self, result: object, mask: Array | None) -> None:
        observations, info = group.unpack_reset(result)
        arrays = self.fields.observation.many(observations, self.n)
        if mask is None:
            self.observations = arrays
        else:
            for kept, new in zip(self.observations, arrays, strict=True):
                kept[mask] = new[mask]
        self._latest_info = self._unbatch(info)
        if self.may_play_on:
            self._notice_games(info)

    def _notice_games(self, info: Infos) -> None:
        starts = info["frame_number"] - info["episode_frame_number"]
        self.played_on, self._game_starts = starts == self._game_starts, starts

    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Array, list[group.End]]:
        n = self.n
        result = self._step(self.fields.action.nest(actions))
        try:
            observations, rewards, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise group.wrong_step_result(result) from None
        self.observations = self.fields.observation.many(observations, n)
        if type(rewards) is not np.ndarray or rewards.shape != (n,) or rewards.dtype.kind != "f":
            rewards = REWARD.many(rewards, n)
        terminated = as_flags("terminated", terminated, n)
        done = terminated | as_flags("truncated", truncated, n)
        ended = done.nonzero()[0].tolist()
        self._latest_info = self._unbatch(info) if info else {}
        if self.may_play_on:
            self._notice_games(info)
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
            if self.played_on[row]:  # its final_obs is stale
                continue
            self.fields.observation.write(self.observations, row, take(info["final_obs"], row))
        if self._doubts_final_obs:
            self._doubts_final_obs = False
            self._warn_of_reused_arrays(ended)
        # ALE gives no final_info. Its last steps then have no info, rather than the reset's.
        done = np.zeros(self.n, bool)
        done[ended] = True
        if self.may_play_on:
            _record(self._latest_info, infos, position, done & self.played_on)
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

    def _unbatch(self, info: object) -> Unbatched:
        if not isinstance(info, Mapping):
            raise DataError(f"info is a {type(info).__name__}, but a dict of arrays was expected.")
        left_out = _ENVPOOL_BOOKKEEPING if self._envpool else _FINAL_KEYS
        return unbatch("info", {k: v for k, v in info.items() if k not in left_out}, self.n)

    def call(
        self, name: str | Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> list[Any]:
        if not isinstance(name, str):
            return super().call(name, args, kwargs)
        *wrappers, inner = layers = layers_of(self.env)
        wrappers_own = not hasattr(inner, name) and any(hasattr(each, name) for each in wrappers)
        if any(hasattr(layer, "call") for layer in layers) and not wrappers_own:
            return list(attribute_of(self.env, "call")(name, *args, **kwargs))
        return super().call(name, args, kwargs)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    *wrappers, _ = layers_of(env)
    for layer in wrappers:
        own, below = (each.metadata.get("autoreset_mode") for each in (layer, layer.env))
        if own is not None and own != below:  # this wrapper does the resetting in its own way
            return AutoresetMode(own)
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


def _record(info: Unbatched, infos: InfoLog, position: int, wanted: Array | None) -> None:
    for key, (values, mask) in info.items():
        if wanted is not None:
            mask = wanted if mask is None else mask & wanted
        if mask is None:
            infos.add_block(position, key, values)
        else:
            rows = mask.nonzero()[0]
            infos.add_scattered(rows + position, key, values[rows])
