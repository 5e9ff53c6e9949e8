"""Trying layouts for an env, to find the fastest constructor call."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import mpsampler as mps
from mpsampler.bench.harness.process import shared_launchers
from mpsampler.bench.harness.results import Result, Row
from mpsampler.bench.harness.rounds import WINDOW_SECONDS, Contender, measure
from mpsampler.bench.workloads import envs
from mpsampler.bench.workloads.custom import Probe, probe
from mpsampler.bench.workloads.workload import sampler

__all__ = ["tune"]

_ENV_COUNTS = (1, 4, 16, 64)
_FINALISTS = 3


@dataclass(frozen=True)
class _Layout:
    workers: int
    envs: int
    local: bool = False
    vector: bool = False

    @property
    def name(self) -> str:
        where = "LocalSampler" if self.local else f"n_workers={self.workers}"
        return f"{where}, {'vector env of ' if self.vector else 'n_envs='}{self.envs}"

    def contender(self, found: Probe, steps: int, versus: str | None = None) -> Contender:
        task = replace(found.task(), workers=self.workers, envs_per_worker=self.envs, steps=steps)
        vector_env = partial(envs.make_native_vector, found.name, self.envs)
        return sampler(
            self.name,
            task,
            versus=versus,
            sampler_class=mps.LocalSampler if self.local else mps.MultiprocessingSampler,
            vector_env=vector_env if self.vector else None,
        )

    def constructor(self, found: Probe) -> str:
        if self.vector:
            env, count = f'lambda: gymnasium.make_vec("{found.name}", {self.envs})', ""
        else:
            env, count = f'"{found.name}"', "" if found.num_envs else f", n_envs={self.envs}"
        return (
            f"mps.{'Local' if self.local else 'Multiprocessing'}Sampler(policy, {env}, "
            f"n_workers={self.workers}{count}, worker_class=mps.FragmentWorker)"
        )


def _rate(row: Row) -> float:
    return statistics.median(row.rates)


def _layouts(found: Probe, cores: int, workers: int | None, n_envs: int | None) -> list[_Layout]:
    places = [(workers, False)]
    if workers is None:
        places = [(1, True), *((count, False) for count in (cores // 2, cores) if count > 1)]
    return [
        _Layout(count or 1, envs_per_worker, local, vector)
        for count, local in places
        for vector in ((False, True) if found.has_vector_env else (False,))
        for envs_per_worker in ([n_envs] if n_envs else _ENV_COUNTS)
    ]


@shared_launchers()
def tune(
    env_id: str,
    workers: int | None,
    envs_per_worker: int | None,
    rounds: int,
    echo: Callable[[str], None],
    seconds: float = WINDOW_SECONDS,
) -> tuple[Result, str]:
    """Screen every layout alone, then alternate the fastest few. Returns those, and the best call.

    A count that is given stays fixed. Every layout is asked for the same steps in a call.
    """
    found = probe(env_id)
    standard = found.task()
    steps = standard.total_envs * found.steps_per_env(standard.workers, standard.envs_per_worker)
    screened = {}
    for layout in _layouts(found, standard.workers, workers, found.num_envs or envs_per_worker):
        (row,) = measure([layout.contender(found, steps)], 1, seconds)
        screened[layout] = _rate(row)
        echo(f"  {layout.name:<36}{_rate(row):>12,.0f} steps/s")
    first, *others = sorted(screened, key=screened.__getitem__, reverse=True)[:_FINALISTS]
    finalists = [first.contender(found, steps)]
    finalists += [layout.contender(found, steps, first.name) for layout in others]
    rows = measure(finalists, rounds, seconds)
    ratios = [row.ratio.median if row.ratio else 1.0 for row in rows]
    best = [first, *others][ratios.index(max(ratios))]
    summary = f"the fastest layouts, with {found.policy_name}"
    result = Result(
        f"tune {env_id}", summary, best.workers, best.envs, steps, rows, turn_seconds=seconds
    )
    return result, best.constructor(found)
