"""Bookkeeping for the episodes that a worker's envs are in."""

import itertools
from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.fields import Fields
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Array
from mpsampler.workers.part import CUT, ENV, FIRST_TICK, LENGTH
from mpsampler.workers.surroundings import EpisodeIds


class Episodes:
    """Follows each env's episode from call to call, and lists the entries of the current call.

    Time is in ticks since the call began, and an episode takes one step in every tick from its
    start to its end. So nothing here needs doing at a step where no episode starts or ends.
    """

    def __init__(self, n: int, observation: Fields, ids: EpisodeIds) -> None:
        self._n = n
        self._observation = observation
        self._ids = ids
        #: For each env in an episode, the tick of its step 0: negative if in an earlier call.
        self.began: dict[int, int] = {}
        self._id_of = [-1] * n
        self._reset_infos: list[dict[Any, Any]] = [{}] * n
        self.begin_call(0)

    def begin_call(self, ticks_before: int) -> None:
        self.began = {row: tick - ticks_before for row, tick in self.began.items()}
        self._table: list[tuple[int, ...]] = []
        self._last_observations: list[list[Array]] = []
        self._infos, self._states = InfoLog(), InfoLog()
        self._first_states: dict[int, dict[Any, Any]] = {}

    def announce(self, rows: list[int], tick: int) -> None:
        """Number the episodes that are about to start, so that a failing reset can name them."""
        ids = self._ids
        for row in rows:
            self.began[row] = tick
            self._id_of[row] = ids.next
            ids.next += ids.stride

    def start(self, rows: list[int], infos: list[dict[Any, Any]]) -> None:
        for row, info in zip(rows, infos, strict=True):
            self._reset_infos[row] = info

    def note_states(self, states: dict[Any, Array], tick: int) -> None:
        """Keep the policy's state for each entry that starts at ``tick``."""
        for row, began in self.began.items():
            if max(began, 0) == tick:
                self._first_states[row] = {
                    key: values[row].copy() for key, values in states.items()
                }

    def close_entries(
        self, rows: list[int], endings: list[int], tick: int, observations: list[Array]
    ) -> None:
        """End these envs' entries before ``tick``. Only ``CUT`` leaves an episode running."""
        table = self._table
        for row, ending in zip(rows, endings, strict=True):
            began = self.began[row] if ending == CUT else self.began.pop(row)
            first = began if began > 0 else 0
            if info := self._reset_infos[row]:
                self._infos.add(len(table), info)
            if self._first_states:
                self._states.add(len(table), self._first_states.pop(row))
            table.append((row, tick - first, first - began, self._id_of[row], ending, first))
        self._last_observations.append([array.take(rows, 0) for array in observations])

    def entries(self) -> tuple[Array, list[Array], Infos, Infos]:
        """The call's table of entries in (env, time) order; last observations, infos, states."""
        count = len(self._table)
        flat = np.fromiter(itertools.chain.from_iterable(self._table), np.int64, 6 * count)
        table = flat.reshape(count, 6)
        if not count:
            return table, self._observation.empty(0), {}, {}
        order = table[:, ENV].argsort(kind="stable")
        last = zip(*self._last_observations, strict=True)
        return (
            table.take(order, 0),
            [np.concatenate(arrays).take(order, 0) for arrays in last],
            self._infos.arrays(count, order.argsort()) if self._infos else {},
            self._states.arrays(count, order.argsort()) if self._states else {},
        )

    def places(self, table: Array, steps: int, ticks: int) -> Array:
        """For each position, the row of its step in the batch, or -1 if it was not a real step."""
        n = self._n
        if steps == ticks * n:
            return np.arange(steps).reshape(n, ticks).T.ravel()
        lengths = table[:, LENGTH]
        firsts = np.repeat(table[:, FIRST_TICK] * n + table[:, ENV], lengths)
        places = np.full(ticks * n, -1)
        places[firsts + entries.offsets(lengths) * n] = np.arange(steps)
        return places

    def describe(self, row: int, tick: int) -> str:
        if row not in self.began:
            return f"env {row}"
        return f"env {row}, episode {self._id_of[row]}, step {tick - self.began[row]}"
