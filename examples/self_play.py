"""Self-play in one file: PPO learns tic-tac-toe against a league of its own snapshots.

python examples/self_play.py --steps 200000
"""

import argparse

import numpy as np
import pettingzoo
import torch
from torch import nn
from torch.distributions import Categorical

import mpsampler

BATCH_STEPS, EPOCHS, MINIBATCH_SIZE = 2000, 4, 256
LEARNING_RATE, CLIP, ENTROPY = 3e-3, 0.2, 0.05
SNAPSHOT_EVERY, LEAGUE_SIZE = 2, 5  # in batches, and in snapshots
TEST_EVERY, TEST_GAMES = 5, 300


def make_env():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class Player(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 9 + 1))

    def forward(self, observations):
        """The distribution of the legal moves, and the value of the board."""
        outputs = self.layers(torch.tensor(observations["observation"], dtype=torch.float32))
        illegal = torch.tensor(observations["action_mask"] == 0)
        logits = outputs[:, :9].masked_fill(illegal, -1e9)
        return Categorical(logits=logits, validate_args=False), outputs[:, 9]

    @torch.no_grad()
    def get_actions(self, observations):
        distribution, values = self(observations)
        actions = distribution.sample()
        return actions, {"log_prob": distribution.log_prob(actions), "value": values}


def random_player(observations):
    legal = observations["action_mask"] == 1
    return np.where(legal, np.random.random(legal.shape), -1).argmax(axis=1)


def matchmaker(agent_ids, policy_ids, rng):
    """The learner takes either seat, and any other policy takes the other."""
    opponent = rng.choice([policy_id for policy_id in policy_ids if policy_id != "learner"])
    return dict(zip(rng.permutation(agent_ids), ["learner", opponent], strict=True))


def win_rate(batch):
    results = [result for game in batch.results() for result in game.values()]
    return np.mean([reward > 0 for policy_id, reward in results if policy_id == "learner"])


def update(player, optimiser, games):
    """A game is short and pays only at its end, so each move is judged by the outcome."""
    outcomes = torch.tensor(np.repeat(games.returns(), games.lengths), dtype=torch.float32)
    actions = torch.tensor(games.actions)
    old_log_probs = torch.tensor(games.agent_infos["log_prob"])
    advantages = outcomes - torch.tensor(games.agent_infos["value"])
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).split(MINIBATCH_SIZE):
            boards = {key: own[rows.numpy()] for key, own in games.observations.items()}
            distribution, values = player(boards)
            ratios = (distribution.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratios * advantages[rows], clipped * advantages[rows]).mean()
            value_loss = (values - outcomes[rows]).square().mean()
            optimiser.zero_grad()
            (value_loss / 2 - gain - ENTROPY * distribution.entropy().mean()).backward()
            optimiser.step()


def train(player, league, test, total_steps):
    optimiser = torch.optim.Adam(player.parameters(), LEARNING_RATE)
    snapshots = ["snapshot_0"]
    for iteration in range(total_steps // BATCH_STEPS + 1):
        changes = {"learner": player.state_dict()}  # parameters update a policy
        if iteration % TEST_EVERY == 0:
            rate = win_rate(test.obtain_episodes(TEST_GAMES, changes))
            print(f"steps {league.total_env_steps}, win rate {rate:.2f} against a random player")
        if iteration and iteration % SNAPSHOT_EVERY == 0:
            snapshots.append(f"snapshot_{iteration}")
            changes[snapshots[-1]] = player  # a policy joins the league, as it is now
            if len(snapshots) > LEAGUE_SIZE:
                league.remove_policy(snapshots.pop(0))
        batch = league.obtain_samples(num_samples=BATCH_STEPS, agent_update=changes)
        update(player, optimiser, batch["learner"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200_000)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the workers need the cores, and the network is small
    torch.manual_seed(0)

    player = Player()
    rivals = mpsampler.PolicyMap({"learner": player, "snapshot_0": player}, matchmaker=matchmaker)
    judge = mpsampler.PolicyMap({"learner": player, "random": random_player}, matchmaker=matchmaker)
    with (
        mpsampler.MultiprocessingSampler(rivals, make_env, n_envs=16, seed=0) as league,
        mpsampler.LocalSampler(judge, make_env, n_workers=1, n_envs=32, seed=1) as test,
    ):
        train(player, league, test, args.steps)
