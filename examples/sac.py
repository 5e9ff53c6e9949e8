"""Soft actor-critic (Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications").

python examples/sac.py --env Pendulum-v1 --steps 20000
"""

import argparse
import copy
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

import mpsampler

N_WORKERS, ENVS_PER_WORKER, STEPS_PER_BATCH = 2, 1, 16
BUFFER_SIZE, LEARNING_STARTS, MINIBATCH_SIZE = 1_000_000, 400, 128
WIDTH, LEARNING_RATE, DISCOUNT, TAU = 64, 2e-3, 0.98, 0.01  # the paper's: 256, 3e-4, 0.99, 0.005


def mlp(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, n_outputs))


class Actor(nn.Module):
    """A Gaussian that tanh squashes to between -1 and 1. A sampler calls its ``forward``."""

    def __init__(self, n_inputs, n_actions):
        super().__init__()
        self.net = mlp(n_inputs, 2 * n_actions)

    def forward(self, observations):
        return self.sample(observations)[0]

    def sample(self, observations):
        means, log_stds = self.net(observations).chunk(2, dim=1)
        gaussian = torch.distributions.Normal(means, log_stds.clamp(-20, 2).exp())
        draws = gaussian.rsample()
        actions = draws.tanh()
        log_probs = gaussian.log_prob(draws) - torch.log(1 - actions**2 + 1e-6)  # appendix C
        return actions, log_probs.sum(1)


class Critics(nn.Module):
    def __init__(self, n_inputs, n_actions):
        super().__init__()
        self.nets = nn.ModuleList(mlp(n_inputs + n_actions, 1) for _ in range(2))

    def forward(self, observations, actions):
        inputs = torch.cat([observations, actions], dim=1)
        return torch.stack([net(inputs)[:, 0] for net in self.nets])


class Learner:
    def __init__(self, n_inputs, n_actions):
        self.actor, self.critics = Actor(n_inputs, n_actions), Critics(n_inputs, n_actions)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha, self.target_entropy = nn.Parameter(torch.zeros(())), -n_actions
        self.critic_optimiser, self.actor_optimiser, self.alpha_optimiser = (
            torch.optim.Adam(weights, LEARNING_RATE, fused=True)
            for weights in (self.critics.parameters(), self.actor.parameters(), [self.log_alpha])
        )

    def update(self, steps):
        """One gradient step of Algorithm 1."""
        arrays = steps.observations, steps.actions, steps.rewards, steps.next_observations
        observations, actions, rewards, following = (torch.tensor(x).float() for x in arrays)
        alpha = self.log_alpha.detach().exp()

        with torch.no_grad():
            next_actions, log_probs = self.actor.sample(following)
            values = self.targets(following, next_actions).amin(0) - alpha * log_probs  # equation 3
            # The discount is 0 after a termination, and not after a time limit.
            targets = rewards + torch.tensor(steps.discounts).float() * values
        errors = self.critics(observations, actions) - targets
        descend(self.critic_optimiser, errors.square().mean())  # equation 5

        actions, log_probs = self.actor.sample(observations)
        values = self.critics(observations, actions).amin(0)
        descend(self.actor_optimiser, (alpha * log_probs - values).mean())  # equation 9

        surplus = -log_probs.detach().mean() - self.target_entropy
        descend(self.alpha_optimiser, self.log_alpha * surplus)  # equation 18

        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.data.lerp_(new.data, TAU)


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def train(env_id, total_steps, seed=0):
    def make_env():
        return gymnasium.wrappers.RescaleAction(gymnasium.make(env_id), *np.float32([-1, 1]))

    torch.manual_seed(seed)
    with make_env() as env:
        learner = Learner(env.observation_space.shape[0], env.action_space.shape[0])
    replay = mpsampler.ReplayBuffer(BUFFER_SIZE, seed)
    tracker, returns = mpsampler.EpisodeTracker(), deque(maxlen=4)

    with mpsampler.MultiprocessingSampler(
        learner.actor,
        make_env,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,  # the buffer joins the fragments again
        seed=seed,
    ) as sampler:
        for iteration in range(total_steps // STEPS_PER_BATCH):
            batch = sampler.obtain_samples(iteration, STEPS_PER_BATCH, learner.actor.state_dict())
            replay.add(batch)
            if len(replay) >= LEARNING_STARTS:
                for _ in range(STEPS_PER_BATCH):
                    learner.update(replay.sample(MINIBATCH_SIZE, discount=DISCOUNT))
            if len(finished := tracker.update(batch)[0]):
                returns.extend(finished)
                print(f"steps {sampler.total_env_steps}, mean return {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the networks are small
    train(args.env, args.steps)
