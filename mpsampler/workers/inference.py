"""A worker's side of inference in the parent: requests and answers as turns of the exchange."""

from types import EllipsisType
from typing import NamedTuple

from mpsampler.data.infos import Infos
from mpsampler.data.layout import Table
from mpsampler.data.nest import Array, leaves
from mpsampler.policies.remote import (
    TABLES_UNIT,
    InferenceAnswer,
    InferenceColumns,
    InferenceRequest,
)
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.exchange import GROUPS, IDLE, Tables

Rows = slice | Array | EllipsisType


class _Seat(NamedTuple):
    """This worker's rows of one group, in each of a policy's ``InferenceColumns``."""

    observations: list[Array]
    answers: list[Array]
    info_keys: list[str]
    last_step: list[Array]
    states: Infos


class InferenceClient:
    """A request goes in its policy's tables if it fits them, and otherwise by letter."""

    def __init__(self, context: WorkerContext) -> None:
        assert context.port is not None
        self._context, self._port = context, context.port
        # By group: seats by number, the tables that they are in, and the latest request's rows.
        self._seats: list[dict[int, _Seat]] = [{} for _ in GROUPS]
        self._tables: list[Tables | None] = [None for _ in GROUPS]
        self._counts = [0 for _ in GROUPS]
        self._own_group = context.worker % len(GROUPS)
        self._left_in_job = 0

    def leave(self, group: int) -> None:
        self._port.give(group, IDLE)

    def ask_and_wait(self, request: InferenceRequest, tables: int) -> InferenceAnswer:
        """For a worker that cannot split its envs. The even and the odd workers form the groups."""
        group = self._own_group
        if self._left_in_job != (job := self._context.heartbeat.sequence):
            self.leave(1 - group)
            self._left_in_job = job
        fits = _put_all_but_observations(self._seat(group, tables), request)
        if not (fits and self.ask(group, request.observations or [], ..., tables)):
            self.send(group, request)
        return InferenceAnswer(*self.answer(group, tables))

    def ask(self, group: int, observations: list[Array], rows: Rows, tables: int = 0) -> bool:
        """Ask for actions for these rows, unless they do not fit the table."""
        if count := _fill(self._seat(group, tables).observations, observations, rows):
            self._counts[group] = count
            self._port.give(group, tables * TABLES_UNIT + count)
        return count > 0

    def send(self, group: int, request: InferenceRequest) -> None:
        self._port.give(group, 1, request)

    def answer(self, group: int, tables: int = 0) -> tuple[list[Array], Infos, Infos | None, int]:
        """The fields of an ``InferenceAnswer``."""
        has_states, letter = self._port.take(group)
        if isinstance(letter, InferenceAnswer):
            return letter
        seat, count, arrays = self._seat(group, tables), self._counts[group], []
        for column in seat.answers:
            arrays.append(column[:count].copy())
        states = (
            {key: own[:count].copy() for key, own in seat.states.items()} if has_states else None
        )
        if not seat.info_keys:
            return arrays, {}, states, tables
        n_actions = len(arrays) - len(seat.info_keys)
        infos = dict(zip(seat.info_keys, arrays[n_actions:], strict=True))
        return arrays[:n_actions], infos, states, tables

    def _seat(self, group: int, number: int) -> _Seat:
        tables, seats = self._port.tables[group], self._seats[group]
        if tables is not self._tables[group]:
            seats.clear()
            self._tables[group] = tables
        if number not in seats:
            part = group * self._context.n_workers + self._context.worker
            observations, answers, states = tables.get(number, InferenceColumns())
            actions, infos = _columns(answers, part)
            seats[number] = _Seat(
                observations.columns(part) if observations else [],
                [*actions, *infos.values()],
                [*infos],
                *_columns(states, part),
            )
        return seats[number]


def _put_all_but_observations(seat: _Seat, request: InferenceRequest) -> bool:
    """Write the row states, and a step that the policy has yet to observe, if they fit."""
    states, calls = request.states, request.calls
    if not request.observations or request.leaving:
        return False
    if states is None:
        return not calls
    if not seat.last_step or list(states) != list(seat.states):
        return False
    places, arrays = [*seat.states.values()], [*states.values()]
    if calls:
        name, arguments = calls[0]
        if len(calls) > 1 or name != "observe":
            return False
        actions, rewards = arguments
        places += seat.last_step[1:]
        arrays += rewards, *leaves(actions)
    seat.last_step[0][:] = bool(calls)
    return _fill(places, arrays, ...) == len(request.observations[0])


def _columns(table: Table | None, part: int) -> tuple[list[Array], Infos]:
    """Those without a name, and those with one."""
    pairs = list(zip(table.fields, table.columns(part), strict=True)) if table else []
    return [x for field, x in pairs if not field.name], {f.name: x for f, x in pairs if f.name}


def _fill(places: list[Array], arrays: list[Array], rows: Rows) -> int:
    """Copy these rows of each array into its place. Returns how many, or 0 for a misfit."""
    count = 0
    if len(places) == len(arrays):
        for index, place in enumerate(places):
            array = arrays[index][rows]
            if (count := count or len(array)) != len(place):
                place = place[:count]
            if place.shape != array.shape or place.dtype != array.dtype:
                return 0
            place[...] = array
    return count
