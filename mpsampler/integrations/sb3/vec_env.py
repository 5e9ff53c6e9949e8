"""A ``VecEnv`` with several envs in each worker process."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from mpsampler.data.nest import Array, Nest
from mpsampler.errors import SamplerError
from mpsampler.integrations.sb3.remote_envs import RemoteVecEnv
from mpsampler.ipc.process.keeper import GRACE_SECONDS
from mpsampler.pool.options import Options
from mpsampler.vector import infos
from mpsampler.vector.env_workers import EnvWorkers
from mpsampler.vector.transition import Results


class MultiprocessingVecEnv(RemoteVecEnv):
    """Steps envs in worker processes, and returns what ``DummyVecEnv`` would.

    Pass it as ``vec_env_cls`` to ``make_vec_env`` or ``make_atari_env``. A worker that dies or
    hangs is rebuilt: its envs' episodes end at that step as if by a time limit, with a reward of 0
    and ``info["worker_restarted"]``. It sets again what ``set_attr`` had set.

    Args:
        env_fns: A function that builds each env.
        start_method: "fork" copies this process, and so can pass on objects that cannot be
            pickled. None, "exec", "spawn" and "forkserver" all start fresh interpreters.
        n_workers: By default, the CPUs that this process may use. Never more than there are envs.
        step_timeout: Seconds after which a step, reset or construction counts as a death.
        max_restarts: How many failures of one worker in a row are survived.
        on_error: With "restart", an exception in an env is treated like its worker's death.
        check_finite: Whether NaN or infinity in observations, actions or rewards is an error.
        threads_per_worker: The thread limit for torch and BLAS in each worker.
        close_timeout: Seconds that a worker has to close its envs before it is killed.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: Literal["exec", "fork", "spawn", "forkserver"] | None = None,
        *,
        n_workers: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 3,
        on_error: Literal["raise", "restart"] = "raise",
        check_finite: bool = False,
        threads_per_worker: int = 1,
        close_timeout: float = GRACE_SECONDS,
    ) -> None:
        if start_method is None or start_method == "spawn" or start_method == "forkserver":
            start_method = "exec"
        options = Options(
            max_restarts,
            on_error,
            step_timeout,
            check_finite=check_finite,
            threads_per_worker=threads_per_worker,
            start_method=start_method,
            reseed_generators=False,
            close_timeout=close_timeout,
        )
        self._workers = workers = EnvWorkers(env_fns, AutoresetMode.SAME_STEP, n_workers, options)
        self._stepping = False
        first = workers.descriptions[0]
        try:
            super().__init__(workers.n, first.observation_space, first.action_space)
        except BaseException:
            self.close()
            raise
        self.metadata = first.metadata

    def reset(self) -> Nest:
        """Reset every env, with what ``seed`` and ``set_options`` have given since last time."""
        options = {env: own for env, own in enumerate(self._options) if own}
        with self._idle_workers():
            if self._stepping:
                self._results()
            self._workers.reset(dict(enumerate(self._seeds)), options)
            results = self._results()
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._infos_by_env(results)
        return _as_sb3(results.observations)

    def step_async(self, actions: Array) -> None:
        """The first half of ``step``, after which the caller is free until ``step_wait``."""
        if len(actions) != self.num_envs:
            raise ValueError(f"Got {len(actions)} actions for {self.num_envs} envs.")
        if self._stepping and not self._workers.interrupted:
            raise SamplerError("Call step_wait before the next step_async.")
        with self._guard():
            self._workers.step_all(actions)
            self._stepping = True

    def step_wait(self) -> VecEnvStepReturn:
        """The second half of ``step``. An env whose episode has ended has already been reset."""
        if not self._stepping or self._workers.interrupted:
            raise SamplerError("Call step_async first.")
        with self._guard():
            return self._as_step(self._results())

    def _as_step(self, results: Results) -> VecEnvStepReturn:
        step_infos = self._infos_by_env(results)
        for env, (_, final_info) in results.finals.items():
            self.reset_infos[env], step_infos[env] = step_infos[env], final_info
        timeouts = results.truncations & ~results.terminations
        for info, timeout in zip(step_infos, timeouts.tolist(), strict=True):
            info["TimeLimit.truncated"] = timeout
        for env, (final_observation, _) in results.finals.items():
            step_infos[env]["terminal_observation"] = final_observation
        dones = results.terminations | results.truncations
        return _as_sb3(results.observations), results.rewards.astype(np.float32), dones, step_infos

    def _results(self) -> Results:
        self._workers.wait()
        self._stepping = False
        return self._workers.take_all()

    def _infos_by_env(self, results: Results) -> list[dict[str, Any]]:
        found = infos.by_env(results.infos)
        return [found.get(env) or {} for env in range(self.num_envs)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the outermost wrapper of the chosen envs, as SB3's classes do."""
        values = dict.fromkeys(sorted(self._env_numbers(indices)), value)
        with self._idle_workers():
            self._workers.set_attribute(attr_name, values, setattr)

    def _apply(self, function: Callable[[Any], Any], envs: Sequence[int]) -> list[Any]:
        with self._idle_workers():
            self._workers.start_applying(function, dict.fromkeys(envs, ()))
            self._workers.wait()
        return self._workers.applied()

    def _guard(self) -> EnvWorkers:
        if not self._workers.close.alive:
            raise SamplerError("The VecEnv is closed.")
        return self._workers

    @contextlib.contextmanager
    def _idle_workers(self) -> Iterator[None]:
        """Let a step that is under way finish. Its results stay for ``step_wait``."""
        self._stepping &= not self._workers.interrupted
        with self._guard():
            self._workers.wait()
            yield

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._workers.pool.pids

    def close(self) -> None:
        """Close the envs and end the workers. It may be repeated."""
        self._workers.close()


def _as_sb3(observations: Nest) -> Nest:
    return OrderedDict(observations) if isinstance(observations, dict) else observations
