"""RaySampler beside MultiprocessingSampler, and a projection of how far it scales.

It starts Ray, so run it as: scripts/loopback-only python scripts/bench_ray.py
"""

import statistics
from dataclasses import replace
from typing import Any

import click

import mpsampler as mps
from mpsampler.bench.harness.results import Row
from mpsampler.bench.harness.rounds import measure
from mpsampler.bench.harness.task import Task
from mpsampler.bench.workloads.envs import SleepingEnv
from mpsampler.bench.workloads.policies import numpy_mlp
from mpsampler.bench.workloads.standard import CHEETAH, PIXELS
from mpsampler.bench.workloads.workload import sampler

LINK_BYTES_A_SECOND = 10e9 / 8
# Sleeping envs let a small machine hold enough actors to spread the parent's own fixed costs.
MANY = Task(SleepingEnv, numpy_mlp, workers=24, steps=24 * 256)


def on_ray(task: Task, rounds: int, **options: Any) -> Row:
    contender = sampler("Ray", task, versus=None, sampler_class=mps.RaySampler, **options)
    return measure([contender], rounds)[0]


def parent_seconds(row: Row) -> float:
    """The CPU time of one call, Ray's threads in the parent included."""
    return row.details["parent_cpu"] * row.details["call_seconds"]


@click.command(help=__doc__)
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True)
def main(rounds: int) -> None:
    local = sampler("processes", CHEETAH, versus=None)
    remote = replace(sampler("Ray", CHEETAH, sampler_class=mps.RaySampler), versus=local.name)
    cheetah = measure([local, remote], rounds)[1]
    ratio = cheetah.ratio
    assert ratio is not None
    click.echo(
        f"cheetah fragments: {ratio.median:.2f} ({ratio.low:.2f}-{ratio.high:.2f}) of "
        "MultiprocessingSampler; the target is 0.85"
    )

    pixels = on_ray(PIXELS, rounds)
    many = on_ray(MANY, rounds, actor_options={"num_cpus": 0}, placement_timeout=300)
    per_worker = parent_seconds(many) / MANY.workers
    per_byte = parent_seconds(pixels) / pixels.details["batch_bytes"]
    click.echo(
        f"The parent's CPU: {1e3 * per_worker:.2f} ms for each worker and call, and "
        f"{1e9 * per_byte:.2f} ms for each MB"
    )
    for name, task, row in ("cheetah", CHEETAH, cheetah), ("pixels", PIXELS, pixels):
        steps = task.steps // task.workers
        step_bytes = row.details["batch_bytes"] / task.steps
        rate = statistics.median(row.rates) / task.workers
        click.echo(f"{name}: {rate:,.0f} steps/s a worker, {step_bytes:,.0f} bytes a step")
        ceilings = {
            "the parent": steps / (per_worker + per_byte * step_bytes * steps),
            "a 10 Gbit link": LINK_BYTES_A_SECOND / step_bytes,
        }
        for bound, most in ceilings.items():
            click.echo(
                f"    projected: {bound} carries {most:,.0f} steps/s, as from "
                f"{most / rate:,.0f} workers at {steps:,} steps a call"
            )


if __name__ == "__main__":
    main()
