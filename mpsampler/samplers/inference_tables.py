"""The shared tables in which a policy in the parent finds observations and leaves its answers."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np

from mpsampler.data.fields import Field
from mpsampler.data.infos import Infos
from mpsampler.data.layout import Layout, Table
from mpsampler.data.nest import Array
from mpsampler.policies import devices
from mpsampler.pool.exchange import GROUPS, Exchange
from mpsampler.samplers.gathering import BatchFormat

_LEAST_LENT_BYTES = 32 << 10  # below this, a copy is as quick as a view


class Seats(NamedTuple):
    """Where some workers' observations and answers are, how many each has, and all together."""

    rows: slice | Array
    counts: list[int]
    total: int


class InferenceTables:
    """Each table has the rows of group 0, worker by worker, and then those of group 1.

    The policy is given large observations in place. If it turns out to keep them, their table is
    left to it: workers send letters for the rest of the call, and later calls give it copies.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._made_for: tuple[object, ...] = ()
        self._answer_form: list[object] = []
        self._may_lend = True
        self.loans: list[weakref.ref[Array]] = []

    def prepare(self, form: BatchFormat, *, halves: bool) -> None:
        """Before a call. With ``halves``, each worker with several envs is in both groups."""
        if self._exchange.by_letter or form.multi_agent or not form.layout.shareable:
            self._made_for, self._exchange.tables = (), ()
            return
        self.check_loans()  # the policy may have raised
        if self._made_for != (form, halves):
            workers = range(len(self._exchange.words[0]))
            self._sizes = [
                [_rows_in(group, w, form.n_envs.get(w, 0), halves=halves) for w in workers]
                for group in GROUPS
            ]
            self._bounds = list(itertools.accumulate(itertools.chain(*self._sizes), initial=0))
            self._table = Table.create(form.fields.observation.flat, self._bounds)
            self._layout, self._observations = Layout(self._table.fields), self._table.columns()
            self._answer_form, self._is_pinned = [], False
            self._exchange.tables, self._made_for = (self._table, None), (form, halves)
        if not self._is_pinned and self._lends(max(map(sum, self._sizes))):
            self._is_pinned = devices.pin(self._table.segment)

    def seats(self, group: int, workers: list[int], words: list[int]) -> Seats:
        first, counts = group * len(words), [words[worker] for worker in workers]
        starts, total = [self._bounds[first + worker] for worker in workers], sum(counts)
        if starts[-1] + counts[-1] - starts[0] == total:
            return Seats(slice(starts[0], starts[0] + total), counts, total)
        skipped = np.array(starts) - np.cumsum(counts) + counts
        return Seats(np.arange(total) + np.repeat(skipped, counts), counts, total)

    def observations(self, seats: Seats) -> list[Array]:
        rows, _, total = seats
        if not isinstance(rows, slice):
            return [column.take(rows, 0) for column in self._observations]
        if not self._lends(total):
            return [column[rows].copy() for column in self._observations]
        # Each of these is the base of every view that is made of it, and so lives as long.
        views = self._layout.columns(
            self._table.segment.memory, (self._bounds[-1], rows.start, total)
        )
        self.loans = list(map(weakref.ref, views))
        return views

    def _lends(self, count: int) -> bool:
        return self._may_lend and count * self._layout.row_bytes >= _LEAST_LENT_BYTES

    def check_loans(self) -> None:
        """Once the policy has acted, and before any worker may write there again."""
        for loan in self.loans:
            if loan() is not None:
                self._may_lend, self._made_for = False, ()
                self._exchange.tables = None, self._exchange.tables[1]
        self.loans = []

    def put(self, seats: Seats, actions: list[Array], infos: Infos) -> bool:
        """Write an answer, unless it holds something other than numbers under names."""
        arrays, form = [*actions, *infos.values()], [*infos]
        for array in arrays:
            form += array.shape[1:], array.dtype
        if form != self._answer_form:
            if not all(type(key) is str and key for key in infos):
                return False
            if any(array.dtype.kind not in "biufc" for array in arrays):
                return False
            names = [""] * len(actions) + [*infos]
            fields = [Field(n, a.shape[1:], a.dtype) for n, a in zip(names, arrays, strict=True)]
            table = Table.create(fields, self._bounds)
            self._exchange.tables = self._exchange.tables[0], table
            self._answers, self._answer_form = table.columns(), form
        for index, column in enumerate(self._answers):
            column[seats.rows] = arrays[index]
        return True


def _rows_in(group: int, worker: int, n_envs: int, *, halves: bool) -> int:
    if halves and n_envs > 1:
        return (n_envs + 1 - group) // 2
    return n_envs if worker % len(GROUPS) == group else 0
