"""Trains each task with several seeds, and prints the table in docs/training.rst.

A result is taken at the end of a fixed number of steps, never at a run's best. It is either the
mean return of the last 100 training episodes, or that of 100 new greedy episodes.

The exit status is 1 if a task's mean is below its reference.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import gymnasium
import numpy as np
from matplotlib.figure import Figure

from mpsampler import LocalSampler
from mpsampler.store import StoreWriter
from mpsampler.train import get_trainer_class, register_env

BLIND_CARTPOLE = "CartPole-v1 without velocities"
CLASSIC, MUJOCO = {"preset": "classic"}, {"preset": "mujoco"}


class Task(NamedTuple):
    """``reference`` is the least mean that passes: a published one, or a threshold for solving.

    A ``teacher`` is recorded for 50 episodes, which become the trainer's ``input``.
    """

    run: str
    env: str
    config: dict[str, Any]
    steps: int
    greedy: bool
    reference: float
    published: str
    teacher: Callable[[np.ndarray], np.ndarray] | None = None


class Outcome(NamedTuple):
    score: float
    curve: list[tuple[int, float]]


def balance(observations: np.ndarray) -> np.ndarray:
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)


def swing_up(observations: np.ndarray) -> np.ndarray:
    """Pumps energy into the pendulum until it is nearly upright, and then holds it there."""
    cos, sin, speed = observations.T
    energy = speed**2 / 2 + 15 * (cos - 1)
    pump, hold = np.where(energy * speed < 0, 2, -2), -10 * np.arctan2(sin, cos) - 2 * speed
    return np.where(cos > 0.85, hold, pump).clip(-2, 2)[:, None]


TASKS = {
    "ppo-hopper": Task("PPO", "Hopper-v4", MUJOCO, 1_000_000, False, 2383, "2,383 (CleanRL)"),
    "ppo-cheetah": Task("PPO", "HalfCheetah-v4", MUJOCO, 1_000_000, False, 1443, "1,443 (CleanRL)"),
    "ppo-walker": Task("PPO", "Walker2d-v4", MUJOCO, 1_000_000, False, 2000, ""),
    "ppo-lstm": Task(
        "PPO",
        BLIND_CARTPOLE,
        CLASSIC | {"model": {"use_lstm": True}},
        200_000,
        True,
        475,
        "500 (SB3)",
    ),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", CLASSIC, 100_000, True, -85, "-76.6 (SB3)"),
    "ppo-cartpole": Task("PPO", "CartPole-v1", CLASSIC, 50_000, True, 475, ""),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", CLASSIC, 150_000, True, -250, ""),
    "dqn-cartpole": Task("DQN", "CartPole-v1", CLASSIC, 100_000, True, 475, ""),
    "es-cartpole": Task("ES", "CartPole-v1", {}, 300_000, True, 475, ""),
    "pg-cartpole": Task("PG", "CartPole-v1", {}, 50_000, True, 150, ""),
    "a3c-cartpole": Task("A3C", "CartPole-v1", {}, 120_000, True, 300, ""),
    "apex-cartpole": Task("APEX", "CartPole-v1", {}, 400_000, True, 400, ""),
    # These two pass at 90% of the way from a random policy's return to the teacher's.
    "bc-cartpole": Task("BC", "CartPole-v1", {}, 320_000, True, 453, "", balance),
    "bc-pendulum": Task("BC", "Pendulum-v1", {}, 320_000, True, -260, "", swing_up),
}


def blind_cartpole(env_config: dict[str, Any]) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)


def record(task: Task, seed: int, path: str) -> None:
    with LocalSampler(task.teacher, task.env, n_workers=1, n_envs=50) as sampler:
        batch = sampler.obtain_episodes(50, seed=seed)
    click.echo(f"The teacher gets {batch.returns().mean():.1f}.", err=True)
    with StoreWriter(path) as store:
        store.describe(seed=seed, settings={})
        store.add(batch)
        store.finish()


def learn(task: Task, config: dict[str, Any]) -> Outcome:
    curve = [(0, float("nan"))]
    config = task.config | config | {"evaluation_num_episodes": 100}
    with contextlib.ExitStack() as stack:
        if task.teacher is not None:
            config["input"] = stack.enter_context(tempfile.TemporaryDirectory())
            record(task, config["seed"], config["input"])
        trainer = stack.enter_context(get_trainer_class(task.run)(config, task.env))
        while curve[-1][0] < task.steps:
            result = trainer.train()
            curve.append((result["timesteps_total"], result["episode_reward_mean"]))
        final = trainer.evaluate() if task.greedy else result
    return Outcome(final["episode_reward_mean"], curve)


def draw(task: Task, outcomes: dict[int, Outcome], path: Path) -> None:
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    axes = figure.subplots()
    for seed, outcome in outcomes.items():
        axes.plot(*zip(*outcome.curve, strict=True), label=f"seed {seed}")
    axes.set(title=f"{task.run} on {task.env}", xlabel="Steps", ylabel="Training return")
    axes.locator_params(axis="x", nbins=5)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def rounded(score: float) -> str:
    return f"{score:,.1f}" if abs(score) < 100 else f"{score:,.0f}"


def table_row(task: Task, scores: list[float]) -> str:
    cells = [
        f"{task.run}, {task.env}",
        f"{task.steps:,}",
        "greedy" if task.greedy else "training",
        "; ".join(map(rounded, scores)),
        rounded(statistics.mean(scores)),
        task.published,
    ]
    return "   * - " + "\n     - ".join(cells)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--seeds", default=3, type=click.IntRange(1))
@click.option("--first-seed", default=0, type=click.IntRange(0))
@click.option(
    "--backend",
    default="multiprocessing",
    type=click.Choice(["multiprocessing", "local"]),
    help="local keeps to one process. Only A3C and APEX give other results with it.",
)
@click.option("--out", type=click.Path(exists=True, file_okay=False), help="Gets the curves.")
def main(
    names: tuple[str, ...], seeds: int, first_seed: int, backend: str, out: str | None
) -> None:
    register_env(BLIND_CARTPOLE, blind_cartpole)
    rows, failed = [], False
    for name in names or TASKS:
        task, outcomes = TASKS[name], {}
        for seed in range(first_seed, first_seed + seeds):
            wall, cpu = time.perf_counter(), time.process_time()
            outcomes[seed] = learn(task, {"seed": seed, "backend": backend})
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            times = f"{wall:.0f} s, with {cpu:.0f} s of CPU in this process"
            click.echo(f"{name} seed {seed}: {outcomes[seed].score:.1f} in {times}", err=True)
        scores = [outcome.score for outcome in outcomes.values()]
        failed |= statistics.mean(scores) < task.reference
        rows.append(table_row(task, scores))
        if out is not None and task.teacher is None:
            draw(task, outcomes, Path(out) / f"training-{name}.png")
    click.echo("\n".join(rows))
    sys.exit(failed)


if __name__ == "__main__":
    main()
