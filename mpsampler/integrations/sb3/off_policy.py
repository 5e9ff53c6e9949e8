"""SAC, TD3, DDPG and DQN: SB3's own loop, given recorded actions and their outcomes."""

import functools
from dataclasses import dataclass

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from mpsampler.data.nest import Array
from mpsampler.integrations.sb3.model import WorkerModel
from mpsampler.integrations.sb3.recorded_rollout import RecordedRollout
from mpsampler.integrations.sb3.rollout_policies import OffPolicyRolloutPolicy
from mpsampler.integrations.sb3.sampler_vec_env import SamplerVecEnv


@dataclass
class _Collection:
    """One call of ``collect_rollouts``, which may need several recorded rollouts."""

    env: VecEnv
    workers: SamplerVecEnv
    buffer: ReplayBuffer
    noises: list[ActionNoise]
    rollout_length: int
    rollout: RecordedRollout | None = None
    steps: int = 0


class OffPolicyModel(WorkerModel, OffPolicyAlgorithm):
    #: Set while the workers act for the model.
    _collection: _Collection | None = None

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Add to ``replay_buffer`` the steps or episodes that ``train_freq`` asks for."""
        collect = functools.partial(
            super().collect_rollouts, env, callback, train_freq, replay_buffer
        )
        workers, complete = self._workers_for(env, self._obstacle(action_noise)), False
        if workers is None:
            return collect(action_noise, learning_starts, log_interval)
        by_episode = train_freq.unit is TrainFrequencyUnit.EPISODE
        if by_episode and env.num_envs > 1:
            raise ValueError("SB3 allows train_freq in episodes only with n_workers=1, n_envs=1.")
        # An episode's length is unknown, and steps past its end would be from an old policy.
        length = 1 if by_episode else train_freq.frequency
        noises = _noise_of_each_env(action_noise, env.num_envs)
        self._collection = _Collection(env, workers, replay_buffer, noises, length)
        try:
            # Without the noise, which the workers have reset at the right steps already.
            result = collect(None, learning_starts, log_interval)
            complete = result.continue_training
        finally:
            del self._collection
            if not complete:
                workers.interrupt()
        return result

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        if (collection := self._collection) is None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if collection.rollout is None or collection.rollout.exhausted:
            collection.rollout = self._record_ahead(collection, learning_starts)
        stored = collection.rollout.agent_infos["action"][collection.rollout.position]
        sent, step = collection.rollout.advance()
        collection.workers.queue_step(step)
        collection.steps += 1
        return sent, stored

    def _record_ahead(self, collection: _Collection, learning_starts: int) -> RecordedRollout:
        random_until = 0 if self.use_sde and self.use_sde_at_warmup else learning_starts
        random_actions = {}
        for step in range(collection.rollout_length):
            timesteps = self.num_timesteps + step * self.n_envs
            if timesteps < random_until or self._explores(timesteps):
                draws = [self.action_space.sample() for _ in range(self.n_envs)]
                random_actions[step] = np.stack(draws)
        rollout = self._record(
            collection.env,
            OffPolicyRolloutPolicy,
            collection.rollout_length,
            steps_before=collection.steps,
            random_actions=random_actions,
            noises=collection.noises,
        )
        for env, noise in enumerate(collection.noises):
            vars(noise).update(vars(rollout.agent_infos["noise"][-1, env]))
        _truncate_abandoned(collection.buffer, rollout.starts)
        return rollout

    def _explores(self, timesteps: int) -> bool:
        """Whether the step after ``timesteps`` is taken at random, although warm-up is over."""
        return False

    def _obstacle(self, noise: ActionNoise | None) -> str | None:
        """Why the workers cannot choose this model's actions, if they cannot."""
        known = OffPolicyModel._sample_action, OffPolicyAlgorithm.predict, sb3.DQN.predict
        for name in "_sample_action", "predict":
            if getattr(getattr(self, name), "__func__", None) not in known:
                return f"{type(self).__name__} overrides {name}"
        if isinstance(noise, VectorizedActionNoise) and (
            type(noise).__call__ is not VectorizedActionNoise.__call__
        ):
            return f"{type(noise).__name__} draws the noise for all envs at once"
        return None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collection"]


def _noise_of_each_env(noise: ActionNoise | None, n: int) -> list[ActionNoise]:
    if noise is None:
        return []
    noises = noise.noises if isinstance(noise, VectorizedActionNoise) else [noise]
    if len(noises) != n:
        raise ValueError(f"action_noise is for {len(noises)} envs, but the model has {n}.")
    return noises


def _truncate_abandoned(buffer: ReplayBuffer, starts: Array) -> None:
    """End the stored episodes that never will, as a time limit would have.

    N-step returns, hindsight goals and ``optimize_memory_usage`` all read the next row as the
    next step, unless a row is marked as done.
    """
    if buffer.size() == 0:
        return
    last = buffer.pos - 1
    for env in np.flatnonzero(starts & (buffer.dones[last] == 0)).tolist():
        buffer.dones[last, env] = True
        buffer.timeouts[last, env] = buffer.handle_timeout_termination
        if isinstance(buffer, sb3.HerReplayBuffer):
            buffer._compute_episode_length(env)


class SAC(OffPolicyModel, sb3.SAC):
    """SB3's SAC, collecting in ``n_workers`` processes with ``n_envs`` envs each."""


class TD3(OffPolicyModel, sb3.TD3):
    """SB3's TD3, collecting in ``n_workers`` processes with ``n_envs`` envs each."""


class DDPG(OffPolicyModel, sb3.DDPG):
    """SB3's DDPG, collecting in ``n_workers`` processes with ``n_envs`` envs each."""


class DQN(OffPolicyModel, sb3.DQN):
    """SB3's DQN, collecting in ``n_workers`` processes with ``n_envs`` envs each."""

    def _explores(self, timesteps: int) -> bool:
        rate = self.exploration_rate
        if timesteps > self.num_timesteps:  # the rate that _on_step will have set by then
            rate = self.exploration_schedule(1 - timesteps / self._total_timesteps)
        return bool(np.random.rand() < rate)
