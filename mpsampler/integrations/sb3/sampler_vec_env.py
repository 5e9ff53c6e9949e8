"""A sampler's envs, as the ``VecEnv`` that one of our models holds."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from mpsampler.data.nest import Array, Nest
from mpsampler.envs.resolver import resolve, with_render_mode
from mpsampler.envs.updates import EnvUpdate, is_env
from mpsampler.integrations.sb3.digests import digest
from mpsampler.integrations.sb3.networks import acting_copy, structure
from mpsampler.integrations.sb3.packed_infos import unpack
from mpsampler.integrations.sb3.recorded_rollout import RecordedRollout, Step
from mpsampler.integrations.sb3.remote_envs import RemoteVecEnv
from mpsampler.integrations.sb3.rollout_policies import RolloutParameters, RolloutPolicy
from mpsampler.integrations.sb3.worker import EPISODE_END, INFO, AutoresetEnv, SB3Worker
from mpsampler.ipc import pickling
from mpsampler.samplers.processes import MultiprocessingSampler


class SamplerVecEnv(RemoteVecEnv):
    """Envs in worker processes that can also hold a copy of the policy.

    For training, ``record`` has the workers run ahead, and ``queue_step`` makes ``step`` hand out
    what they recorded. Any other ``step``, such as an evaluation's, really steps the envs.
    """

    #: The env objects that the workers copied, each with its digest at that time.
    _originals: Sequence[tuple[Any, bytes]] = ()

    def __init__(self, env: Any, n_workers: int | None, n_envs: int | None, seed: int | None):
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError(
                f"{type(env).__name__} is not supported, by SB3 either. Pass an env id or a "
                "factory for one env, with n_workers and n_envs."
            )
        sources = env if isinstance(env, list) else [env]
        self.envs_per_worker = 1 if n_envs is None else n_envs
        self.sampler = MultiprocessingSampler(
            None,
            _able_to_render(env),
            seed=seed,
            n_workers=len(sources) if n_workers is None else n_workers,
            n_envs=self.envs_per_worker,
            worker_class=SB3Worker,
            worker_args={"from_factory": any(map(callable, sources))},
            progress=False,
        )
        self._originals = [(source, digest(source)) for source in sources if is_env(source)]
        self.n_workers = len(self.sampler.worker_pids)
        #: The ``structure`` of the policy that was last copied, and the copy until it is sent.
        self._structure: list[Any] | None = None
        self._unsent: BasePolicy | None = None
        self._queued: Step | None = None
        self._actions = np.empty(0)
        self._interrupted = False
        spec, total = self.sampler.env_spec, self.n_workers * self.envs_per_worker
        super().__init__(int(total), spec.observation_space, spec.action_space)
        self.metadata = self.get_attr("metadata", 0)[0]

    def __getstate__(self) -> dict[str, Any]:
        # These hold the model's policy and the caller's envs.
        return {**vars(self), "_structure": None, "_unsent": None, "_originals": []}

    def use_policy(self, policy: BasePolicy) -> None:
        """Have the next ``record`` send a copy of ``policy``, unless its weights are enough.

        Raises:
            TypeError: If the policy cannot be copied or pickled.
        """
        if (current := structure(policy)) != self._structure:
            network = acting_copy(policy)
            pickling.dump(network)
            self._structure, self._unsent = current, network

    def record(self, kind: type[RolloutPolicy], params: RolloutParameters) -> RecordedRollout:
        """Have the workers collect a rollout with the policy that ``use_policy`` was given."""
        if any(digest(env) != before for env, before in self._originals):
            raise ValueError(
                "Your env object has been changed or stepped, but the workers have copies of it "
                "as it was. Change those with model.get_env().set_attr, or copy it anew with "
                "model.set_env(env). Evaluate on another env."
            )
        update: Any = params
        if self._unsent is not None:
            n = self.envs_per_worker
            update = [kind(self._unsent, worker * n, n, params) for worker in range(self.n_workers)]
        # Any update of the envs makes the sampler start new episodes.
        restart = EnvUpdate() if self._interrupted else None
        # If the call fails, the workers' copies and episodes are in an unknown state.
        structure, self._structure, self._interrupted = self._structure, None, True
        batch = self.sampler.obtain_samples(None, params.length * self.num_envs, update, restart)
        self._structure, self._unsent, self._interrupted = structure, None, False
        return RecordedRollout(batch)

    def queue_step(self, step: Step) -> None:
        self._queued = step

    def interrupt(self) -> None:
        """Note that the envs took steps that the model has not stored, so episodes cannot go on."""
        self._interrupted, self._queued = True, None

    def reset(self) -> Nest:
        self.interrupt()
        arguments = zip(self._seeds, self._options, strict=True)
        results = self._call(AutoresetEnv.start_episode, dict(enumerate(arguments)))
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info for _, info in results]
        return self._stack([observation for observation, _ in results])

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step, self._queued = self._queued or self._step_now(), None
        infos = []
        for env, truncated in enumerate(step.truncations.tolist()):
            packed = step.infos[env]
            if EPISODE_END in packed:
                info, first, self.reset_infos[env] = unpack(packed[EPISODE_END])
                _set_row(step.observations, env, first)
            else:
                info = unpack(packed[INFO]) if packed else {}
            info["TimeLimit.truncated"] = truncated
            infos.append(info)
        dones = step.terminations | step.truncations
        return step.observations, step.rewards.astype(np.float32), dones, infos

    def _step_now(self) -> Step:
        self.interrupt()
        arguments = {env: (self._actions[env],) for env in range(self.num_envs)}
        results = self._call(AutoresetEnv.step, arguments)
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        return Step(
            self._stack(observations),
            np.array(rewards).reshape(self.num_envs),
            terminated,
            truncated & ~terminated,
            list(infos),
        )

    def _stack(self, observations: Sequence[Any]) -> Nest:
        arrays = create_empty_array(self.observation_space, self.num_envs)
        for env, observation in enumerate(observations):
            _set_row(arrays, env, observation)
        return arrays

    def close(self) -> None:
        self.sampler.close()

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._map(lambda env: env.set_wrapper_attr(attr_name, value), indices)

    def _apply(
        self, function: Callable[[Any], Any], envs: Sequence[int], name: str, *, reads: bool
    ) -> list[Any]:
        return self._call(lambda row: function(row.env), dict.fromkeys(envs, ()), name, reads=reads)

    def _call(
        self,
        function: Callable[..., Any],
        arguments: dict[int, Any],
        name: str = "",
        *,
        reads: bool = True,
    ) -> list[Any]:
        """Our own resets and steps count as reads, since a rebuilt worker must not repeat them."""
        results = self.sampler._call(("apply", (function, arguments), {}), name, reads=reads)
        return [results[env] for env in arguments]


def sampler_vec_env(env: Any) -> SamplerVecEnv | None:
    """The workers behind ``env``, if it is what ``get_env`` of one of our models returns."""
    inner = env.venv if type(env) is VecTransposeImage else env
    return inner if isinstance(inner, SamplerVecEnv) else None


def _able_to_render(source: Any) -> Any:
    """SB3 makes an env from an id with ``render_mode="rgb_array"``, if the env accepts that."""
    if isinstance(source, list):
        return list(map(_able_to_render, source))
    if not isinstance(source, str) or not isinstance(spec := resolve(source), EnvSpec):
        return source

    def make() -> Any:
        try:
            return gymnasium.make(with_render_mode(spec, "rgb_array"))
        except TypeError:
            return gymnasium.make(spec)

    return make


def _set_row(arrays: Nest, row: int, value: Nest) -> None:
    if isinstance(arrays, dict):
        for key, array in arrays.items():
            array[row] = value[key]
    else:
        arrays[row] = value
