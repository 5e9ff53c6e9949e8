"""Samples Meta-World's ten MT10 tasks on fewer workers, and prints each task's statistics.

The workers take the tasks in turns. Each turn sends every worker another task, with Meta-World's
scripted policy for it. Meta-World pins an old MuJoCo, so give it a virtual environment of its own:

    python -m venv .venv-metaworld && .venv-metaworld/bin/pip install . metaworld
    .venv-metaworld/bin/python scripts/metaworld_tasks.py --workers 2
"""

import warnings
from typing import Any

import click
import gymnasium
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

import mpsampler as mps

COLUMNS = ("NumEpisodes", "AverageReturn", "SuccessRate")


class NamedTask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports the task's name, by which the metrics group episodes."""

    def __init__(self, env: gymnasium.Env[Any, Any], task: Any) -> None:
        super().__init__(env)
        self._name = task.env_name

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, {**info, "task_name": self._name}


class Expert:
    def __init__(self, name: str) -> None:
        self._script = ENV_POLICY_MAP[name]()

    def get_action(self, observation: Any) -> tuple[Any, dict[str, Any]]:
        with warnings.catch_warnings(action="ignore"):  # of actions that need clipping
            return np.clip(self._script.get_action(observation), -1, 1), {}


@click.command(help=__doc__.splitlines()[0])
@click.option("--workers", default=2, type=click.IntRange(1, 10), show_default=True)
@click.option("--goals", default=3, type=click.IntRange(1, 50), show_default=True)
@click.option("--seed", default=0, type=click.IntRange(0), show_default=True)
def main(workers: int, goals: int, seed: int) -> None:
    benchmark = metaworld.MT10(seed=seed)
    classes = benchmark.train_classes
    by_name = {name: [t for t in benchmark.train_tasks if t.env_name == name] for name in classes}
    # Goal by goal, so that each turn holds different tasks.
    tasks = [by_name[name][goal] for goal in range(goals) for name in classes]
    updates = [mps.SetTaskUpdate(classes[task.env_name], task, NamedTask) for task in tasks]
    experts = [Expert(task.env_name) for task in tasks]

    episodes: list[mps.EpisodeBatch] = []
    with mps.MultiprocessingSampler(None, updates[0], n_workers=workers, seed=seed) as sampler:
        for first in range(0, len(tasks), workers):
            turn = slice(first, first + workers)
            count = len(tasks[turn])
            idle = [None] * (workers - count)  # episode k goes to worker k, so the rest sit out
            batch = sampler.obtain_episodes(count, experts[turn] + idle, updates[turn] + idle)
            episodes.append(batch)

    _, logged = mps.log_multitask_performance(0, mps.EpisodeBatch.concatenate(*episodes), 0.99)
    click.echo(f"{'Task':<26}" + "".join(f"{column:>15}" for column in COLUMNS))
    for name in *classes, "Average":
        click.echo(f"{name:<26}" + "".join(f"{logged[f'{name}/{c}']:>15.5g}" for c in COLUMNS))


if __name__ == "__main__":
    main()
