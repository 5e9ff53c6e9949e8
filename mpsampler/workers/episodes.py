"""Bookkeeping for the episodes that a worker's envs are in."""

from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.fields import Fields
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Array
from mpsampler.envs.group import End
from mpsampler.workers.context import EpisodeIds
from mpsampler.workers.part import CUT, ENV, FIRST_TICK, LENGTH, TERMINATED, TRUNCATED

_COLUMNS = FIRST_TICK + 1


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
        self._reset_infos: dict[int, dict[Any, Any]] = {}
        self.begin_call(0)

    def begin_call(self, ticks_before: int) -> None:
        self.began = {row: tick - ticks_before for row, tick in self.began.items()}
        self._table: list[int] = []  # row after row
        self._last_observations: list[list[Array]] = [[] for _ in self._observation.flat]
        self._infos, self._states = InfoLog(), InfoLog()
        self._first_states: dict[int, dict[Any, Any]] = {}

    def announce(self, rows: list[int], tick: int) -> None:
        """Number the episodes that are about to start, so that a failing reset can name them."""
        ids = self._ids
        for row in rows:
            self.began[row] = tick
            self._id_of[row] = ids.next
            ids.next += ids.stride
            self._reset_infos.pop(row, None)

    def note_reset_infos(self, rows: list[int], infos: list[dict[Any, Any]]) -> None:
        self._reset_infos.update(zip(rows, infos, strict=True))

    def note_states(self, states: dict[Any, Array], tick: int) -> None:
        """Keep the policy's state for each entry that starts at ``tick``."""
        for row, began in self.began.items():
            if max(began, 0) == tick:
                self._first_states[row] = {
                    key: values[row].copy() for key, values in states.items()
                }

    def end(self, ends: list[End], tick: int, observations: list[Array]) -> list[int]:
        """End these episodes before ``tick``, and return their envs' rows."""
        rows = []
        for row, terminated in ends:
            self._add_entry(row, self.began.pop(row), tick, TERMINATED if terminated else TRUNCATED)
            rows.append(row)
        for kept, array in zip(self._last_observations, observations):  # noqa: B905
            kept.append(array.take(rows, 0))
        return rows

    def cut(self, tick: int, observations: list[Array]) -> None:
        """End the entries of the episodes that go on in the next call."""
        if rows := [row for row, began in self.began.items() if began < tick and tick]:
            for row in rows:
                self._add_entry(row, self.began[row], tick, CUT)
            for kept, array in zip(self._last_observations, observations, strict=True):
                kept.append(array.take(rows, 0))

    def _add_entry(self, row: int, began: int, tick: int, ending: int) -> None:
        if row in self._reset_infos:
            self._infos.add(len(self._table) // _COLUMNS, self._reset_infos[row])
        if row in self._first_states:
            self._states.add(len(self._table) // _COLUMNS, self._first_states.pop(row))
        first = began if began > 0 else 0
        self._table += row, tick - first, first - began, self._id_of[row], ending, first

    def entries(self) -> tuple[Array, list[Array], Infos, Infos]:
        """The call's table of entries in (env, time) order; last observations, infos, states."""
        table = np.array(self._table, np.int64).reshape(-1, _COLUMNS)
        count = len(table)
        if not count:
            return table, self._observation.empty(0), {}, {}
        order = table[:, ENV].argsort(kind="stable")
        return (
            table.take(order, 0),
            [np.concatenate(arrays).take(order, 0) for arrays in self._last_observations],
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
