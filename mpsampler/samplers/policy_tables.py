"""The shared tables in which a policy in the parent finds observations and leaves its answers."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpsampler.data.fields import REWARD, Field, StepFields
from mpsampler.data.infos import Infos
from mpsampler.data.layout import Layout, Table
from mpsampler.data.nest import Array
from mpsampler.policies import devices
from mpsampler.policies.remote import InferenceColumns, InferenceRequest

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


class PolicyTables:
    """Those for answers and states are made once the policy has shown what they must hold.

    The policy is given large observations in place. If it turns out to keep them, their table is
    left to it: workers send letters for the rest of the call, and later calls give it copies.

    Args:
        request: For multi-agent envs, a letter that names the policy and asks nothing.
        sizes: How many rows each part of a table has.
        publish: Called when ``shared`` has changed.
    """

    def __init__(
        self,
        number: int,
        fields: StepFields,
        request: InferenceRequest | None,
        sizes: list[int],
        publish: Callable[[], None],
    ) -> None:
        self.number, self.request = number, request
        self.loans: list[weakref.ref[Array]] = []
        self._observation_fields = fields.observation.flat
        self._layout = Layout(fields.observation.flat)
        self._step_fields = [f._replace(name="") for f in (_OBSERVES, REWARD, *fields.action.flat)]
        self._state_fields: list[Field] | None = None  # of the states that the policy gave last
        self._may_lend = self.was_used = True
        self._publish = publish
        self.lay_out(sizes)

    def lay_out(self, sizes: list[int]) -> None:
        self.sizes, self._bounds = sizes, list(itertools.accumulate(sizes, initial=0))
        self._table = Table.create(self._observation_fields, self._bounds)
        self._observations = self._table.columns()
        self._answer_form: list[object] = []
        self._is_pinned = False
        self._share(InferenceColumns(self._table))
        self._pin()

    def prepare(self) -> None:
        """Before a call."""
        self.check_loans()  # the policy may have raised
        if self.shared.observations is None:
            self.lay_out(self.sizes)
        if self.shared.states and self._state_fields != self._fields_of_states():
            self._share(self.shared._replace(states=None))
        self._pin()
        self.was_used = False

    def _pin(self) -> None:
        if not self._is_pinned and self._lends(sum(self.sizes[: len(self.sizes) // 2])):
            self._is_pinned = devices.pin(self._table.segment)

    def _share(self, tables: InferenceColumns) -> None:
        self.shared = tables
        self._publish()

    def seats(self, parts: list[int], counts: list[int]) -> Seats:
        self.was_used = True
        starts, total = [self._bounds[part] for part in parts], sum(counts)
        if starts[-1] + counts[-1] - starts[0] == total:
            return Seats(slice(starts[0], starts[0] + total), counts, total)
        skipped = np.array(starts) - np.cumsum(counts) + counts
        return Seats(np.arange(total) + np.repeat(skipped, counts), counts, total)

    def copy_of_observations(self, seats: Seats) -> list[Array]:
        return [_copy_of_rows(column, seats.rows) for column in self._observations]

    def observations(self, seats: Seats) -> list[Array]:
        rows, _, total = seats
        if not (isinstance(rows, slice) and self._lends(total)):
            return self.copy_of_observations(seats)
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
        if any(loan() is not None for loan in self.loans):
            self._may_lend = False
            self._share(self.shared._replace(observations=None))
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
            self._share(self.shared._replace(answers=table))
            self._answers, self._answer_form = table.columns(), form
        for index, column in enumerate(self._answers):
            column[seats.rows] = arrays[index]
        return True

    def make_room_for(self, states: Infos) -> None:
        """Workers may be using a table of states, so one is replaced only between two calls."""
        self._state_fields = fields = _fields_of(states)
        if fields is not None and not self.shared.states:
            table = Table.create([*self._step_fields, *fields], self._bounds)
            self._states = table.columns()
            self._share(self.shared._replace(states=table))

    def _fields_of_states(self) -> list[Field]:
        assert self.shared.states is not None
        return list(self.shared.states.fields[len(self._step_fields) :])

    def states(self, seats: Seats) -> RowStates:
        observes, rewards, *rest = (_copy_of_rows(own, seats.rows) for own in self._states)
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


def _copy_of_rows(column: Array, rows: slice | Array) -> Array:
    return column[rows].copy() if isinstance(rows, slice) else column.take(rows, 0)


def _fields_of(arrays: Infos) -> list[Field] | None:
    """None unless they are numbers under names."""
    if all(type(key) is str and key and own.dtype.kind in "biufc" for key, own in arrays.items()):
        return [Field(key, own.shape[1:], own.dtype) for key, own in arrays.items()]
    return None
