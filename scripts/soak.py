"""Kill a random worker again and again, and check every step of every batch.

Exits with 1 if a step is wrong or lost, or if memory or descriptors grow.
"""

import contextlib
import logging
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import psutil

import mpsampler as mps

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.doubles import EPISODE, LENGTH, STEP, TAG, CodedEnv, CodedPolicy, check_coded

STEPS_PER_BATCH = 40_000


class Killer(threading.Thread):
    """Kills at random moments: in a call, between calls, and now and then during a restart."""

    def __init__(self, sampler: mps.Sampler, seconds: float) -> None:
        super().__init__(daemon=True)
        self.sampler, self.seconds, self.kills = sampler, seconds, 0
        self.stopping = threading.Event()

    def run(self) -> None:
        rng = random.Random(0)
        while not self.stopping.wait(rng.uniform(0, 2 * self.seconds)):
            with contextlib.suppress(psutil.Error, IndexError, ProcessLookupError):
                keeper = rng.choice(psutil.Process().children())
                os.kill(keeper.children()[0].pid, signal.SIGKILL)
                self.kills += 1


def check_continuity(batch: mps.EpisodeBatch, expected: dict[tuple[int, int], Any]) -> None:
    """Each env goes on where it stopped, or is a new env at its very first step."""
    firsts = batch.observations[batch.lengths.cumsum() - batch.lengths].tolist()
    places = zip(batch.worker_ids.tolist(), batch.env_ids.tolist(), strict=True)
    for place, first, last in zip(places, firsts, batch.last_observations.tolist(), strict=True):
        tag, *position = expected.get(place, (None,))
        assert [first[EPISODE], first[STEP]] == (position if tag == first[TAG] else [0, 0])
        ended = last[STEP] == last[LENGTH]
        expected[place] = last[TAG], last[EPISODE] + ended, 0 if ended else last[STEP]


def footprint() -> tuple[float, int]:
    """Megabytes and descriptors of this process and its descendants."""
    megabytes, descriptors = 0.0, 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            megabytes += process.memory_full_info().pss / 1e6
            descriptors += process.num_fds()
    return megabytes, descriptors


def calls(sampler: mps.Sampler) -> Iterator[mps.EpisodeBatch]:
    while True:
        batch = sampler.obtain_samples(0, STEPS_PER_BATCH, {"value": sampler.agent_version + 1})
        assert (batch.policy_versions == sampler.agent_version).all()
        yield batch


def streams(sampler: mps.Sampler) -> Iterator[mps.EpisodeBatch]:
    while True:
        with sampler.stream(STEPS_PER_BATCH) as stream:
            for _ in range(20):
                yield next(stream)
                stream.update({"value": sampler.agent_version + 1})
            yield from stream.drain()


def soak(worker_class: type, source: Any, steps: int, kills: int, seconds: float) -> bool:
    options = {"n_workers": 2, "n_envs": 16, "worker_class": worker_class, "max_restarts": 100}
    with mps.MultiprocessingSampler(CodedPolicy(), lambda: CodedEnv(1, 200), **options) as sampler:
        killer, expected, footprints, checked = Killer(sampler, seconds), {}, [], 0
        started = time.monotonic()
        killer.start()
        for batch in source(sampler):
            [version] = set(batch.policy_versions)
            assert len(batch.rewards) >= STEPS_PER_BATCH
            assert (batch.agent_infos["value"] == version).all()
            check_coded(batch, whole=worker_class is mps.VecWorker)
            check_continuity(batch, expected)
            footprints.append(footprint())
            checked += len(batch.rewards)
            if checked >= steps and sampler.restarts >= kills:
                break
        killer.stopping.set()
        killer.join()
    quarter = max(1, len(footprints) // 4)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (footprints[quarter : 2 * quarter] or footprints, footprints[-quarter:])
    )
    click.echo(
        f"{worker_class.__name__}, {source.__name__}: {checked:,} steps checked, {killer.kills} "
        f"kills, {sampler.restarts} restarts, {time.monotonic() - started:.0f} s. Second and last "
        f"quarter: {early[0]:.0f} and {late[0]:.0f} MB, {early[1]:.0f} and {late[1]:.0f} "
        "descriptors."
    )
    return late[0] < 1.15 * early[0] and late[1] <= early[1] + 6


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--steps",
    default=5_000_000,
    help="At least this many, for each worker class and way of reading.",
)
@click.option("--kills", default=100, help="Likewise.")
@click.option("--seconds", default=0.6, help="The mean time between kills.")
def main(steps: int, kills: int, seconds: float) -> None:
    logging.getLogger("mpsampler").setLevel(logging.ERROR)
    flat = [
        soak(cls, source, steps, kills, seconds)
        for source in (calls, streams)
        for cls in (mps.FragmentWorker, mps.VecWorker)
    ]
    sys.exit(not all(flat))


if __name__ == "__main__":
    main()
