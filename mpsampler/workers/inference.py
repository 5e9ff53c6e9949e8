"""A worker's side of inference in the parent: requests and answers as turns of the exchange."""

from types import EllipsisType
from typing import NamedTuple

from mpsampler.data.infos import Infos
from mpsampler.data.layout import Table
from mpsampler.data.nest import Array, leaves
from mpsampler.policies.remote import InferenceAnswer, InferenceColumns, InferenceRequest
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.exchange import GROUPS, IDLE, Tables

Rows = slice | Array | EllipsisType


class _Seat(NamedTuple):
    """This worker's rows of one group, in each of the ``InferenceColumns``."""

    tables: Tables
    observations: list[Array]
    answers: list[Array]
    info_keys: list[str]
    last_step: list[Array]
    states: Infos


class InferenceClient:
    """A request that fits the tables goes there, with its number of rows as its word."""

    def __init__(self, context: WorkerContext) -> None:
        assert context.port is not None
        self._context, self._port = context, context.port
        self._seats = [_Seat((), [], [], [], [], {}) for _ in GROUPS]
        self._counts = [0 for _ in GROUPS]
        self._own_group = context.worker % len(GROUPS)
        self._left_in_job = 0

    def leave(self, group: int) -> None:
        self._port.give(group, IDLE)

    def ask_and_wait(self, request: InferenceRequest) -> InferenceAnswer:
        """For a worker that cannot split its envs. The even and the odd workers form the groups."""
        if self._left_in_job != (job := self._context.heartbeat.sequence):
            self.leave(1 - self._own_group)
            self._left_in_job = job
        group, (_, _, states, calls, observations, *_) = self._own_group, request
        fits = observations and (not calls if states is None else self._put_states(request))
        if not (fits and self.ask(group, observations or [], ...)):
            self.send(group, request)
        actions, infos, new_states = self.answer(group)
        if states is not None and new_states is None:
            columns, count = self._seat(group).states, self._counts[group]
            new_states = {key: column[:count].copy() for key, column in columns.items()}
        return InferenceAnswer(actions, infos, new_states)

    def _put_states(self, request: InferenceRequest) -> bool:
        """With the step that the policy has yet to observe. A reset needs a letter."""
        seat, (_, _, states, calls, observations, *_) = self._seat(self._own_group), request
        assert states is not None and observations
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
        return _fill(places, arrays, ...) == len(observations[0])

    def ask(self, group: int, observations: list[Array], rows: Rows) -> bool:
        """Ask for actions for these rows, unless they do not fit the table."""
        if count := _fill(self._seat(group).observations, observations, rows):
            self._counts[group] = count
            self._port.give(group, count)
        return count > 0

    def send(self, group: int, request: InferenceRequest) -> None:
        self._port.give(group, 1, request)

    def answer(self, group: int) -> tuple[list[Array], Infos, Infos | None]:
        """The fields of an ``InferenceAnswer``."""
        n_actions, letter = self._port.take(group)
        if isinstance(letter, InferenceAnswer):
            return letter
        seat, count, arrays = self._seat(group), self._counts[group], []
        for column in seat.answers:
            arrays.append(column[:count].copy())
        if not seat.info_keys:
            return arrays, {}, None
        return arrays[:n_actions], dict(zip(seat.info_keys, arrays[n_actions:], strict=True)), None

    def _seat(self, group: int) -> _Seat:
        tables = self._port.tables[group]
        if tables is not self._seats[group].tables:
            part = group * self._context.n_workers + self._context.worker
            observations, answers, states = tables or InferenceColumns()
            last_step, by_key = _columns(states, part)
            actions, infos = _columns(answers, part)
            self._seats[group] = _Seat(
                tables,
                observations.columns(part) if observations else [],
                [*actions, *infos.values()],
                [*infos],
                last_step,
                by_key,
            )
        return self._seats[group]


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
