"""MAPPO in one file: agents share an actor, and a central critic sees the whole state.

python examples/mappo.py --steps 100000
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import mpsampler

N_ENVS, EPISODE_STEPS = 32, 25
EPOCHS, MINIBATCHES = 4, 2
LEARNING_RATE, DISCOUNT, GAE_LAMBDA, CLIP, ENTROPY = 3e-3, 0.8, 0.9, 0.2, 0.01
VALUE_SCALE = 2  # the critic's outputs stay small


def make_env():
    import mpe2  # noqa: F401  # registers the env
    import pettingzoo

    return pettingzoo.make("parallel", "mpe/simple_spread-v4", max_cycles=EPISODE_STEPS)


def mlp(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    last = nn.Linear(64, n_outputs)
    last.weight.data *= 0.1  # so that all actions start out equally likely
    return nn.Sequential(*hidden, last)


def stacked(by_agent):
    """From a dict by agent to a tensor by env and agent."""
    return torch.tensor(np.stack(list(by_agent.values()), 1), dtype=torch.float32)


def play_episodes(envs, actor):
    """One episode in each env. Here every agent lives until the time limit."""
    observations, _ = envs.reset()
    rollout, states = [], [envs.state()]
    for _ in range(EPISODE_STEPS):
        inputs = stacked(observations)
        distribution = Categorical(logits=actor(inputs), validate_args=False)
        actions = distribution.sample()
        by_agent = dict(zip(envs.possible_agents, actions.numpy().T, strict=True))
        observations, rewards, _, _, _ = envs.step(by_agent)
        rollout.append((inputs, actions, distribution.log_prob(actions), stacked(rewards)))
        states.append(envs.state())
    return *map(torch.stack, zip(*rollout, strict=True)), torch.tensor(np.stack(states))


def estimate_advantages(rewards, values):
    """``values`` has one more row, since an episode that is truncated would have gone on."""
    errors = rewards + DISCOUNT * values[1:] - values[:-1]
    for t in reversed(range(len(errors) - 1)):
        errors[t] += DISCOUNT * GAE_LAMBDA * errors[t + 1]
    return errors


def update(actor, critic, optimiser, data):
    observations, actions, old_log_probs, states, advantages, targets = data
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            distribution = Categorical(logits=actor(observations[rows]), validate_args=False)
            ratios = (distribution.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratios * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (critic(states[rows]) - targets[rows] / VALUE_SCALE).square().mean()
            optimiser.zero_grad()
            (value_loss - gain - ENTROPY * distribution.entropy().mean()).backward()
            optimiser.step()


def train(envs, total_steps, seed=0):
    torch.manual_seed(seed)
    envs.reset(seed=seed)
    agent = envs.possible_agents[0]
    actor = mlp(envs.single_observation_space[agent].shape[0], envs.single_action_space[agent].n)
    critic = mlp(envs.state().shape[1], envs.num_agents)  # a value for each agent
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
    batch_size = EPISODE_STEPS * envs.num_envs

    for steps in range(batch_size, total_steps + 1, batch_size):
        with torch.no_grad():
            observations, actions, log_probs, rewards, states = play_episodes(envs, actor)
            values = VALUE_SCALE * critic(states)
        advantages = estimate_advantages(rewards, values)
        data = observations, actions, log_probs, states[:-1], advantages, advantages + values[:-1]
        update(actor, critic, optimiser, [tensor.flatten(0, 1) for tensor in data])
        print(f"steps {steps}, mean return {rewards.sum(0).mean():.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the networks are small

    with mpsampler.MultiAgentVectorEnv([make_env] * N_ENVS) as envs:
        train(envs, args.steps)
