"""What a workload is, and running one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from mpsampler.bench.harness.results import Figure, Result, Row
from mpsampler.bench.harness.rounds import WINDOW_SECONDS, Contender, busy_cores, measure
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads.limit import BareLoop
from mpsampler.bench.workloads.sampling import Sampling
from mpsampler.ipc.process.resources import usable_cpus

__all__ = ["LIMIT", "PARENT", "VECTOR_ENV", "Workload", "limit", "sampler"]

LIMIT = "limit"
PARENT = 'inference="parent"'
VECTOR_ENV = "MultiprocessingVectorEnv"


def limit(task: Task, loop: Callable[[Task, int], Runner] = BareLoop) -> Contender:
    return Contender(LIMIT, [partial(loop, task, worker) for worker in range(task.workers)])


def sampler(
    name: str,
    task: Task,
    *,
    versus: str | None = LIMIT,
    target: float | None = None,
    runner: type[Sampling] = Sampling,
    **options: Any,
) -> Contender:
    return Contender(name, [partial(runner, task, **options)], versus, target=target)


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    task: Task
    contenders: Callable[[Task], list[Contender]]
    figures: Callable[[Mapping[str, Row]], list[Figure]] = lambda rows: []
    """Figures other than the rows' ratios."""
    needs: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    """Those that ``--peers`` adds."""
    same_task_as: str | None = None
    """A workload whose trials of the peers' settings serve this one too, if it has run."""
    steps_per_env: int | None = None
    """If set, the size of a call follows the layout."""
    most_steps: int | None = None
    """Where a call stops growing with the layout."""
    sweeps: bool = False
    """Whether it is run with 1, 2, 4... workers, each time on as many cores."""
    busy: bool = False
    """Whether other processes keep every core busy meanwhile."""

    def laid_out(self, workers: int | None, envs_per_worker: int | None) -> Self:
        """The workload as it is run, with whichever of the two are given."""
        task = replace(
            self.task,
            workers=workers or self.task.workers,
            envs_per_worker=envs_per_worker or self.task.envs_per_worker,
        )
        if self.steps_per_env:
            each = self.steps_per_env
            if self.most_steps:
                each = max(1, min(each, self.most_steps // task.total_envs))
            task = replace(task, steps=each * task.total_envs)
        return replace(self, task=task)

    def runs(self) -> list[Self]:
        """Itself, or each layout of its sweep."""
        if not self.sweeps:
            return [self]
        most = self.task.workers
        powers_below = [2**power for power in range((most - 1).bit_length())]
        return [self.laid_out(workers, None) for workers in [*powers_below, most]]

    def _configured(self, contender: Contender, earlier: Sequence[Result]) -> Contender:
        for result in earlier:
            if result.is_of(self.same_task_as, self.task):
                for row in result.rows:
                    if row.peer and row.name == contender.name:
                        build = partial(contender.builds[0], configuration=row.configuration)
                        return replace(contender, builds=[build])
        return contender

    def run(
        self,
        rounds: int,
        *,
        peers: bool = False,
        seconds: float = WINDOW_SECONDS,
        earlier: Sequence[Result] = (),
    ) -> Result:
        task = self.task
        contenders = self.contenders(task)
        if peers:
            others = [PEERS[name] for name in self.peers if PEERS[name].takes_part]
            contenders += [peer.contender(task, versus=contenders[0].name) for peer in others]
        contenders = [self._configured(each, earlier) for each in contenders]
        if "torch" in self.needs:
            contenders = [replace(each, imports=("torch", *each.imports)) for each in contenders]
        if self.sweeps:
            # Or else a peer with a process for each env would use every core at every point.
            contenders = [replace(each, cores=task.workers) for each in contenders]
        with busy_cores(usable_cpus() if self.busy else 0):
            rows = measure(contenders, rounds, seconds)
        return Result(
            self.name,
            self.summary,
            task.workers,
            task.envs_per_worker,
            task.steps,
            rows,
            self.figures({row.name: row for row in rows}),
            task.device,
            seconds,
        )
