"""PPO in one file, on a vector env. Only the line that makes the envs is mpsampler's.

python examples/ppo_vector_env.py --env CartPole-v1 --steps 100000
"""

import argparse
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import mpsampler

N_ENVS, ROLLOUT_STEPS = 32, 32
EPOCHS, MINIBATCHES = 4, 4
LEARNING_RATE, DISCOUNT, GAE_LAMBDA, CLIP = 2e-3, 0.98, 0.9, 0.2


def mlp(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, n_outputs))


class Agent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        n_inputs, n_outputs = map(gymnasium.spaces.flatdim, (observation_space, action_space))
        self.actor, self.critic = mlp(n_inputs, n_outputs), mlp(n_inputs, 1)
        continuous = isinstance(action_space, gymnasium.spaces.Box)
        self.log_std = nn.Parameter(torch.full([n_outputs], -0.5)) if continuous else None

    def distribution(self, observations):
        outputs = self.actor(observations)
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        return Independent(Normal(outputs, self.log_std.exp(), validate_args=False), 1)

    def value(self, observations):
        return self.critic(observations).squeeze(-1)


def estimate_advantages(rewards, values, terminated, done):
    """``values`` has one more row than the others: that of the observation after the last step."""
    errors = rewards + DISCOUNT * values[1:] * ~terminated - values[:-1]
    for t in reversed(range(len(errors) - 1)):
        errors[t] += DISCOUNT * GAE_LAMBDA * errors[t + 1] * ~done[t]
    return errors


def update(agent, optimiser, observations, actions, old_log_probs, advantages, targets):
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            log_probs = agent.distribution(observations[rows]).log_prob(actions[rows])
            ratios = (log_probs - old_log_probs[rows]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratios * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (agent.value(observations[rows]) - targets[rows]).square().mean()
            optimiser.zero_grad()
            (value_loss - gain).backward()
            optimiser.step()


def train(envs, total_steps, seed=0):
    """Train on any gymnasium vector env with the default, next-step, autoreset."""
    torch.manual_seed(seed)
    agent = Agent(envs.single_observation_space, envs.single_action_space)
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
    observation = torch.tensor(envs.reset(seed=seed)[0], dtype=torch.float32)
    resetting = np.zeros(envs.num_envs, bool)
    running, returns = np.zeros(envs.num_envs), deque(maxlen=32)
    batch_size = ROLLOUT_STEPS * envs.num_envs

    for steps in range(batch_size, total_steps + 1, batch_size):
        rollout = []
        for _ in range(ROLLOUT_STEPS):
            with torch.no_grad():
                distribution = agent.distribution(observation)
                action = distribution.sample()
                log_prob = distribution.log_prob(action)
            following, reward, terminated, truncated, _ = envs.step(action.numpy())
            done = terminated | truncated
            flags = map(torch.tensor, (terminated, done, resetting))
            rollout.append((observation, action, log_prob, torch.tensor(reward).float(), *flags))
            observation, resetting = torch.tensor(following, dtype=torch.float32), done
            running += reward
            returns.extend(running[done])
            running[done] = 0

        columns = map(torch.stack, zip(*rollout, strict=True))
        observations, actions, log_probs, rewards, terminations, dones, resets = columns
        with torch.no_grad():
            values = agent.value(torch.cat([observations, observation[None]]))
        advantages = estimate_advantages(rewards, values, terminations, dones)
        # The step after an episode's last one only resets the env, so nothing is learned from it.
        data = observations, actions, log_probs, advantages, advantages + values[:-1]
        update(agent, optimiser, *(tensor[~resets] for tensor in data))
        if returns:
            print(f"steps {steps}, mean return {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small

    envs = mpsampler.make_vec(args.env, N_ENVS)  # in place of gymnasium.make_vec
    train(envs, args.steps)
    envs.close()
