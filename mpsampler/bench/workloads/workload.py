"""What a workload is, and running one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from mpsampler.bench.harness.results import Figure, Result, Row
from mpsampler.bench.harness.rounds import WINDOW_SECONDS, Contender, measure
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads.limit import BareLoop
from mpsampler.bench.workloads.sampling import Sampling

__all__ = ["LIMIT", "Workload", "limit", "sampler"]

LIMIT = "limit"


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
    has_peers: bool = False
    same_task_as: str | None = None
    """A workload whose trials of the peers' settings serve this one too, if it has run."""
    steps_per_env: int | None = None
    """If set, the size of a call follows the layout."""

    def laid_out(self, workers: int | None, envs_per_worker: int | None) -> Self:
        """The workload as it is run, with whichever of the two are given."""
        task = replace(
            self.task,
            workers=workers or self.task.workers,
            envs_per_worker=envs_per_worker or self.task.envs_per_worker,
        )
        if self.steps_per_env:
            task = replace(task, steps=self.steps_per_env * task.total_envs)
        return replace(self, task=task)

    def _configured(self, contender: Contender, earlier: Sequence[Result]) -> Contender:
        wanted = self.same_task_as, self.task.workers, self.task.envs_per_worker
        for result in earlier:
            if (result.name, result.workers, result.envs_per_worker) == wanted:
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
        contenders = [self._configured(each, earlier) for each in self.contenders(task)]
        if peers and self.has_peers:
            contenders += [peer.contender(task, versus=LIMIT) for peer in PEERS.values()]
        if "torch" in self.needs:
            contenders = [replace(each, imports=("torch", *each.imports)) for each in contenders]
        rows = measure(contenders, rounds, seconds)
        figures = self.figures({row.name: row for row in rows})
        return Result(
            self.name, self.summary, task.workers, task.envs_per_worker, task.steps, rows, figures
        )
