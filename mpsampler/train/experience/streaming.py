"""What the asynchronous algorithms share: a trainer's batches from whichever worker is ready."""

from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple, Self

from mpsampler import MeanStdFilter, Stream
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.experience.collector import Batches, Collector
from mpsampler.train.experience.inputs import IOContext
from mpsampler.train.policy_set import DEFAULT_POLICY_ID


class Arrival(NamedTuple):
    """One worker's batch, and the filters that it passed. Both are by policy id."""

    batches: Batches
    filters: Mapping[str, MeanStdFilter]


class BatchStream:
    """A stream of the training sampler, whose batches are counted as the trainer's.

    It lasts for one iteration, so that between iterations the sampler takes other calls.

    Args:
        receive: Sees each batch first, and may take out what callbacks and ``output`` should not.
    """

    def __init__(
        self,
        collector: Collector,
        agent_update: Any,
        max_pending: int,
        receive: Callable[[AnyBatch], None] = lambda batch: None,
    ) -> None:
        self._collector, self._receive = collector, receive
        per_worker = collector.size() // collector.n_workers
        self._stream: Stream[Any] = collector.sampler.stream(per_worker, agent_update, max_pending)
        self.update = self._stream.update

    def next(self) -> Arrival:
        started = perf_counter()
        batch = next(self._stream)
        return self._take(batch, perf_counter() - started)

    def read(self) -> Iterator[Arrival]:
        """The batches that are ready, or else the next one."""
        return (self.next() for _ in range(max(self._stream.pending, 1)))

    def drain(self) -> list[Arrival]:
        """Stop the workers, and give their last batches. Episodes go on in the next stream."""
        return [self._take(batch, 0.0) for batch in self._stream.drain()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def _take(self, batch: AnyBatch, waited: float) -> Arrival:
        self._receive(batch)
        passed = self._stream.observation_filter_of(batch) or {}
        filters = passed if isinstance(passed, Mapping) else {DEFAULT_POLICY_ID: passed}
        return Arrival(self._collector.take(lambda: batch, waited), filters)


def refuse_input(ioctx: IOContext, instead: str) -> None:
    """Raise ``ConfigError`` for what an algorithm that learns from a stream cannot do."""
    if ioctx.config["inference"] == "parent":
        raise ConfigError(
            f"Each of {ioctx.algorithm}'s workers needs its own policy, so the config key "
            f"'inference' cannot be 'parent'. Use {instead}."
        )
    if ioctx.policies.filters is not None and ioctx.policies.outsiders:
        raise ConfigError(
            f"In {ioctx.algorithm}, the config key 'observation_filter' would also change what "
            f"{ioctx.policies.outsiders} see. Use {instead}."
        )
    if ioctx.config["input"] not in ("sampler", None) or ioctx.policies.env.external is not None:
        raise ConfigError(
            f"{ioctx.algorithm} needs workers that step an env, so it takes neither an 'input' nor "
            f"an ExternalEnv. Use {instead}."
        )
