"""What a stepping loop gets from the sampler around it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from mpsampler.ipc.progress_counters import BYTES, DONE, Heartbeat
from mpsampler.policies.filters import MeanStdFilter

NEVER = sys.maxsize


class BatchTooLargeError(MemoryError):
    """The call has grown past ``max_batch_bytes``. A restart would only repeat that."""


class EpisodeIds:
    """Ids that no other worker of the sampler gives out."""

    def __init__(self, first: int = 0, stride: int = 1) -> None:
        self.next = first
        self.stride = stride


class Filters(NamedTuple):
    """A sampler's observation filters. With multi-agent envs, each policy grows its own."""

    common: MeanStdFilter
    by_policy: dict[object, MeanStdFilter]


@dataclass
class WorkerContext:
    """The defaults serve a worker that stands alone."""

    pulse: Heartbeat = field(default_factory=Heartbeat)
    ids: EpisodeIds = field(default_factory=EpisodeIds)
    max_bytes: int = NEVER
    check_finite: bool = False
    seed_globals: Callable[[int], None] = lambda seed: None
    filters: Filters | None = None
    env_seconds: float = 0.0
    policy_seconds: float = 0.0

    def steps_of_all_workers(self) -> int:
        return self.pulse.board.total(DONE)

    def check_size(self, nbytes: int, *, fragment: bool) -> None:
        self.pulse.cells[BYTES] = nbytes
        if self.pulse.board.total(BYTES) > self.max_bytes:
            fragments = "" if fragment else ", or use worker_class=FragmentWorker"
            raise BatchTooLargeError(
                f"the batch has grown past max_batch_bytes ({self.max_bytes:,}). "
                "Ask for fewer steps, or raise it. If whole episodes never end, set "
                f"max_episode_length{fragments}."
            )
