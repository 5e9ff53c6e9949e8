"""Trains PPO and DQN against each other at tic-tac-toe. PPO moves first.

Each trainer holds both policies and learns one of them. After each iteration it hands its weights
to the other. A win is worth 1 and a loss -1.
"""

import click
import pettingzoo

from mpsampler.train import DQNTrainer, PPOTrainer, register_env


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=20, type=click.IntRange(1))
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option("--steps", default=2048, type=click.IntRange(8), help="Per trainer and round.")
def main(rounds: int, seed: int, steps: int) -> None:
    register_env("tictactoe", lambda env_config: pettingzoo.make("aec", "classic/tictactoe-v3"))
    shared = {
        "seed": seed,
        "multiagent": {
            "policies": {"ppo": {"run": "PPO"}, "dqn": {"run": "DQN"}},
            "policy_mapping_fn": {"player_1": "ppo", "player_2": "dqn"},
        },
    }
    with (
        PPOTrainer(shared | {"rollout_fragment_length": steps // 8}, "tictactoe") as ppo,
        DQNTrainer(shared | {"timesteps_per_iteration": steps}, "tictactoe") as dqn,
    ):
        for number in range(1, rounds + 1):
            first = ppo.train()["policy_reward_mean"]["ppo"]
            dqn.set_weights(ppo.get_weights(["ppo"]))
            second = dqn.train()["policy_reward_mean"]["dqn"]
            ppo.set_weights(dqn.get_weights(["dqn"]))
            click.echo(f"round {number:>3}  PPO {first:+.2f}  DQN {second:+.2f}")


if __name__ == "__main__":
    main()
