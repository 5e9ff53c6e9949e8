"""Where the time of a call went."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SamplerStats:
    """The last call that collected steps. Times are seconds for the average worker.

    Attributes:
        wall: The whole call; the next five add up to it.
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
    """Adds up one call's figures as they come."""

    __slots__ = (
        "allocated",
        "gathering",
        "messages",
        "queue_bytes",
        "seconds",
        "serialising",
        "steps",
        "wall",
        "workers",
    )

    def __init__(self) -> None:
        self.seconds: list[tuple[float, float, float, float]] = []
        self.wall = self.serialising = self.gathering = 0.0
        self.steps = self.messages = self.queue_bytes = self.allocated = 0
        self.workers = 1

    def stats(self) -> SamplerStats:
        env, policy, update, busy = (
            sum(reply[index] for reply in self.seconds) / self.workers for index in range(4)
        )
        transport = busy - env - policy - update + self.gathering
        idle = self.wall - busy - self.gathering - self.serialising
        counts = self.steps, self.messages, self.queue_bytes, self.allocated
        return SamplerStats(
            self.wall, env, policy, update + self.serialising, transport, idle, *counts
        )
