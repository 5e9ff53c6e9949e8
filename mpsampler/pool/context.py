"""What a worker gets from the sampler around it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpsampler.data.fields import Fields
from mpsampler.data.spec import AnySpace
from mpsampler.envs.threads import WorkerThread
from mpsampler.ipc.memory.progress_counters import BYTES, DONE, Heartbeat
from mpsampler.policies.filters import FilterRun, MeanStdFilter
from mpsampler.pool.exchange import Port

NEVER = sys.maxsize


class BatchTooLargeError(MemoryError):
    """The call has grown past ``max_batch_bytes``. A restart would only repeat that."""


class Filters(NamedTuple):
    """A sampler's observation filters. With multi-agent envs, each policy grows its own."""

    common: MeanStdFilter
    by_policy: dict[object, MeanStdFilter]


@dataclass(slots=True)
class WorkerContext:
    """The defaults serve a worker that stands alone."""

    worker: int = 0
    n_workers: int = 1
    #: The root of this worker's own streams.
    seed: int = 0
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    #: Each worker counts in steps of ``n_workers``, so that no two give out the same id.
    next_episode_id: int = 0
    max_bytes: int = NEVER
    check_finite: bool = False
    concurrent_envs: bool = False
    seed_globals: Callable[[int], None] = lambda seed: None
    #: This worker's end of the exchange.
    port: Port | None = None
    #: Whether it takes the place of a worker that has failed.
    rebuilt: bool = False
    #: Where its envs run. With ``concurrent_envs`` it is an ``EnvThreads``.
    threads: WorkerThread = field(default_factory=WorkerThread)

    # These are set for each command.
    version: int = 0
    filters: Filters | None = None
    reset_options: Mapping[str, Any] | None = None
    #: Whether this worker's steps make a batch alone, as in a stream.
    own_batch: bool = False
    #: If set, a stepper may report an env's exception here, by row, and go on without that env.
    skip_episode: Callable[[int, BaseException], None] | None = None
    #: If set, it is called with an env's row just before its reset, and may replace that env.
    before_reset: Callable[[int], None] | None = None
    filter_runs: dict[object, FilterRun] = field(default_factory=dict)
    env_seconds: float = 0.0
    policy_seconds: float = 0.0

    def new_episode_id(self) -> int:
        self.next_episode_id += self.n_workers
        return self.next_episode_id - self.n_workers

    def filter_run(self, policy_id: object, space: AnySpace, fields: Fields) -> FilterRun | None:
        """This call's use of a policy's filter. The id is None for single-agent envs."""
        if self.filters is not None and policy_id not in self.filter_runs:
            own = self.filters.by_policy.get(policy_id, self.filters.common)
            self.filter_runs[policy_id] = FilterRun(own, space, fields)
        return self.filter_runs.get(policy_id)

    def steps_of_all_workers(self) -> int:
        return self.heartbeat.counters.total(DONE)

    def check_size(self, nbytes: int, *, fragment: bool) -> None:
        self.heartbeat.cells[BYTES] = nbytes
        if (nbytes if self.own_batch else self.heartbeat.counters.total(BYTES)) > self.max_bytes:
            fragments = "" if fragment else ", or use worker_class=FragmentWorker"
            raise BatchTooLargeError(
                f"the batch has grown past max_batch_bytes ({self.max_bytes:,}). "
                "Infos count too, with a row for every step. "
                "Ask for fewer steps, or raise it. If whole episodes never end, set "
                f"max_episode_length{fragments}."
            )
