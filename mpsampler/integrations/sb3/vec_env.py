"""A ``VecEnv`` with several envs in each worker process."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from mpsampler.data.nest import Array, Nest
from mpsampler.errors import SamplerError
from mpsampler.integrations.sb3.remote_envs import RemoteVecEnv
from mpsampler.ipc.process.keeper import CLOSE_SECONDS
from mpsampler.pool.options import Options
from mpsampler.vector import joint, tables
from mpsampler.vector.arguments import frozen_keywords, without_tensors
from mpsampler.vector.calls import Call
from mpsampler.vector.env_workers import EnvWorkers, Results
from mpsampler.vector.members import Rows


class MultiprocessingVecEnv(RemoteVecEnv):
    """Steps envs in worker processes, and returns what ``DummyVecEnv`` would.

    Pass it as ``vec_env_cls`` to ``make_vec_env`` or ``make_atari_env``. A worker that dies or
    hangs is rebuilt: its envs' episodes end at that step as if by a time limit, with a reward of 0
    and ``info["worker_restarted"]``. What ``set_attr`` and ``env_method`` had changed is kept.

    Args:
        env_fns: A function that builds each env. One that returns a PettingZoo parallel env, or a
            vector env with same-step autoreset, gets a row for each agent or sub-env. Each step of
            an absent agent is an episode of zeros, with ``info["present"]`` False.
        start_method: "fork" copies this process, and so can pass on objects that cannot be
            pickled. None, "exec", "spawn" and "forkserver" all start fresh interpreters.
        n_workers: By default, the CPUs that this process may use. Never more than there are envs.
        step_timeout: Seconds after which a step, reset or construction counts as a death.
        max_restarts: How many failures of one worker in a row are survived.
        on_error: With "restart", an exception in an env is treated like its worker's death.
        check_finite: Whether NaN or infinity in observations, actions or rewards is an error.
        threads_per_worker: The thread limit for torch and BLAS in each worker.
        close_timeout: Seconds that each env has to close before its worker is killed.
        concurrent_envs: Whether a worker's envs wait side by side, on threads or an event loop.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        start_method: Literal["exec", "fork", "spawn", "forkserver"] | None = None,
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
            concurrent_envs=concurrent_envs,
        )
        adapt = functools.partial(joint.as_rows, AutoresetMode.SAME_STEP)
        self._workers = workers = EnvWorkers(
            env_fns, n_workers, options, same_step=True, adapt=adapt
        )
        self._stepping = False
        first = workers.descriptions[0]
        self._rows = Rows(workers, same_step=True) if first.members else None
        spec = first.specs()[0]
        try:
            super().__init__(workers.n * workers.width, spec.observation_space, spec.action_space)
        except BaseException:
            self.close()
            raise
        self.metadata = first.metadata

    def reset(self) -> Nest:
        """Reset every env, with what ``seed`` and ``set_options`` have given since last time."""
        workers, no_options = self._workers, frozen_keywords()
        seeds, options, rows = self._seeds, self._options, self._rows
        if rows:
            # SB3's seeds count up from one number, and a game adds its own index to that.
            seeds = seeds[: workers.n] if rows.are_agents else rows.seeds_of_sub_envs(seeds)
            options = rows.by_env(options, "options")
        keywords = [frozen_keywords(options=own) if own else no_options for own in options]
        with workers.lock, workers:
            self._stepping = False
            workers.reset(dict(enumerate(seeds)), dict(enumerate(keywords)))
            workers.finish()
            self._reset_seeds()
            self._reset_options()
            if rows:
                results, present, infos = rows.read(
                    workers.everybody, workers.take_all(), reset=True
                )
                self.reset_infos = rows.listed(infos, present)
                return _as_sb3(results.observations)
            self.reset_infos = workers.infos.dicts(range(self.num_envs), tables.INFO)
            return _as_sb3(workers.take_all().observations)

    def step(self, actions: Array) -> VecEnvStepReturn:
        """Step every env. One whose episode has ended has already been reset."""
        with self._workers.lock:
            self.step_async(actions)
            return self.step_wait()

    def step_async(self, actions: Array) -> None:
        """The first half of ``step``, after which the caller is free until ``step_wait``.

        If the last step was never waited for, this one truncates the episodes, as after an error.
        """
        workers = self._workers
        if len(actions) != self.num_envs:
            raise ValueError(f"Got {len(actions)} actions for {self.num_envs} envs.")
        actions = without_tensors(actions)
        checked = (self._rows or workers).freeze_actions(workers.everybody, actions)
        with workers.lock:
            workers.interrupted |= self._stepping
            with workers:
                workers.step(workers.everybody, checked)
                self._stepping = True

    def step_wait(self) -> VecEnvStepReturn:
        """The second half of ``step``."""
        workers = self._workers
        with workers.lock:
            if not self._stepping or workers.interrupted:
                workers.check_usable()
                raise SamplerError("Call step_async first.")
            with workers:
                workers.finish()
                self._stepping = False
                return self._as_step(workers.take_all())

    def _as_step(self, results: Results) -> VecEnvStepReturn:
        reader, rows = self._workers.infos, self._rows
        if rows:
            results, present, by_row = rows.read(self._workers.everybody, results)
        dones = results.terminations | results.truncations
        ended = dones.nonzero()[0].tolist()
        if rows:
            infos = rows.listed(by_row, present)
            last_infos = [infos[row].pop(joint.FINAL_INFO) for row in ended]
            finals = [{"observation": infos[row].pop(joint.FINAL_OBSERVATION)} for row in ended]
        else:
            infos = reader.dicts(range(self.num_envs), tables.INFO)
            last_infos = reader.dicts(ended, tables.FINAL_INFO)
            finals = reader.dicts(ended, tables.FINAL_OBSERVATION)
        for env, info in zip(ended, last_infos, strict=True):
            self.reset_infos[env], infos[env] = infos[env], info
        timeouts = results.truncations > results.terminations
        for info, timeout in zip(infos, timeouts.tolist(), strict=True):
            info["TimeLimit.truncated"] = timeout
        for env, final in zip(ended, finals, strict=True):
            infos[env]["terminal_observation"] = final["observation"]
        return _as_sb3(results.observations), results.rewards.astype(np.float32), dones, infos

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the outermost wrapper of the chosen envs, as SB3's classes do."""
        values = dict.fromkeys(self._env_numbers(indices), (attr_name, value))
        self._call(Call(self._workers, setattr, values, attr_name, sets=True))

    def _apply(
        self, function: Callable[[Any], Any], envs: Sequence[int], name: str, *, reads: bool
    ) -> list[Any]:
        return self._call(Call(self._workers, function, dict.fromkeys(envs, ()), name, reads=reads))

    def _call(self, call: Call) -> list[Any]:
        """A step that is under way finishes first. Its results stay for ``step_wait``."""
        with self._workers.lock:
            self._stepping &= not self._workers.interrupted
            return call.results()

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._workers.pool.pids

    def close(self) -> None:
        """Close the envs and end the workers. It may be repeated."""
        self._workers.close()


def _as_sb3(observations: Nest) -> Nest:
    return OrderedDict(observations) if isinstance(observations, dict) else observations
