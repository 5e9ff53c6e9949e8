"""TorchRL's GAE, PPO loss and replay buffer, with a sampler in place of its collector.

python examples/torchrl_ppo.py --env CartPole-v1 --steps 100000
"""

import argparse
from collections import deque

import gymnasium
import numpy as np
import torch
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import mpsampler
from mpsampler.integrations.torch import ActorCriticPolicy, to_tensordict

N_WORKERS, ENVS_PER_WORKER, BATCH_SIZE = 2, 16, 1024
EPOCHS, MINIBATCH_SIZE = 4, 256
LEARNING_RATE, DISCOUNT, GAE_LAMBDA = 2e-3, 0.98, 0.9


def mlp(n_inputs, n_outputs):
    hidden = nn.Linear(n_inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, n_outputs))


def make_policy(env_id):
    with gymnasium.make(env_id) as env:
        spaces = env.observation_space, env.action_space
    n_inputs, n_outputs = map(gymnasium.spaces.flatdim, spaces)
    log_std = -0.5 if isinstance(env.action_space, gymnasium.spaces.Box) else None
    actor, critic = mlp(n_inputs, n_outputs), mlp(n_inputs, 1)
    return ActorCriticPolicy(actor, critic, log_std, action_space=env.action_space)


class GaussianHead(nn.Module):
    def __init__(self, means, log_std):
        super().__init__()
        self.means, self.log_std = means, log_std

    def forward(self, observations):
        means = self.means(observations)
        return means, self.log_std.exp().expand_as(means)


class Learner:
    """TorchRL's modules share the policy's weights, so training them trains the policy."""

    def __init__(self, policy):
        if policy.log_std is None:
            head, keys, distribution = policy.actor, ["logits"], Categorical
        else:
            head = GaussianHead(policy.actor, policy.log_std)
            keys, distribution = ["loc", "scale"], IndependentNormal
        self.actor = ProbabilisticActor(
            TensorDictModule(head, ["observation"], keys),
            keys,
            distribution_class=distribution,
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=True,
        )
        critic = ValueOperator(policy.critic)
        self.gae = GAE(gamma=DISCOUNT, lmbda=GAE_LAMBDA, value_network=critic, average_gae=True)
        self.loss = ClipPPOLoss(self.actor, critic, entropy_bonus=False, loss_critic_type="l2")
        self.optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
        self.buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(BATCH_SIZE),
            sampler=SamplerWithoutReplacement(),
            batch_size=MINIBATCH_SIZE,
        )

    def update(self, data):
        with torch.no_grad():
            self.buffer.extend(self.gae(data).reshape(-1))
        for _ in range(EPOCHS):
            for minibatch in self.buffer:
                losses = self.loss(minibatch)
                self.optimiser.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                self.optimiser.step()


def train(env_id, total_steps, seed=0):
    torch.manual_seed(seed)
    policy = make_policy(env_id)
    learner, tracker, returns = Learner(policy), mpsampler.EpisodeTracker(), deque(maxlen=32)

    with mpsampler.MultiprocessingSampler(
        policy,
        env_id,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,
        seed=seed,
    ) as sampler:
        for iteration in range(total_steps // BATCH_SIZE):
            batch = sampler.obtain_samples(iteration, BATCH_SIZE, policy.state_dict())
            learner.update(to_tensordict(batch))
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
