"""The workers' envs, as the ``VecEnv`` that a model holds."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from mpsampler.data.nest import Array, Nest
from mpsampler.envs.updates import EnvUpdate
from mpsampler.integrations.sb3.agents import Agent, Order
from mpsampler.integrations.sb3.hosting import NEXT_EPISODE, HostedEnv, HostingWorker
from mpsampler.integrations.sb3.networks import acting_copy
from mpsampler.integrations.sb3.recording import Recording, Step, copy_row, set_row
from mpsampler.samplers.processes import MultiprocessingSampler


class WorkerEnvs(VecEnv):
    """Envs in worker processes.

    For training, ``record`` has the workers run ahead, and ``cue`` makes ``step`` hand out what
    they recorded. Any other ``step``, such as an evaluation's, really steps the envs.
    """

    def __init__(self, env: Any, n_workers: int | None, n_envs: int | None, seed: int | None):
        _refuse_vector(env)
        self.envs_per_worker = 1 if n_envs is None else n_envs
        self.sampler = MultiprocessingSampler(
            None,
            env,
            seed=seed,
            n_workers=n_workers,
            n_envs=self.envs_per_worker,
            worker_class=HostingWorker,
            progress=False,
        )
        self.n_workers = len(self.sampler.worker_pids)
        self._policy: BasePolicy | None = None
        self._cued: Step | None = None
        self._actions = np.empty(0)
        self._interrupted = False
        spec, total = self.sampler.env_spec, self.n_workers * self.envs_per_worker
        super().__init__(int(total), spec.observation_space, spec.action_space)

    def record(self, policy: BasePolicy, kind: type[Agent], order: Order) -> Recording:
        """Have the workers carry out ``order`` with their copies of ``policy``."""
        agents: Any = order
        if policy is not self._policy:
            network, n = acting_copy(policy), self.num_envs // self.n_workers
            agents = [kind(network, worker * n, n, order) for worker in range(self.n_workers)]
            # If the call fails, it is not known whose policy the workers hold.
            self._policy, self._interrupted = None, True
        # Any update of the envs makes the sampler start new episodes.
        restart = EnvUpdate() if self._interrupted else None
        batch = self.sampler.obtain_samples(None, order.length * self.num_envs, agents, restart)
        self._policy, self._interrupted = policy, False
        return Recording(batch)

    def cue(self, step: Step) -> None:
        self._cued = step

    def interrupt(self) -> None:
        """Note that the envs took steps that the model has not stored, so episodes cannot go on."""
        self._interrupted, self._cued = True, None

    def reset(self) -> Nest:
        self.interrupt()
        arguments = zip(self._seeds, self._options, strict=True)
        results = self._each(HostedEnv.begin, dict(enumerate(arguments)))
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info for _, info in results]
        return self._stack([observation for observation, _ in results])

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step, self._cued = self._cued or self._step_now(), None
        observations, infos = step.observations, step.infos
        for info, truncated in zip(infos, step.truncations.tolist(), strict=True):
            info["TimeLimit.truncated"] = truncated
        dones = step.terminations | step.truncations
        for env in np.flatnonzero(dones):
            infos[env]["terminal_observation"] = copy_row(observations, env)
            opening = infos[env].pop(NEXT_EPISODE)
            set_row(observations, env, opening["observation"])
            self.reset_infos[env] = opening["info"]
        return observations, step.rewards.astype(np.float32), dones, infos

    def _step_now(self) -> Step:
        self.interrupt()
        arguments = {env: (self._actions[env],) for env in range(self.num_envs)}
        results = self._each(HostedEnv.step, arguments)
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        return Step(
            self._stack(observations),
            np.array(rewards).reshape(self.num_envs),
            terminated,
            truncated & ~terminated,
            [dict(info) for info in infos],
        )

    def _stack(self, observations: Sequence[Any]) -> Nest:
        arrays = create_empty_array(self.observation_space, self.num_envs)
        for env, observation in enumerate(observations):
            set_row(arrays, env, observation)
        return arrays

    def close(self) -> None:
        self.sampler.close()

    def has_attr(self, attr_name: str) -> bool:
        return all(self._on(None, _has, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        # Asked first, because an AttributeError in a worker would arrive as a WorkerError.
        if not all(self._on(indices, _has, attr_name)):
            raise AttributeError(f"The env has no attribute {attr_name!r}.")
        return self._on(indices, _get, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._on(indices, _set, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._on(indices, _call, method_name, method_args, kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: Any = None
    ) -> list[bool]:
        return self._on(indices, _wrapped_in, wrapper_class)

    def get_images(self) -> list[Array | None]:
        return self.env_method("render")

    def _on(self, indices: VecEnvIndices, function: Callable[..., Any], *args: Any) -> list[Any]:
        envs = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        return self._each(function, dict.fromkeys(envs, args))

    def _each(self, function: Callable[..., Any], arguments: dict[int, Any]) -> list[Any]:
        results = self.sampler.call("serve", function, arguments)
        return [results[env] for env in arguments]


def worker_envs(env: Any) -> WorkerEnvs | None:
    """The workers behind ``env``, if it is what ``get_env`` of one of our models returns."""
    inner = env.venv if type(env) is VecTransposeImage else env
    return inner if isinstance(inner, WorkerEnvs) else None


def _refuse_vector(env: Any) -> None:
    if isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None:
        raise TypeError(
            "VecNormalize is not supported, because its statistics change at every step and the "
            "workers act without them. Normalise inside the env factory instead, for example "
            "with gymnasium.wrappers.NormalizeObservation."
        )
    if isinstance(env, VecEnv | gymnasium.vector.VectorEnv):
        raise TypeError(
            f"{type(env).__name__} is not supported, because the workers build and step the envs. "
            "Pass an env id or a factory for one env, with n_workers and n_envs."
        )


def _has(hosted: HostedEnv, name: str) -> bool:
    return hosted.env.has_wrapper_attr(name)


def _get(hosted: HostedEnv, name: str) -> Any:
    return hosted.env.get_wrapper_attr(name)


def _set(hosted: HostedEnv, name: str, value: Any) -> None:
    hosted.env.set_wrapper_attr(name, value)


def _call(hosted: HostedEnv, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _get(hosted, name)(*args, **kwargs)


def _wrapped_in(hosted: HostedEnv, wrapper: Any) -> bool:
    return is_wrapped(hosted.env, wrapper)
