"""PPO (Schulman et al., 2017) with a GRU, on a CartPole whose velocities are hidden.

python examples/recurrent_ppo.py --steps 200000
"""

import argparse
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

import mpsampler
from mpsampler.integrations.torch import RecurrentPolicy

N_WORKERS, ENVS_PER_WORKER, ROLLOUT_STEPS = 2, 16, 16
EPOCHS, MINIBATCHES = 4, 2
LEARNING_RATE, DISCOUNT, GAE_LAMBDA, CLIP = 3e-3, 0.98, 0.9, 0.2
VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_NORM = 0.5, 0.01, 0.5
VALUE_UNIT = 10  # keeps the critic's errors from drowning the actor's gradient in the shared GRU


def make_env():
    """It shows the cart's place and the pole's angle, each scaled to about 1."""
    space, scale = gymnasium.spaces.Box(-np.inf, np.inf, (2,)), np.float32([1, 20])
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda state: scale * state[::2], space)


class Head(nn.Linear):
    def forward(self, features):
        return torch.distributions.Categorical(logits=super().forward(features))


def make_policy():
    # The GRU reads the observation, the previous action one-hot, and the previous reward.
    rnn, actions = nn.GRU(2 + 2 + 1, 64), gymnasium.spaces.Discrete(2)
    value_head = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    return RecurrentPolicy(rnn, Head(64, 2), feed_back=actions, value_head=value_head)


def update(policy, optimiser, batch):
    """The paper's Algorithm 1. A minibatch is whole entries, each replayed from its first state."""
    with torch.no_grad():
        last_values = VALUE_UNIT * policy.last_values(batch)
    old_values = VALUE_UNIT * batch.agent_infos["value"]
    advantages = batch.advantages(old_values, last_values, DISCOUNT, GAE_LAMBDA)
    # Among the infos, these stay with their steps when the batch is taken apart.
    batch.agent_infos["target"] = (advantages + old_values) / VALUE_UNIT
    batch.agent_infos["advantage"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    entries = batch.split()

    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(entries)).chunk(MINIBATCHES):
            minibatch = mpsampler.EpisodeBatch.concatenate(*(entries[i] for i in chosen))
            old = {key: torch.tensor(x).float() for key, x in minibatch.agent_infos.items()}
            values, log_probs, entropies = policy.evaluate(minibatch)
            ratios = (log_probs - old["log_prob"]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)  # equation 7
            gains = torch.minimum(ratios * old["advantage"], clipped * old["advantage"])
            errors = (values - old["target"]).square()
            objective = gains - VALUE_WEIGHT * errors + ENTROPY_WEIGHT * entropies  # equation 9
            optimiser.zero_grad()
            (-objective.mean()).backward()
            nn.utils.clip_grad_norm_(policy.parameters(), MAX_NORM)
            optimiser.step()


def train(total_steps, seed=0):
    torch.manual_seed(seed)
    policy = make_policy()
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    tracker, returns = mpsampler.EpisodeTracker(), deque(maxlen=32)
    batch_size = N_WORKERS * ENVS_PER_WORKER * ROLLOUT_STEPS

    with mpsampler.MultiprocessingSampler(
        policy,
        make_env,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,  # episodes and their memory run on between batches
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
    parser.add_argument("--steps", type=int, default=200_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small
    train(args.steps)
