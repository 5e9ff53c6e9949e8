"""RaySampler beside MultiprocessingSampler, and the costs from which its scaling is projected.

It starts Ray, so run it as: scripts/loopback-only python scripts/bench_ray.py
"""

import statistics
from dataclasses import replace

import click

import mpsampler as mps
from mpsampler.bench.rounds import measure
from mpsampler.bench.standard import CHEETAH, PIXELS
from mpsampler.bench.workload import sampler


@click.command(help=__doc__)
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True)
def main(rounds: int) -> None:
    local = sampler("processes", CHEETAH, versus=None)
    remote = sampler("Ray", CHEETAH, versus="processes", sampler_class=mps.RaySampler)
    rows = measure([local, remote], rounds)
    ratio = rows[1].ratio
    assert ratio is not None
    click.echo(
        f"cheetah fragments: {statistics.median(rows[1].rates):,.0f} steps/s, {ratio.median:.2f} "
        f"({ratio.low:.2f}-{ratio.high:.2f}) of MultiprocessingSampler; the target is 0.85"
    )
    for name, task in ("cheetah", CHEETAH), ("pixels", PIXELS):
        for steps in task.total_envs, task.steps:
            task = replace(task, steps=steps)
            [row] = measure([sampler(name, task, versus=None, sampler_class=mps.RaySampler)], 5)
            seconds = steps / statistics.median(row.rates)
            parent = row.details["parent_cpu"] * seconds / task.workers
            click.echo(
                f"{name}, {steps // task.workers:,} steps a worker: a call takes "
                f"{1000 * seconds:.1f} ms, of which the parent's CPU {1000 * parent:.2f} ms for "
                f"each worker; {row.details['batch_bytes'] / steps:,.0f} bytes a step"
            )


if __name__ == "__main__":
    main()
