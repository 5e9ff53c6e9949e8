"""A worker's side of inference in the parent: requests and answers as turns of the exchange."""

from typing import Any, NamedTuple

from mpsampler.data.infos import Infos
from mpsampler.data.nest import Array
from mpsampler.policies.remote import InferenceAnswer, InferenceRequest
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.exchange import GROUPS, IDLE, Tables


class _Seat(NamedTuple):
    """This worker's rows of one group. The answers' columns are the actions and then the infos."""

    tables: Tables
    observations: list[Array]
    answers: list[Array]
    info_keys: list[str]


class InferenceClient:
    """A request that holds only observations goes in the table, with their number as its word."""

    def __init__(self, context: WorkerContext) -> None:
        assert context.port is not None
        self._context, self._port = context, context.port
        self._seats = [_Seat((), [], [], []) for _ in GROUPS]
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
        only_observations = request.states is None and not request.calls
        if not (only_observations and self.ask(self._own_group, request.observations or [], ...)):
            self.send(self._own_group, request)
        return InferenceAnswer(*self.answer(self._own_group))

    def ask(self, group: int, observations: list[Array], rows: Any) -> bool:
        """Ask for actions for these rows, unless they do not fit the table."""
        places, count = self._seat(group).observations, 0
        if len(places) != len(observations):
            return False
        for index, place in enumerate(places):
            count = len(array := observations[index][rows])
            if count != len(place):
                place = place[:count]
            if place.shape != array.shape or place.dtype != array.dtype:
                return False
            place[...] = array
        if count:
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
            observations, answers = tables or (None, None)
            self._seats[group] = _Seat(
                tables,
                observations.columns(part) if observations else [],
                answers.columns(part) if answers else [],
                [field.name for field in answers.fields if field.name] if answers else [],
            )
        return self._seats[group]
