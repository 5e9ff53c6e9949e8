"""Experience that comes from somewhere other than a trainer's own envs."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from gymnasium import Space

from mpsampler.data.batch import EpisodeBatch, assemble
from mpsampler.data.fields import Fields
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.policies.filters import FilterRun, MeanStdFilter, filtered_space, merged
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.policy_set import PolicySet


@dataclass(frozen=True)
class IOContext:
    """What the function under the config key ``input`` is told about its trainer.

    Attributes:
        policies: The trainer's live policies and filters. ``policies.agent()`` gives a copy.
        seed: For the reader's own random draws.
        explore: Whether the policy should explore when it acts for training.
        algorithm: The trainer's name.
        off_policy: Whether it can learn from actions that its policy did not choose.
        worker_index: 0. If the function returns None for that, it is called for each worker from
            1 to ``num_workers``, as RLlib's scripts expect. All readers run in this process.
        first_reader: What the first of those calls returned. A later reader must pass its steps
            to that one, and say so by having it as ``feeds``.
    """

    config: Mapping[str, Any]
    policies: PolicySet
    observation_space: Space[Any]
    action_space: Space[Any]
    seed: int
    explore: bool
    algorithm: str
    off_policy: bool
    worker_index: int = 0
    first_reader: "InputReader | None" = None

    @property
    def worker(self) -> "InputWorker":
        """RLlib's way to ``num_workers``."""
        return InputWorker(self.worker_index, self.config["num_workers"], self.policies.policies)


class InputWorker(NamedTuple):
    worker_index: int
    num_workers: int
    policy_map: Mapping[str, Any]


class InputReader:
    """A source of batches that a trainer uses in place of a sampler."""

    def next(self, num_steps: int) -> AnyBatch:
        """Wait for about ``num_steps`` steps, with observations as the policy is to see them."""
        raise NotImplementedError

    def update(self) -> None:
        """Called when the weights in ``IOContext.policies`` may have changed."""

    def close(self) -> None:
        """Called when the trainer stops."""


def open_input(ioctx: IOContext) -> InputReader | None:
    """The reader that the config key ``input``, or an env that runs on its own, asks for."""
    given, external = ioctx.config["input"], ioctx.policies.env.external
    if callable(given):
        reader = given(ioctx)
        return _ReadersOfWorkers(given, ioctx) if reader is None else _checked(reader)
    if given not in ("sampler", None):
        raise ConfigError(
            f"For {ioctx.algorithm}, the config key 'input' must be 'sampler' or a function that "
            f"returns a reader, not {given!r}. BC learns from stored episodes."
        )
    return external.as_input(ioctx) if external is not None and given else None


def _checked(reader: Any) -> InputReader:
    if not all(hasattr(reader, name) for name in ("next", "update", "close")):
        raise ConfigError(f"The config key 'input' gave {reader!r}, not an InputReader.")
    return cast(InputReader, reader)


class _ReadersOfWorkers(InputReader):
    """The readers of an ``input`` that listens only on workers. The first has all their steps."""

    def __init__(self, make: Callable[[IOContext], Any], ioctx: IOContext) -> None:
        first = None
        with contextlib.ExitStack() as stack:
            for index in range(1, ioctx.config["num_workers"] + 1):
                reader = make(replace(ioctx, worker_index=index, first_reader=first))
                if reader is None:
                    continue
                stack.callback(_checked(reader).close)
                if first is None:
                    first = reader
                elif getattr(reader, "feeds", None) is not first:
                    raise ConfigError(
                        "The config key 'input' gives each worker a reader, but a trainer reads "
                        "from one. Return one for worker_index 0."
                    )
            self._first, self._open = _checked(first), stack.pop_all()

    def next(self, num_steps: int) -> AnyBatch:
        return self._first.next(num_steps)

    def update(self) -> None:
        self._first.update()

    def close(self) -> None:
        self._open.close()


def filtered(batch: EpisodeBatch, observation_filter: MeanStdFilter) -> EpisodeBatch:
    """A batch of raw observations, as a sampler with this filter would have returned it."""
    space = batch.env_spec.observation_space
    fields = Fields(space, "observation")
    run = FilterRun(observation_filter, space, fields)
    changes = {
        name: fields.nest(run.apply(fields.many(getattr(batch, name), len(rows))))
        for name, rows in (("observations", batch.rewards), ("last_observations", batch.lengths))
    }
    spec = replace(batch.env_spec, observation_space=filtered_space(observation_filter, space))
    return assemble({**vars(batch), **changes, "env_spec": spec})


def fitted(observation_filter: MeanStdFilter, batch: EpisodeBatch) -> MeanStdFilter:
    """A filter that has also seen the batch's raw observations."""
    space = batch.env_spec.observation_space
    fields = Fields(space, "observation")
    run = FilterRun(observation_filter, space, fields)
    run.note(fields.many(batch.observations, len(batch.rewards)))
    return merged(observation_filter, [run.statistics()])
