"""Bookkeeping for the episodes that a worker's envs are in."""

import itertools
import operator
from typing import Any

import numpy as np

from mpsampler.data import entries, worker_batch
from mpsampler.data.fields import Fields
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Array
from mpsampler.data.worker_batch import ARRIVAL, CUT, ENTRY, TERMINATED, TRUNCATED
from mpsampler.envs.group import End
from mpsampler.pool.context import WorkerContext

_ENV_OF = operator.itemgetter(worker_batch.ENV)


class Episodes:
    """Follows each env's episode from call to call, and lists the entries of the current call.

    Time is in ticks since the call began, and an episode takes one step in every tick from its
    start to its end. So nothing here needs doing at a step where no episode starts or ends.
    """

    def __init__(self, n: int, observation: Fields, context: WorkerContext) -> None:
        self._n = n
        self._observation = observation
        self._context = context
        #: For each env in an episode, the tick of its step 0: negative if in an earlier call.
        self.began: dict[int, int] = {}
        self._id_of = [-1] * n
        self._reset_infos: dict[int, dict[Any, Any]] = {}
        #: For each entry: its reset's info, and the policy's state before and after it.
        self.logs = self._infos, self._first, self._final = InfoLog(), InfoLog(), InfoLog()
        self.begin_call(0)

    def begin_call(self, ticks_before: int) -> None:
        self.began = {row: tick - ticks_before for row, tick in self.began.items()}
        self._entries: list[tuple[int, ...]] = []
        self._last_observations: list[list[Array]] = []  # for each tick, an array for each field
        self._first_states: dict[int, dict[Any, Any]] = {}
        if any(self.logs):
            self.logs = self._infos, self._first, self._final = InfoLog(), InfoLog(), InfoLog()

    def start(self, rows: list[int], tick: int) -> None:
        """Number the episodes that are about to start, so that a failing reset can name them."""
        for row in rows:
            self.began[row] = tick
            self._id_of[row] = self._context.new_episode_id()
            self._reset_infos.pop(row, None)

    def note_reset_infos(self, rows: list[int], infos: list[dict[Any, Any]]) -> None:
        self._reset_infos.update(zip(rows, infos, strict=True))

    def note_states(self, states: dict[Any, Array], rows: list[int], tick: int) -> None:
        """Keep the policy's state for each of these envs whose entry starts at ``tick``."""
        for row in rows:
            if row in self.began and max(self.began[row], 0) == tick:
                self._first_states[row] = {
                    key: values[row].copy() for key, values in states.items()
                }

    def end(
        self, ends: list[End], tick: int, observations: list[Array], states: Infos
    ) -> list[int]:
        """End these episodes before ``tick``, and return their envs' rows."""
        began, rows, episodes = self.began, [], []
        for row, terminated in ends:
            rows.append(row)
            episodes.append((row, began.pop(row), TERMINATED if terminated else TRUNCATED))
        self._add_entries(episodes, tick, states)
        self._last_observations.append([array.take(rows, 0) for array in observations])
        return rows

    def cut(self, row: int, tick: int, observations: list[Array], states: Infos) -> None:
        """End an env's entry before ``tick``, but not its episode, which leaves ``began``."""
        self._add_entries([(row, self.began.pop(row), CUT)], tick, states)
        self._last_observations.append([array.take([row], 0) for array in observations])

    def _add_entries(self, episodes: list[tuple[int, int, int]], tick: int, states: Infos) -> None:
        """End the entries of these episodes: each is its env, its step 0's tick and its ending."""
        add, ids, arrival = self._entries.append, self._id_of, len(self._entries)
        worker, version = self._context.worker, self._context.version
        if self._reset_infos or self._first_states or states:
            for index, (row, _, _) in enumerate(episodes, arrival):
                if row in self._reset_infos:
                    self._infos.add(index, self._reset_infos[row])
                if row in self._first_states:
                    self._first.add(index, self._first_states.pop(row))
                if states:
                    self._final.add(index, {key: values[row] for key, values in states.items()})
        for row, began, ending in episodes:
            if began > 0:
                add((worker, row, began, tick - began, 0, ids[row], ending, version, arrival))
            else:
                add((worker, row, 0, tick, -began, ids[row], ending, version, arrival))
            arrival += 1

    def finish(
        self, tick: int, steps: int, observations: list[Array], states: Infos
    ) -> tuple[bytes, list[Array], list[Infos]]:
        """Cut the episodes that go on in the next call.

        Returns:
            The table of entries in (env, time) order, and for each entry its last observation
            and what each of ``logs`` has. The last observations may be
            ``observations`` themselves.
        """
        cut = [(row, began, CUT) for row, began in self.began.items() if began < tick and tick]
        self._add_entries(cut, tick, states)
        count = len(self._entries)
        if not count:
            return b"", self._observation.empty(0), [{}, {}, {}]
        self._entries.sort(key=_ENV_OF)  # each env's are already in the order of time
        table = b"".join(itertools.starmap(ENTRY.pack, self._entries))
        if count == self._n and steps == tick * count and not any(self.logs):
            return table, observations, [{}, {}, {}]  # each env has one entry, which has just ended
        if cut:
            rows = [row for row, _, _ in cut]
            self._last_observations.append([array.take(rows, 0) for array in observations])
        order = np.frombuffer(table, np.int64)[ARRIVAL :: ARRIVAL + 1]
        by_field = zip(*self._last_observations, strict=True)
        return (
            table,
            [np.concatenate(arrays).take(order, 0) for arrays in by_field],
            [log.arrays(count, order.argsort()) if log else {} for log in self.logs],
        )

    def places(self, table: bytes, steps: int, ticks: int) -> Array:
        """For each position, the row of its step in the batch, or -1 if it was not a real step."""
        n = self._n
        if steps == ticks * n:
            return np.arange(steps).reshape(n, ticks).T.ravel()
        columns = worker_batch.read_table(table)
        lengths = columns[worker_batch.LENGTH]
        firsts = columns[worker_batch.FIRST_TICK] * n + columns[worker_batch.ENV]
        places = np.full(ticks * n, -1)
        places[np.repeat(firsts, lengths) + entries.offsets(lengths) * n] = np.arange(steps)
        return places

    def describe(self, row: int, tick: int) -> str:
        if row not in self.began:
            return f"env {row}"
        return f"env {row}, episode {self._id_of[row]}, step {tick - self.began[row]}"
