"""A vector env for Tianshou's collectors, with several envs in each worker process."""

import copy
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import error, spaces
from gymnasium.vector.utils import batch_space, iterate

try:
    from tianshou.env import BaseVectorEnv
except ModuleNotFoundError as missing:
    raise ImportError(
        f"mpsampler.integrations.tianshou needs {missing.name}: "
        'run pip install ".[tianshou]" in a checkout of mpsampler.'
    ) from missing

from mpsampler.data.arguments import one_of, optional_limit
from mpsampler.data.fields import object_array
from mpsampler.data.nest import Array, Nest
from mpsampler.ipc.process.keeper import CLOSE_SECONDS
from mpsampler.pool.options import Options
from mpsampler.vector import arguments, tables, tianshou_envs
from mpsampler.vector.calls import Call
from mpsampler.vector.env_workers import EnvWorkers
from mpsampler.vector.tables import Chosen
from mpsampler.vector.tianshou_envs import TurnSpace

__all__ = ["MultiprocessingVectorEnv"]

Ids = int | Sequence[int] | Array | None


class MultiprocessingVectorEnv(BaseVectorEnv):
    """Goes where Tianshou's ``SubprocVectorEnv`` does, and returns what ``DummyVectorEnv`` would.

    Observations get the dtype of their space, and an env whose episode has ended must be reset
    before its next step. A worker that dies or hangs is rebuilt: its envs are truncated at that
    step, with their last observation, a reward of 0 and ``info["worker_restarted"]``. The
    keyword-only arguments are those of :class:`mpsampler.MultiprocessingVectorEnv`.

    Args:
        env_fns: A function that builds each env: a gymnasium env, or Tianshou's ``PettingZooEnv``.
        wait_num: For ``AsyncCollector``, how many envs a step waits for. A worker's envs come back
            together, so envs that differ much in speed are best given a worker each.
        timeout: Seconds after which a step returns fewer than that, though at least one.
        share_memory: Ignored. Observations are shared whenever their space allows it.
        context: "fork" copies this process, and so can pass on objects that cannot be pickled.
            Otherwise, workers are fresh interpreters.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: Literal["fork", "spawn"] | None = None,
        *,
        n_workers: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 3,
        on_error: Literal["raise", "restart"] = "raise",
        check_finite: bool = False,
        threads_per_worker: int = 1,
        close_timeout: float = CLOSE_SECONDS,
        concurrent_envs: bool = False,
    ) -> None:
        # The base class would start a worker of its own kind for each env.
        if context is not None:
            one_of("context", context, "fork", "spawn", "forkserver")
        options = Options(
            max_restarts,
            on_error,
            step_timeout,
            check_finite=check_finite,
            threads_per_worker=threads_per_worker,
            start_method="fork" if context == "fork" else "exec",
            reseed_generators=False,
            close_timeout=close_timeout,
            concurrent_envs=concurrent_envs,
        )
        self._env_fns, self.env_num = env_fns, len(env_fns)
        self.wait_num, self.timeout = optional_limit("wait_num", wait_num) or self.env_num, timeout
        if self.wait_num > self.env_num:
            raise ValueError(f"wait_num is {wait_num}, but there are {self.env_num} envs.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be positive, not {timeout!r}.")
        self.is_async = self.wait_num < self.env_num or timeout is not None
        self.is_closed = False
        self._workers = workers = EnvWorkers(
            env_fns, n_workers, options, same_step=False, adapt=tianshou_envs.adapt
        )
        # A collector draws its random actions from these, so seed() must reach the same objects.
        self._action_spaces = [copy.deepcopy(own.action_space) for own in workers.descriptions]
        self._never_reset = set(range(self.env_num))
        space = workers.descriptions[0].observation_space
        self._no_rewards = np.zeros(space.n_agents) if type(space) is TurnSpace else None
        self._batched_space = batch_space(space, 1)
        if isinstance(space, spaces.Tuple):
            self.close()
            raise TypeError(f"Tianshou takes no Tuple of observations. Make {space} a Dict.")

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override]
        """The envs that are stepping, or whose results ``step`` has yet to return."""
        workers = self._workers
        return [] if workers.interrupted else workers.unreceived(workers.everybody)

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override]
        """The other envs."""
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._workers.pool.pids

    def reset(self, env_id: Ids = None, **kwargs: Any) -> tuple[Array, Array]:
        """Reset these envs, or all, with the same keywords. Any steps of theirs are dropped."""
        chosen, seed = self._choose(env_id), kwargs.pop("seed", None)
        return self._reset(chosen, dict.fromkeys(chosen.envs, seed), kwargs)

    def _reset(self, chosen: Chosen, seeds: dict[int, Any], others: Any) -> tuple[Array, Array]:
        workers = self._workers
        keywords = dict.fromkeys(chosen.envs, arguments.frozen_keywords(**others))
        with workers.lock:
            if stepping := sorted(set(self.waiting_id).intersection(chosen.envs)):
                with workers:
                    workers.take(workers.choose(tuple(stepping)))
                    workers.infos.dicts(stepping, tables.INFO)
            with workers:
                workers.reset_some(seeds, keywords)
                observations = self._as_tianshou(workers.take(chosen).observations)
                infos = workers.infos.dicts(chosen.envs, tables.INFO)
                self._never_reset.difference_update(chosen.envs)
                return observations, object_array(infos)

    def step(self, action: Any, id: Ids = None) -> tuple[Array, Array, Array, Array, Array]:
        """Step these envs, or all. ``info["env_id"]`` says whose each result is.

        With ``wait_num`` or ``timeout``, the results are of whichever envs are ready, and an
        ``action`` of None only waits for some.
        """
        workers, chosen = self._workers, self._choose(id)
        with workers.lock:
            if action is not None:
                self._check_can_step(chosen)
                if len(action) != len(chosen.envs):
                    raise ValueError(f"Got {len(action)} actions for {len(chosen.envs)} envs.")
                actions = workers.freeze_actions(chosen, arguments.without_tensors(action))
            elif not self.waiting_id:
                raise ValueError("action is None, but no env is stepping.")
            with workers:
                if action is not None:
                    workers.step(chosen, actions)
                if self.is_async:
                    wanted = min(self.wait_num, len(workers.unreceived(workers.everybody)))
                    if not workers.wait_for(wanted, self.timeout):
                        workers.wait_for(1)
                    chosen = workers.choose(tuple(workers.ready))
                else:
                    workers.finish()
                observations, rewards, terminations, truncations = workers.take(chosen)
                infos = workers.infos.dicts(chosen.envs, tables.INFO)
                for env, info in zip(chosen.envs, infos, strict=True):
                    info["env_id"] = env
                if (nothing := self._no_rewards) is not None:
                    rewards = np.stack([info.pop(tianshou_envs.REWARDS, nothing) for info in infos])
                observations = self._as_tianshou(observations)
                return observations, rewards, terminations, truncations, object_array(infos)

    def _as_tianshou(self, observations: Nest) -> Array:
        """Tianshou has an array of dicts where gymnasium has a dict of arrays."""
        if isinstance(observations, dict):
            observations = tuple(iterate(self._batched_space, observations))
        return object_array(observations) if isinstance(observations, tuple) else observations

    def _check_can_step(self, chosen: Chosen) -> None:
        if self.is_async and (busy := set(self.waiting_id).intersection(chosen.envs)):
            raise ValueError(f"The envs {sorted(busy)} are still stepping.")
        if idle := self._never_reset.union(self._workers.ended()).intersection(chosen.envs):
            raise error.ResetNeeded(f"The envs {sorted(idle)} have no episode. Reset them first.")

    def seed(self, seed: int | Sequence[int] | None = None) -> list[Any]:
        """Reset each env with its seed, seed its action space, and call any ``seed`` method.

        Args:
            seed: One for each env, or one number to which each adds its index.
        """
        seeds, _ = arguments.resets(self.env_num, seed, None)
        self._reset(self._choose(None), seeds, {})
        for space, own in zip(self._action_spaces, seeds.values(), strict=True):
            space.seed(own)
        # As if it only read: a rebuilt env that was seeded again would repeat its episodes.
        return self._call(tianshou_envs.seed, {env: (own,) for env, own in seeds.items()})

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """An attribute of these envs, or of all. It is None for an env that lacks it."""
        envs = self._choose(id).envs
        if key == "action_space":
            return [self._action_spaces[env] for env in envs]
        return self._call(tianshou_envs.get_attribute, dict.fromkeys(envs, (key,)))

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        """Set an attribute of the unwrapped envs, for good: a rebuilt worker sets it again."""
        workers, every = self._workers, dict.fromkeys(self._choose(id).envs, (key, value))
        Call(workers, tianshou_envs.set_attribute, every, key, sets=True).results()

    def render(self, **kwargs: Any) -> list[Any]:
        """Each env's frame."""
        return self._call(tianshou_envs.render, dict.fromkeys(self._choose(None).envs, (kwargs,)))

    def _call(self, function: Callable[..., Any], every: dict[int, Any]) -> list[Any]:
        results = Call(self._workers, function, every, reads=True).results()
        by_env = dict(zip(sorted(every), results, strict=True))
        return [by_env[env] for env in every]

    def _choose(self, ids: Ids) -> Chosen:
        if self.is_closed:
            raise error.ClosedEnvironmentError("The vector env is closed.")
        if ids is None:
            return self._workers.everybody
        given = [ids] if isinstance(ids, numbers.Integral) else ids
        return self._workers.choose(arguments.env_ids(given))

    def close(self) -> None:
        """Close the envs and end the workers. It may be repeated."""
        self.is_closed = True
        self._workers.close()
