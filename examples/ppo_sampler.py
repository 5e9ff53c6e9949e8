"""The PPO of ppo_vector_env.py, with the policy acting in the workers.

python examples/ppo_sampler.py --env CartPole-v1 --steps 100000
"""

import argparse
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

import mpsampler
from mpsampler.integrations.torch import ActorCriticPolicy

N_WORKERS, ENVS_PER_WORKER, ROLLOUT_STEPS = 2, 16, 32
EPOCHS, MINIBATCHES = 4, 4
LEARNING_RATE, DISCOUNT, GAE_LAMBDA, CLIP = 2e-3, 0.98, 0.9, 0.2


def mlp(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, n_outputs))


def make_policy(observation_space, action_space):
    n_inputs, n_outputs = map(gymnasium.spaces.flatdim, (observation_space, action_space))
    log_std = -0.5 if isinstance(action_space, gymnasium.spaces.Box) else None
    actor, critic = mlp(n_inputs, n_outputs), mlp(n_inputs, 1)
    return ActorCriticPolicy(actor, critic, log_std, action_space=action_space)


def update(policy, optimiser, batch):
    old_values = batch.agent_infos["value"]
    with torch.no_grad():
        last_values = policy.predict_values(batch.last_observations)
    advantages = batch.advantages(old_values, last_values.numpy(), DISCOUNT, GAE_LAMBDA)
    targets = torch.tensor(advantages + old_values).float()
    advantages = torch.tensor((advantages - advantages.mean()) / (advantages.std() + 1e-8)).float()
    observations, actions = torch.tensor(batch.observations).float(), torch.tensor(batch.actions)
    old_log_probs = torch.tensor(batch.agent_infos["log_prob"])

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            values, log_probs, _ = policy.evaluate_actions(observations[rows], actions[rows])
            ratios = (log_probs - old_log_probs[rows]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratios * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (values - targets[rows]).square().mean()
            optimiser.zero_grad()
            (value_loss - gain).backward()
            optimiser.step()


def train(env_id, total_steps, seed=0):
    torch.manual_seed(seed)
    with gymnasium.make(env_id) as env:
        policy = make_policy(env.observation_space, env.action_space)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    tracker, returns = mpsampler.EpisodeTracker(), deque(maxlen=32)
    batch_size = N_WORKERS * ENVS_PER_WORKER * ROLLOUT_STEPS

    with mpsampler.MultiprocessingSampler(
        policy,
        env_id,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,  # episodes run on from one batch to the next
        seed=seed,
    ) as sampler:
        for iteration in range(total_steps // batch_size):
            batch = sampler.obtain_samples(iteration, batch_size, policy.state_dict())
            update(policy, optimiser, batch)
            returns.extend(tracker.update(batch)[0])
            if returns:
                print(f"steps {sampler.total_env_steps}, mean return {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small
    train(args.env, args.steps)
