"""Measures what saving episodes costs a rollout, in steps per second.

A rollout that fills a store and one that saves nothing each have a process and workers of their
own, and take turns. The exit status is 1 if the median ratio misses the target.
With --reading, it instead times inspect and load_episodes on a store of random CartPole episodes.
"""

import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import click

from mpsampler.bench.harness.results import Figure
from mpsampler.bench.harness.rounds import Contender, measure
from mpsampler.bench.harness.runner import Runner
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.rollout import load_episodes, run_rollout
from mpsampler.rollout.agents.loading import open_agent
from mpsampler.rollout.episodes import Budget, EpisodeRunner, Resets
from mpsampler.rollout.summary import RolloutStats
from mpsampler.store import StoreWriter
from mpsampler.store.episodes import without_infos

TARGET = 0.85


class Rollout(Runner):
    """Times the loop of ``run_rollout``. Starting the workers would only dilute the cost."""

    def __init__(
        self, agent: str, env: str, workers: int, out: Path | None, save_info: bool
    ) -> None:
        self._runner = EpisodeRunner(
            open_agent(agent, env=env),
            Resets(0),
            backend="multiprocessing",
            workers=workers,
            most_steps=None,
        )
        self._budget = Budget(None, 8 * workers)
        self._out, self._save_info = out, save_info

    def prepare(self) -> None:
        if self._out:
            shutil.rmtree(self._out, ignore_errors=True)

    def collect(self) -> int:
        store = self._out and StoreWriter(self._out, resume=False, overwrite=True)
        if store:
            store.describe(seed=0, budget=self._budget._asdict(), settings={})
        stats = RolloutStats()
        for group in self._runner.run(self._budget):
            for episode, _ in group:
                if store:
                    store.add(episode if self._save_info else without_infos(episode))
                stats.add(episode)
            if store:
                store.flush()
        if store:
            store.finish()
            store.close()
        return stats.steps


def time_reading(store: Path, episodes: int, rounds: int) -> None:
    run_rollout("random", env="CartPole-v1", episodes=episodes, seed=0, out=store)
    inspect = [sys.executable, "-m", "mpsampler.cli", "inspect", str(store)]
    tasks = {
        "inspect, with start-up": lambda: subprocess.run(inspect, check=True, capture_output=True),
        "load_episodes": lambda: load_episodes(store),
    }
    for name, task in tasks.items():
        seconds = statistics.median(timeit.repeat(task, number=1, repeat=rounds))
        click.echo(f"{name:<24}{seconds:.2f} s")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--agent", default="mpsampler:MLPPolicy", help="As CHECKPOINT in mpsampler rollout.")
@click.option("--env", default="HalfCheetah-v5")
@click.option("--workers", default=usable_cpus(), type=click.IntRange(1))
@click.option("--rounds", default=11, type=click.IntRange(1))
@click.option("--reading", type=click.IntRange(1), metavar="EPISODES")
@click.option("--save-info", is_flag=True)
@click.option(
    "--folder",
    default=".",
    type=click.Path(exists=True, file_okay=False),
    help="Where to write for a while. It decides which disk is measured.",
)
def main(
    agent: str,
    env: str,
    workers: int,
    rounds: int,
    save_info: bool,
    reading: int | None,
    folder: str,
) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if reading:
            time_reading(Path(scratch, "store"), reading, rounds)
            return
        outs = {"not saving": None, "saving": Path(scratch, "store").absolute()}
        contenders = [
            Contender(name, [functools.partial(Rollout, agent, env, workers, out, save_info)])
            for name, out in outs.items()
        ]
        plain, saving = measure(contenders, rounds)
    click.echo(f"{env}, {agent}, {workers} workers")
    for row in plain, saving:
        click.echo(f"{row.name:<12}{statistics.median(row.rates):>10,.0f} steps/s")
    pairs = zip(saving.rates, plain.rates, strict=True)
    ratio = Figure.of("ratio", [ours / base for ours, base in pairs], at_least=TARGET)
    click.echo(
        f"Saving keeps {ratio.median:.2f} of the throughput (quartiles {ratio.low:.2f} to "
        f"{ratio.high:.2f} over {rounds} rounds); the target is {TARGET}."
    )
    sys.exit(ratio.misses_target)


if __name__ == "__main__":
    main()
