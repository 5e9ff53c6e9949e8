"""The shared tables in which a policy in the parent finds observations and leaves its answers."""

import itertools
import weakref
from typing import NamedTuple

import numpy as np

from mpsampler.data.fields import REWARD, Field
from mpsampler.data.infos import Infos
from mpsampler.data.layout import Layout, Table
from mpsampler.data.nest import Array
from mpsampler.policies import devices
from mpsampler.policies.remote import InferenceColumns
from mpsampler.pool.exchange import GROUPS, Exchange
from mpsampler.samplers.gathering import BatchFormat

_LEAST_LENT_BYTES = 32 << 10  # below this, a copy is as quick as a view
_OBSERVES = Field("observes", (), np.dtype(bool))


class Seats(NamedTuple):
    """Where some workers' observations and answers are, how many each has, and all together."""

    rows: slice | Array
    counts: list[int]
    total: int


class RowStates(NamedTuple):
    """The policy's states for some rows, and the step that those in ``observes`` took since."""

    states: Infos
    observes: Array
    actions: list[Array]
    rewards: Array


class InferenceTables:
    """Each table has the rows of group 0, worker by worker, and then those of group 1.

    The policy is given large observations in place. If it turns out to keep them, their table is
    left to it: workers send letters for the rest of the call, and later calls give it copies.

    The other two tables are made once the policy has shown what they must hold.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._made_for: tuple[object, ...] = ()
        self._answer_form: list[object] = []
        self._state_fields: list[Field] | None = None  # of the states that the policy gave last
        self._shared = InferenceColumns()
        self._may_lend = True
        self.loans: list[weakref.ref[Array]] = []

    def prepare(self, form: BatchFormat, *, halves: bool) -> None:
        """Before a call. With ``halves``, each worker with several envs is in both groups."""
        if self._exchange.by_letter or form.multi_agent or not form.layout.shareable:
            self._made_for, self._shared, self._exchange.tables = (), InferenceColumns(), ()
            return
        self.check_loans()  # the policy may have raised
        if self._made_for != (form, halves):
            self._made_for, workers = (), range(len(self._exchange.words[0]))
            self._sizes = [
                [_rows_in(group, w, form.n_envs.get(w, 0), halves=halves) for w in workers]
                for group in GROUPS
            ]
            self._bounds = list(itertools.accumulate(itertools.chain(*self._sizes), initial=0))
            self._table = Table.create(form.fields.observation.flat, self._bounds)
            self._layout, self._observations = Layout(self._table.fields), self._table.columns()
            self._answer_form, self._is_pinned = [], False
            step = _OBSERVES, REWARD, *form.fields.action.flat
            self._step_fields = [field._replace(name="") for field in step]
            self._share(InferenceColumns(self._table))
            self._made_for = form, halves
        if self._shared.states and self._state_fields != self._fields_of_states():
            self._share(self._shared._replace(states=None))
        if not self._is_pinned and self._lends(max(map(sum, self._sizes))):
            self._is_pinned = devices.pin(self._table.segment)

    def _share(self, tables: InferenceColumns) -> None:
        self._shared = self._exchange.tables = tables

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
                self._share(self._shared._replace(observations=None))
        self.loans = []

    def put(self, seats: Seats, actions: list[Array], infos: Infos) -> bool:
        """Write an answer, unless it holds something other than numbers under names."""
        arrays, form = [*actions, *infos.values()], [*infos]
        for array in arrays:
            form += array.shape[1:], array.dtype
        if form != self._answer_form:
            if (fields := _fields_of(infos)) is None:
                return False
            fields[:0] = [Field("", array.shape[1:], array.dtype) for array in actions]
            table = Table.create(fields, self._bounds)
            self._answer_form = []  # in case of an interrupt
            self._share(self._shared._replace(answers=table))
            self._answers, self._answer_form = table.columns(), form
        for index, column in enumerate(self._answers):
            column[seats.rows] = arrays[index]
        return True

    def make_room_for(self, states: Infos) -> None:
        """Workers may be using a table of states, so one is replaced only between two calls."""
        self._state_fields = fields = _fields_of(states)
        if fields is not None and self._shared.observations and not self._shared.states:
            table = Table.create([*self._step_fields, *fields], self._bounds)
            self._states = table.columns()
            self._share(self._shared._replace(states=table))

    def _fields_of_states(self) -> list[Field]:
        assert self._shared.states is not None
        return list(self._shared.states.fields[len(self._step_fields) :])

    def states(self, seats: Seats) -> RowStates:
        observes, rewards, *rest = (np.array(column[seats.rows]) for column in self._states)
        keys, n_actions = [own.name for own in self._fields_of_states()], len(self._step_fields) - 2
        states = dict(zip(keys, rest[n_actions:], strict=True))
        return RowStates(states, observes, rest[:n_actions], rewards)

    def put_states(self, seats: Seats, states: Infos) -> bool:
        """Write the states after an answer, unless they are no longer of the table's form."""
        fits = _fields_of(states) == self._fields_of_states()
        if not fits or any(len(values) != seats.total for values in states.values()):
            return False
        columns = self._states[len(self._step_fields) :]
        for column, values in zip(columns, states.values(), strict=True):
            column[seats.rows] = values
        return True


def _fields_of(arrays: Infos) -> list[Field] | None:
    """None unless they are numbers under names."""
    if all(type(key) is str and key and own.dtype.kind in "biufc" for key, own in arrays.items()):
        return [Field(key, own.shape[1:], own.dtype) for key, own in arrays.items()]
    return None


def _rows_in(group: int, worker: int, n_envs: int, *, halves: bool) -> int:
    if halves and n_envs > 1:
        return (n_envs + 1 - group) // 2
    return n_envs if worker % len(GROUPS) == group else 0
