"""Stable-Baselines3's own PPO and VecNormalize, on envs that step in parallel.

python examples/sb3_vec_normalize.py --env CartPole-v1 --steps 100000
"""

import argparse

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from mpsampler.integrations.sb3 import MultiprocessingVecEnv

N_ENVS = 32
SETTINGS = {
    "n_steps": 32,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 2e-3,
    "gamma": 0.98,
    "gae_lambda": 0.9,
    "stats_window_size": 32,
    "device": "cpu",
}


class PrintReturns(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        if returns := [episode["r"] for episode in self.model.ep_info_buffer]:
            print(f"steps {self.num_timesteps}, mean return {np.mean(returns):.1f}")


def train(envs, total_steps, seed=0):
    normalised = VecNormalize(envs, gamma=SETTINGS["gamma"])
    return PPO("MlpPolicy", normalised, seed=seed, **SETTINGS).learn(total_steps, PrintReturns())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small

    envs = make_vec_env(args.env, N_ENVS, vec_env_cls=MultiprocessingVecEnv)
    train(envs, args.steps)
    envs.close()
