"""Double DQN on a stream: the workers go on collecting while this process learns.

python examples/dqn_stream.py --env CartPole-v1 --steps 100000
"""

import argparse
import copy
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

import mpsampler

N_WORKERS, ENVS_PER_WORKER, STEPS_PER_BATCH = 2, 8, 128
BUFFER_SIZE, MINIBATCH_SIZE, UPDATES_PER_BATCH, BATCHES_PER_TARGET = 100_000, 128, 16, 2
LEARNING_RATE, DISCOUNT, EXPLORATION_STEPS, FINAL_EPSILON = 1e-3, 0.98, 10_000, 0.05


class EpsilonGreedy(nn.Module):
    """Epsilon is a buffer, so that it travels to the workers in the ``state_dict``."""

    def __init__(self, n_inputs, n_actions):
        super().__init__()
        hidden = nn.Linear(n_inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.q = nn.Sequential(*hidden, nn.Linear(128, n_actions))
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, observations):
        values = self.q(observations)
        n, n_actions = values.shape
        explores = torch.rand(n) < self.epsilon
        return torch.where(explores, torch.randint(n_actions, [n]), values.argmax(1))


def update(q, target_q, optimiser, replay):
    steps = replay.sample(MINIBATCH_SIZE, discount=DISCOUNT)
    with torch.no_grad():
        following = torch.tensor(steps.next_observations).float()
        best = target_q(following).gather(1, q(following).argmax(1, keepdim=True))[:, 0]
        # The discount is 0 after a termination. After a time limit, the next value still counts.
        targets = (torch.tensor(steps.rewards) + torch.tensor(steps.discounts) * best).float()
    values = q(torch.tensor(steps.observations).float())
    taken = values.gather(1, torch.tensor(steps.actions)[:, None])[:, 0]
    optimiser.zero_grad()
    nn.functional.mse_loss(taken, targets).backward()
    optimiser.step()


def train(env_id, total_steps, seed=0):
    torch.manual_seed(seed)
    with gymnasium.make(env_id) as env:
        (n_inputs,), n_actions = env.observation_space.shape, int(env.action_space.n)
    policy, replay = EpsilonGreedy(n_inputs, n_actions), mpsampler.ReplayBuffer(BUFFER_SIZE, seed)
    target_q = copy.deepcopy(policy.q)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    tracker, returns = mpsampler.EpisodeTracker(), deque(maxlen=32)

    sampler = mpsampler.MultiprocessingSampler(
        policy,
        env_id,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,
        seed=seed,
    )
    # A worker pauses when two of its batches are unread, so it never gets far ahead of learning.
    with sampler, sampler.stream(STEPS_PER_BATCH, max_pending=2) as stream:
        for count, batch in enumerate(stream, 1):
            replay.add(batch)
            steps = count * STEPS_PER_BATCH
            for _ in range(UPDATES_PER_BATCH):
                update(policy.q, target_q, optimiser, replay)
            if count % BATCHES_PER_TARGET == 0:
                target_q.load_state_dict(policy.q.state_dict())
            policy.epsilon.fill_(max(FINAL_EPSILON, 1 - steps / EXPLORATION_STEPS))
            stream.update(policy.state_dict())

            returns.extend(tracker.update(batch)[0])
            if count % 8 == 0 and returns:
                print(f"steps {steps}, mean return {np.mean(returns):.1f}")
            if steps >= total_steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small
    train(args.env, args.steps)
