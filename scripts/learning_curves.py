"""Trains each config in configs/ with several seeds, and prints the table in docs/results.rst.

A result is taken at the end of a fixed number of steps, never at a run's best. It is either the
mean return of the last 100 training episodes, or that of 100 new greedy episodes.

The exit status is 1 if a task's mean is below its reference.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import click
from matplotlib.figure import Figure

from mpsampler.rollout import run_rollout
from mpsampler.train import get_trainer_class
from mpsampler.train.runs.plan import Plan, read_plan

ROOT = Path(__file__).absolute().parents[1]


class Task(NamedTuple):
    """How the config of that name is judged.

    ``reference`` is the least mean that passes: a published one, or a threshold for solving.
    A ``teacher`` from ``configs/tasks.py`` is recorded for 50 episodes, which become the ``input``.
    """

    reference: float
    published: str = ""
    greedy: bool = True
    teacher: str | None = None


class Outcome(NamedTuple):
    score: float
    curve: list[tuple[int, float]]


TASKS = {
    "ppo-hopper": Task(2383, "2,383 (CleanRL)", greedy=False),
    "ppo-cheetah": Task(1443, "1,443 (CleanRL)", greedy=False),
    "ppo-walker": Task(2000, greedy=False),
    "sac-cheetah": Task(9635 - 1424, "9,635 (CleanRL)", greedy=False),
    "sac-pendulum": Task(-200, greedy=False),
    "ppo-lstm": Task(475, "500 (SB3)"),
    "dqn-acrobot": Task(-85, "-76.6 (SB3)"),
    "ppo-cartpole": Task(475, greedy=False),
    "ppo-pendulum": Task(-250),
    "dqn-cartpole": Task(475),
    "es-cartpole": Task(475),
    "pg-cartpole": Task(150),
    "a3c-cartpole": Task(300),
    "apex-cartpole": Task(400),
    # These two pass at 90% of the way from a random policy's return to the teacher's.
    "bc-cartpole": Task(453, teacher="balance"),
    "bc-pendulum": Task(-260, teacher="swing_up"),
}


def learn(task: Task, plan: Plan, config: dict[str, Any]) -> Outcome:
    curve = [(0, float("nan"))]
    config = plan.settings | config | {"evaluation_num_episodes": 100}
    with contextlib.ExitStack() as stack:
        if task.teacher is not None:
            config["input"] = stack.enter_context(tempfile.TemporaryDirectory())
            options = {"env": config["env"], "seed": config["seed"], "out": config["input"]}
            taught = run_rollout(
                f"configs.tasks:{task.teacher}", episodes=50, backend="local", **options
            )
            click.echo(f"The teacher gets {taught.mean_return:.1f}.", err=True)
        trainer = stack.enter_context(get_trainer_class(plan.run)(config))
        while curve[-1][0] < plan.stop_timesteps:
            result = trainer.train()
            curve.append((result["timesteps_total"], result["episode_reward_mean"]))
        final = trainer.evaluate() if task.greedy else result
    return Outcome(final["episode_reward_mean"], curve)


def draw(name: str, outcomes: dict[int, Outcome], path: Path) -> None:
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    axes = figure.subplots()
    for seed, outcome in outcomes.items():
        axes.plot(*zip(*outcome.curve, strict=True), label=f"seed {seed}")
    axes.set(title=name, xlabel="Steps", ylabel="Training return")
    axes.locator_params(axis="x", nbins=5)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def rounded(score: float) -> str:
    return f"{score:,.1f}" if abs(score) < 100 else f"{score:,.0f}"


def table_row(name: str, steps: int, task: Task, scores: list[float]) -> str:
    cells = [
        f"``{name}``",
        f"{steps:,}",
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
    sys.path.append(str(ROOT))
    rows, failed = [], False
    for name in names or TASKS:
        task, outcomes = TASKS[name], {}
        plan = read_plan(str(ROOT / "configs" / f"{name}.yaml"))
        for seed in range(first_seed, first_seed + seeds):
            wall, cpu = time.perf_counter(), time.process_time()
            outcomes[seed] = learn(task, plan, {"seed": seed, "backend": backend})
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            times = f"{wall:.0f} s, with {cpu:.0f} s of CPU in this process"
            click.echo(f"{name} seed {seed}: {outcomes[seed].score:.1f} in {times}", err=True)
        scores = [outcome.score for outcome in outcomes.values()]
        failed |= statistics.mean(scores) < task.reference
        rows.append(table_row(name, plan.stop_timesteps, task, scores))
        if out is not None and task.teacher is None:
            draw(name, outcomes, Path(out) / f"training-{name}.png")
    click.echo("\n".join(rows))
    sys.exit(failed)


if __name__ == "__main__":
    main()
