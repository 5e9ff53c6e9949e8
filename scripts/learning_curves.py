"""Trains each learner with five seeds until it reaches its target, and draws the curves.

The best of many small evaluations flatters a policy. So when one (20 greedy episodes) meets the
target, the agent is saved, loaded and run on 100 new episodes, and the run stops only if their mean
meets it too, or when its budget is spent.

The exit status is 1 if more than one seed in five misses a target.
"""

import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import click
from matplotlib.figure import Figure

from mpsampler import LocalSampler
from mpsampler.train import Trainer, get_trainer_class, load_agent


class Target(NamedTuple):
    run: str
    env: str
    reward: float
    config: dict[str, Any]
    steps: float = math.inf
    seconds: float = math.inf


TARGETS = {
    "ppo-cartpole": Target("PPO", "CartPole-v1", 475, {}, steps=100_000),
    "ppo-pendulum": Target(
        "PPO", "Pendulum-v1", -250, {"gamma": 0.9, "lr": 1e-3, "minibatch_size": 128}, steps=300_000
    ),
    "dqn-cartpole": Target("DQN", "CartPole-v1", 400, {}, steps=150_000),
    "es-cartpole": Target("ES", "CartPole-v1", 475, {}, seconds=120),
}


def learn(target: Target, seed: int) -> tuple[list[tuple[int, float]], float | None, float]:
    """Each evaluation's steps and mean; the confirmed mean, if there is one; the seconds taken."""
    config = {"seed": seed, "evaluation_interval": 2, "evaluation_num_episodes": 20}
    trainer_class, curve = get_trainer_class(target.run), []
    started = time.perf_counter()
    with trainer_class(config | target.config, target.env) as trainer:
        while True:
            result = trainer.train()
            steps, seconds = result["timesteps_total"], time.perf_counter() - started
            if steps > target.steps or seconds > target.seconds:
                return curve, None, seconds
            if "evaluation" in result:
                curve.append((steps, result["evaluation"]["episode_reward_mean"]))
                if curve[-1][1] >= target.reward and (mean := confirm(trainer)) >= target.reward:
                    return curve, mean, seconds


def confirm(trainer: Trainer) -> float:
    with tempfile.TemporaryDirectory() as folder:
        agent = load_agent(trainer.save(folder))
    with LocalSampler(agent.policy, agent.env, n_workers=1, n_envs=100) as sampler:
        return float(sampler.obtain_episodes(100, seed=trainer.iteration).returns().mean())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seeds", default=5, type=click.IntRange(1))
@click.option("--out", default="docs", type=click.Path(exists=True, file_okay=False))
def main(names: tuple[str, ...], seeds: int, out: str) -> None:
    failed = False
    for name in names or TARGETS:
        target, reached = TARGETS[name], 0
        figure = Figure(figsize=(4.8, 3.2), layout="constrained")
        axes = figure.subplots()
        for seed in range(seeds):
            curve, mean, seconds = learn(target, seed)
            reached += mean is not None
            outcome = "missed" if mean is None else f"{mean:.1f} at {curve[-1][0]:,} steps"
            click.echo(f"{name} seed {seed}: {outcome}, {seconds:.0f} s")
            axes.plot(*zip(*curve, strict=True), marker=".", label=f"seed {seed}")
        click.echo(f"{name}: {reached} of {seeds} seeds reached {target.reward}")
        failed |= reached < 0.8 * seeds
        axes.axhline(target.reward, color="grey", linestyle="--", linewidth=1)
        axes.set(title=f"{target.run} on {target.env}", xlabel="Steps", ylabel="Evaluation mean")
        axes.locator_params(axis="x", nbins=5)
        axes.legend(fontsize="small")
        figure.savefig(Path(out) / f"training-{name}.png", dpi=90)
    sys.exit(failed)


if __name__ == "__main__":
    main()
