"""Compares SAC with Stable-Baselines3's on Pendulum, with equal networks and an update a step.

The two take short turns, so that a machine whose speed drifts treats them alike.
"""

import time

import click
import torch
from stable_baselines3 import SAC

from mpsampler.train import SACTrainer

ENV, TURN = "Pendulum-v1", 200


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", default=2000, type=click.IntRange(TURN))
@click.option("--actor-update-interval", default=2, help="Ours. SB3's is always 1.")
def main(steps: int, actor_update_interval: int) -> None:
    torch.set_num_threads(1)
    theirs = SAC("MlpPolicy", ENV, learning_starts=TURN, seed=0, device="cpu").learn(TURN + 10)
    config = {"seed": 0, "timesteps_per_iteration": TURN, "learning_starts": TURN}
    with SACTrainer(config | {"actor_update_interval": actor_update_interval}, ENV) as ours:
        ours.train()
        turns = ours.train, lambda: theirs.learn(TURN, reset_num_timesteps=False)
        clocks = {"CPU": time.process_time, "wall-clock": time.perf_counter}
        spent = {name: [0.0, 0.0] for name in clocks}
        for _ in range(steps // TURN):
            for side, turn in enumerate(turns):
                started = {name: clock() for name, clock in clocks.items()}
                turn()
                for name, clock in clocks.items():
                    spent[name][side] += clock() - started[name]
    for name, (own, other) in spent.items():
        click.echo(f"{name} time: {own:.1f} s against SB3's {other:.1f} s, or {own / other:.2f}")


if __name__ == "__main__":
    main()
