"""SAC, TD3 and DQN: SB3's own loop, given recorded actions and their outcomes."""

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
from mpsampler.integrations.sb3.agents import OffPolicyAgent
from mpsampler.integrations.sb3.model import WorkerModel
from mpsampler.integrations.sb3.recording import Recording


@dataclass
class _Rollout:
    """One call of ``collect_rollouts``."""

    env: VecEnv
    buffer: ReplayBuffer
    noises: list[ActionNoise]
    recording_length: int
    recording: Recording | None = None
    steps: int = 0


class OffPolicyModel(WorkerModel, OffPolicyAlgorithm):
    _rollout: _Rollout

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
        workers, complete = self._workers(env), False
        self._refuse_overrides()
        by_episode = train_freq.unit is TrainFrequencyUnit.EPISODE
        if by_episode and env.num_envs > 1:
            raise ValueError("SB3 allows train_freq in episodes only with n_workers=1, n_envs=1.")
        # An episode's length is unknown, and steps past its end would be from an old policy.
        length = 1 if by_episode else train_freq.frequency
        noises = _noise_of_each_env(action_noise, env.num_envs)
        self._rollout = _Rollout(env, replay_buffer, noises, length)
        try:
            # Without the noise, which the workers have reset at the right steps already.
            result = super().collect_rollouts(
                env, callback, train_freq, replay_buffer, None, learning_starts, log_interval
            )
            complete = result.continue_training
        finally:
            del self._rollout
            if not complete:
                workers.interrupt()
        return result

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        rollout = self._rollout
        if rollout.recording is None or rollout.recording.exhausted:
            rollout.recording = self._record_ahead(rollout, learning_starts)
        stored = rollout.recording.agent_infos["action"][rollout.recording.tick]
        sent, step = rollout.recording.advance()
        self._workers(rollout.env).cue(step)
        rollout.steps += 1
        return sent, stored

    def _record_ahead(self, rollout: _Rollout, learning_starts: int) -> Recording:
        random_until = 0 if self.use_sde and self.use_sde_at_warmup else learning_starts
        random_actions = {}
        for tick in range(rollout.recording_length):
            timesteps = self.num_timesteps + tick * self.n_envs
            if timesteps < random_until or self._explores(timesteps):
                draws = [self.action_space.sample() for _ in range(self.n_envs)]
                random_actions[tick] = np.stack(draws)
        recording = self._record(
            rollout.env,
            OffPolicyAgent,
            rollout.recording_length,
            steps_before=rollout.steps,
            random_actions=random_actions,
            noises=rollout.noises,
        )
        for env, noise in enumerate(rollout.noises):
            vars(noise).update(vars(recording.agent_infos["noise"][-1, env]))
        _truncate_abandoned(rollout.buffer, recording.starts)
        return recording

    def _explores(self, timesteps: int) -> bool:
        """Whether the step after ``timesteps`` is taken at random, although warm-up is over."""
        return False

    def _refuse_overrides(self) -> None:
        known = OffPolicyModel._sample_action, OffPolicyAlgorithm.predict, sb3.DQN.predict
        for name in "_sample_action", "predict":
            if getattr(type(self), name) not in known:
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which the workers cannot call. "
                    "Override the policy's _predict, or use action_noise."
                )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout"]


def _noise_of_each_env(noise: ActionNoise | None, n: int) -> list[ActionNoise]:
    if noise is None:
        return []
    noises = noise.noises if isinstance(noise, VectorizedActionNoise) else [noise]
    if isinstance(noise, VectorizedActionNoise) and (
        type(noise).__call__ is not VectorizedActionNoise.__call__
    ):
        raise TypeError(
            f"action_noise: {type(noise).__name__} draws for all envs at once, but they are in "
            "different workers. Pass the noise for one env."
        )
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


class DQN(OffPolicyModel, sb3.DQN):
    """SB3's DQN, collecting in ``n_workers`` processes with ``n_envs`` envs each."""

    def _explores(self, timesteps: int) -> bool:
        rate = self.exploration_rate
        if timesteps > self.num_timesteps:  # the rate that _on_step will have set by then
            rate = self.exploration_schedule(1 - timesteps / self._total_timesteps)
        return bool(np.random.rand() < rate)
