"""Env updates from a stream, each of which waits until its env is between two episodes."""

from collections.abc import Callable

from mpsampler.envs import updates
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.copies import copy_of
from mpsampler.envs.updates import EnvUpdate, SetAttrUpdate
from mpsampler.ipc.memory.progress_counters import BEAT, ITEM, UPDATE
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import WAITING_UPDATE


class WaitingUpdates:
    """It is the context's ``before_reset`` only while some wait, so that resets pay nothing."""

    def __init__(
        self, builder: EnvBuilder, context: WorkerContext, next_seed: Callable[[], int]
    ) -> None:
        self._builder, self._context, self._next_seed = builder, context, next_seed
        self._by_row: dict[int, list[EnvUpdate]] = {}

    def add(self, source: EnvUpdate | list[EnvUpdate | None]) -> None:
        items = source if isinstance(source, list) else [source] * len(self._builder.envs)
        for row, update in enumerate(items):
            if update is not None:
                waiting = self._by_row.setdefault(row, [])
                while waiting and _makes_needless(update, waiting[-1]):
                    waiting.pop()
                waiting.append(update)
                self._context.before_reset = self._apply

    def apply_all(self) -> bool:
        """Do not wait any longer. Returns whether the running episodes can go on."""
        every = [update for own in self._by_row.values() for update in own]
        for row in list(self._by_row):
            self._apply(row)
        return not every or updates.only_sets_attributes(every)

    def _apply(self, row: int) -> None:
        builder, cells = self._builder, self._context.heartbeat.cells
        before, group = (cells[ITEM], cells[UPDATE]), builder.group
        assert group is not None
        for update in self._by_row.pop(row, ()):
            cells[ITEM], cells[UPDATE] = row, WAITING_UPDATE
            group.is_whole = False  # if it fails, the worker no longer holds what it has reported
            if type(update) is SetAttrUpdate:
                only_here = [update if other == row else None for other in range(len(builder.envs))]
                builder.set_attributes(only_here, cells)
            else:
                is_factory = isinstance(update, updates.NewEnvUpdate)
                builder.update_row(
                    row, update if is_factory else copy_of(update), self._next_seed()
                )
                # An env may have seeded them the same in every worker.
                self._context.seed_globals(self._next_seed())
            group.is_whole = True
            cells[BEAT] += 1
        cells[ITEM], cells[UPDATE] = before
        if not self._by_row:
            self._context.before_reset = None


def _makes_needless(update: EnvUpdate, earlier: EnvUpdate) -> bool:
    """Or else updates would pile up during a long episode."""
    if type(update) is SetAttrUpdate and type(earlier) is SetAttrUpdate:
        return earlier.attributes.keys() <= update.attributes.keys()
    if type(update) is updates.SetTaskUpdate and type(earlier) is updates.SetTaskUpdate:
        wraps_alike = (update.wrapper_constructor is None) == (earlier.wrapper_constructor is None)
        return wraps_alike and update.env_type is earlier.env_type
    return updates.replaces(update)
