"""Where the time of a call went."""

from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class SamplerStats:
    """The last call that collected steps, or a stream so far. Times are the average worker's.

    Attributes:
        wall: The seconds of the whole call; the next five add up to it.
        env: Stepping and resetting envs, and taking their results.
        policy: Choosing actions.
        update: Serialising updates in the parent and applying them in the worker.
        transport: Storing steps, placing them and building the batch.
        idle: Waiting for a command, or for the other workers.
        steps: The steps in the batch.
        messages: Commands plus replies.
        queue_bytes: The bytes of those messages, in both directions.
        segments_allocated: Segments that the parent could not take from its pool.
    """

    wall: float = 0.0
    env: float = 0.0
    policy: float = 0.0
    update: float = 0.0
    transport: float = 0.0
    idle: float = 0.0
    steps: int = 0
    messages: int = 0
    queue_bytes: int = 0
    segments_allocated: int = 0


class Meter:
    """Adds up one call's figures as they come. Its clock starts when it is made."""

    env = policy = update = busy = 0.0
    wall = serialising = gathering = 0.0
    steps = messages = queue_bytes = allocated_before = allocated_by_now = 0
    workers = 1

    def __init__(self) -> None:
        self.started = perf_counter()

    def add(self, seconds: tuple[float, float, float, float]) -> None:
        """Count one reply."""
        self.env += seconds[0]
        self.policy += seconds[1]
        self.update += seconds[2]
        self.busy += seconds[3]

    def stats(self) -> SamplerStats:
        totals = self.env, self.policy, self.update, self.busy
        env, policy, update, busy = (total / self.workers for total in totals)
        transport = busy - env - policy - update + self.gathering
        idle = self.wall - busy - self.gathering - self.serialising
        allocated = self.allocated_by_now - self.allocated_before
        counts = self.steps, self.messages, self.queue_bytes, allocated
        return SamplerStats(
            self.wall, env, policy, update + self.serialising, transport, idle, *counts
        )
