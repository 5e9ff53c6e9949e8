"""PPO and A2C: filling the rollout buffer from a recorded rollout."""

from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.integrations.sb3.model import WorkerModel
from mpsampler.integrations.sb3.recorded_rollout import RecordedRollout
from mpsampler.integrations.sb3.rollout_policies import OnPolicyRolloutPolicy
from mpsampler.integrations.sb3.sampler_vec_env import SamplerVecEnv


class OnPolicyModel(WorkerModel, OnPolicyAlgorithm):
    """SB3's own loop would run the policy again on every step, so this one stands in for it."""

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Fill ``rollout_buffer``. Returns False if a callback has stopped the training."""
        workers, complete = self._workers_for(env), False
        if workers is None:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        rollout_buffer.reset()
        self.policy.set_training_mode(False)
        if self.use_sde:  # the workers draw their own; this is for predict
            self.policy.reset_noise(self.n_envs)
        callback.on_rollout_start()
        callback.update_locals(
            {
                "self": self,
                "env": env,
                "callback": callback,
                "rollout_buffer": rollout_buffer,
                "n_rollout_steps": n_rollout_steps,
            }
        )
        try:
            rollout = self._record(env, OnPolicyRolloutPolicy, n_rollout_steps)
            complete = all(
                self._replay_step(rollout, workers, env, callback, rollout_buffer)
                for _ in range(n_rollout_steps)
            )
        finally:
            if not complete:
                workers.interrupt()
        if complete:
            last_values = self._values(self._last_obs)
            assert self._last_episode_starts is not None
            rollout_buffer.compute_returns_and_advantage(last_values, self._last_episode_starts)
            callback.update_locals({"n_steps": n_rollout_steps, "values": last_values})
            callback.on_rollout_end()
        return complete

    def _replay_step(
        self,
        rollout: RecordedRollout,
        workers: SamplerVecEnv,
        env: VecEnv,
        callback: BaseCallback,
        buffer: RolloutBuffer,
    ) -> bool:
        """Show the next step to the callback and, unless that stops the training, store it."""
        t = rollout.position
        observations: Any = self._last_obs
        starts: Any = self._last_episode_starts
        drawn = rollout.agent_infos["action"][t]
        values, log_probs = (
            torch.as_tensor(rollout.agent_infos[key][t], device=self.device)
            for key in ("value", "log_prob")
        )
        sent, step = rollout.advance()
        workers.queue_step(step)
        following, rewards, dones, infos = env.step(sent)
        self.num_timesteps += self.n_envs
        # Callbacks read the step under the names of the variables in SB3's loop.
        callback.update_locals(
            {
                "n_steps": t,
                "obs_tensor": obs_as_tensor(observations, self.device),
                "actions": drawn,
                "clipped_actions": sent,
                "values": values,
                "log_probs": log_probs,
                "new_obs": following,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
            }
        )
        if not callback.on_step():
            return False
        self._update_info_buffer(infos, dones)
        self._bootstrap(rewards, dones, infos)
        buffer.add(observations, drawn, rewards, starts, values, log_probs)
        self._last_obs, self._last_episode_starts = following, dones  # type: ignore[assignment]
        return True

    def _bootstrap(self, rewards: Array, dones: Array, infos: list[dict[str, Any]]) -> None:
        """The buffer takes every ending as final, so add the value that a time limit cut off."""
        cut = [env for env in np.flatnonzero(dones) if infos[env].get("TimeLimit.truncated")]
        if cut:
            finals = (infos[env]["terminal_observation"] for env in cut)
            values = self._values(map_nest(lambda *rows: np.stack(rows), *finals))
            rewards[cut] += self.gamma * values.cpu().numpy().reshape(-1)

    def _values(self, observations: Nest) -> torch.Tensor:
        with torch.no_grad():
            return self.policy.predict_values(obs_as_tensor(observations, self.device))


class PPO(OnPolicyModel, sb3.PPO):
    """SB3's PPO, collecting in ``n_workers`` processes with ``n_envs`` envs each."""


class A2C(OnPolicyModel, sb3.A2C):
    """SB3's A2C, collecting in ``n_workers`` processes with ``n_envs`` envs each."""
