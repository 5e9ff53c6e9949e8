"""A worker's side of a vector env: at each turn, its envs do what their states say."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpsampler.data.fields import DataError, check_finite
from mpsampler.data.layout import Table, Target
from mpsampler.data.nest import leaves
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.envs.calls import check_async
from mpsampler.envs.concurrent import ConcurrentEnvs
from mpsampler.envs.copies import copy_of
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.group import End
from mpsampler.envs.recording import Recording
from mpsampler.envs.threads import EnvThreads
from mpsampler.envs.updates import is_env, layers_of, sub_envs_of
from mpsampler.ipc.memory.progress_counters import BEAT, ITEM
from mpsampler.ipc.process.keeper import flush_output
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import Collect, Describe, Driver, Place, Serve
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import seed_modules_and_ids
from mpsampler.vector import tables
from mpsampler.vector.joint import Joint, Members, check_same_members, width_of
from mpsampler.vector.records import RecordWriter
from mpsampler.vector.tables import BUFFER, STATE, Columns, Leftovers, Request, State

#: The info keys of an env whose episode was lost: with its worker, or in a call that raised.
WORKER_RESTARTED, INTERRUPTED = "worker_restarted", "episode_interrupted"

_RUNNING, _ENDED = int(State.RUNNING), int(State.ENDED)
_NO_REQUEST = Request([], {}, {})


#: From what a function has built, to what its worker steps. It refuses what it cannot adapt.
Adapt = Callable[[Any, WorkerContext], Any]


class OnAdapter(NamedTuple):
    """In a call, a function that gets what the worker steps, rather than the user's env."""

    function: Callable[..., Any]


class EnvFunctions(NamedTuple):
    """A worker's envs, the number of the first, and the generators that other workers get too."""

    functions: Sequence[Callable[[], object]]
    first: int
    shared_generators: list[Any]
    adapt: Adapt


class EnvDescription(NamedTuple):
    observation_space: AnySpace
    action_space: AnySpace
    metadata: dict[str, Any]
    render_mode: str | None
    members: Members | None

    def specs(self) -> list[EnvSpec]:
        """Those of its members, or else its own."""
        if self.members:
            return self.members.specs
        return [EnvSpec(self.observation_space, self.action_space)]


class _Envs(EnvList):
    """Hands each episode's last step to ``on_end``, before another env can reuse its arrays."""

    on_end: Callable[[int, Any, bool, bool, Any], None]

    def _end(
        self, row: int, observation: object, terminated: bool, truncated: bool, info: Any
    ) -> End:
        self.on_end(row, observation, terminated, truncated, info)
        return row, terminated

    def reset_with(self, keywords: Mapping[int, dict[str, Any]]) -> list[dict[Any, Any]]:
        """Reset these rows, each with exactly its keywords."""
        try:
            self._options.update(keywords)
            return self.reset(list(keywords))
        finally:
            self._options.clear()

    def _keywords(self, row: int) -> dict[str, Any]:
        return dict(self._options.get(row, {}))


class _ConcurrentEnvs(_Envs, ConcurrentEnvs):
    pass


class EnvDriver(Driver):
    """Envs are numbered in the whole vector env. Rows count from this worker's first env.

    Args:
        same_step: Whether an env is reset in the step that ends its episode.
    """

    def __init__(self, same_step: bool, seed: int, context: WorkerContext) -> None:
        self._same_step = same_step
        self._context, self._cells = context, context.heartbeat.cells
        self._built: list[Any] = []
        self._table: Table | None = None
        self._first = 0
        self._activity = ""

    @property
    def envs(self) -> EnvList:
        return self._envs

    def update_envs(self, update: EnvFunctions) -> None:
        cells, self._first = self._cells, update.first
        seed_generators(update.shared_generators, derive(self._context.seed, "shared"))
        if self._context.n_workers > 1:  # a single worker's copies repeat nobody
            seed_modules_and_ids(self._context.seed)
        cores: set[int] = set()
        adapted, threads = [], self._context.threads
        for index, function in enumerate(update.functions, update.first):
            cells[ITEM] = index
            self._built.append(env := threads.build(index - update.first, function))
            if not is_env(env):
                raise TypeError(f"Each of env_fns must return an env, not {env!r}.")
            check_async(layers_of(env), concurrent=self._context.concurrent_envs)
            adapted.append(update.adapt(env, self._context))
            if id(core := getattr(env, "unwrapped", env)) in cores:
                raise ValueError("Two of env_fns returned the same env. Each must build its own.")
            cores.add(id(core))
        cells[ITEM] = -1
        self._members = [env.members if isinstance(env, Joint) else None for env in adapted]
        check_same_members(self._members, update.first)
        self._envs = envs = (
            _ConcurrentEnvs(adapted, None, Recording(), threads)
            if isinstance(threads, EnvThreads)
            else _Envs(adapted, None, Recording())
        )
        envs.cells, envs.on_end = cells, self._note_end
        envs.fields.observation.drops_extra_keys = True  # as gymnasium and SB3 do
        self._never_reset = set(range(envs.n))

    def close_envs(self) -> None:
        self._context.threads.close(self._built)

    def run(self, job: Collect | Place | Describe | Serve, target: Target | None) -> object:
        if type(job) is Serve:
            self._serve()
        descriptions = [
            EnvDescription(
                adapted.observation_space,
                adapted.action_space,
                dict(getattr(env, "metadata", {})),
                getattr(env, "render_mode", None),
                members,
            )
            for env, adapted, members in zip(
                self._built, self._envs.envs, self._members, strict=True
            )
        ]
        return descriptions, self._envs.outline()

    def _serve(self) -> NoReturn:
        port = self._context.port
        assert port is not None
        (table,) = port.tables[0][0]
        assert table is not None
        if self._table is None or table.segment is not self._table.segment:
            self._use(table)
        records = self._records
        records.start_over()
        self._context.threads.settle()
        while True:
            code, request = port.take(0)
            moved = self._take_turn(code, request if isinstance(request, Request) else _NO_REQUEST)
            letter = None
            if records.new_layouts or records.leftovers or self._columns.objects:
                letter = Leftovers(records.new_layouts, records.leftovers, self._objects_of(moved))
                records.new_layouts, records.leftovers = [], {}
            self._activity = ""
            flush_output()
            port.give(0, 1, letter)

    def _use(self, table: Table) -> None:
        self._table = table
        self._columns = columns = Columns(self._envs.spec, table, self._context.worker)
        self._buffers = [[array[buffer] for array in columns.observations] for buffer in (0, 1)]
        self._records = RecordWriter(columns.layouts, columns.records, self._first)
        # Items of these are quicker to assign than those of arrays.
        self._orders, self._outcomes = columns.orders.data, columns.outcomes.data
        self._rewards: Any = columns.rewards.data
        self._flags = columns.terminations.data.cast("B"), columns.truncations.data.cast("B")
        self._layouts = columns.layouts.data.cast("B")

    def _take_turn(self, code: int, request: Request) -> list[int]:
        """Returns the rows that have moved."""
        moved, stepping, rows_by_order, runs = tables.read_orders(self._orders.tobytes())
        terminations, truncations = self._flags
        for run, zeros, outcomes, slots, no_layouts in runs:
            self._orders[run] = terminations[run] = truncations[run] = zeros
            self._outcomes[run], self._layouts[slots] = outcomes, no_layouts
        actions = None
        if stepping and not request.resets:
            self._activity = "in step"
            actions = self._actions(stepping, code, request)
        if self._context.concurrent_envs and not request.resets:
            self._start_early(rows_by_order, actions)
        for order, rows in rows_by_order.items():
            self._buffer = buffer = 1 - (order & BUFFER)
            self._envs.observations, state = self._buffers[buffer], order & STATE
            if request.resets:
                self._reset_as_asked(rows, request)
            elif state == _RUNNING:
                self._step(rows, actions)
            elif state == _ENDED:
                self._reset(rows)
            elif state == State.ENDED_AND_RESTARTED:
                self._reset(rows, note={WORKER_RESTARTED: True})
            else:
                why = INTERRUPTED if state == State.INTERRUPTED else WORKER_RESTARTED
                self._truncate(rows, {why: True}, request)
        return moved

    def _start_early(self, rows_by_order: dict[int, list[int]], actions: Any) -> None:
        """So that the turn's steps and its resets wait side by side."""
        envs = self._envs
        assert isinstance(envs, ConcurrentEnvs)
        for order, rows in rows_by_order.items():
            if order & STATE == _RUNNING:
                envs.start_steps(actions, rows)
            elif order & STATE == _ENDED:
                envs.start_resets(row for row in rows if row not in self._never_reset)

    def _actions(self, rows: list[int], code: int, request: Request) -> Any:
        actions: Any
        if not code:
            loaded = (own.load().items() for own in request.actions)
            actions = {env - self._first: action for items in loaded for env, action in items}
        elif (actions := self._columns.actions(code)).ndim > 1:  # an env may keep its row
            actions = actions.copy()
        if self._context.check_finite:
            _check_finite(actions, rows)
        return actions

    def _step(self, rows: list[int], actions: Any) -> None:
        envs, self._activity = self._envs, "in step"
        rewards, ends = envs.step_in_place(actions, rows, self._records, 0)
        if self._context.check_finite:
            envs.check_finite(rows, rewards)
        paid = self._rewards
        for row in rows:
            paid[row] = rewards[row]
        if ends:
            self._end([row for row, _ in ends])

    def _note_end(
        self, row: int, observation: object, terminated: bool, truncated: bool, info: Any
    ) -> None:
        self._columns.terminations[row], self._columns.truncations[row] = terminated, truncated
        if self._same_step:
            self._records.clear(row)
            self._records.add(row, {"observation": observation}, tables.FINAL_OBSERVATION)
            if info:
                self._records.add(row, info, tables.FINAL_INFO)

    def _truncate(self, rows: list[int], note: dict[str, bool], request: Request) -> None:
        """End episodes at the observations that the caller got last."""
        columns, shown = self._columns, self._buffers[1 - self._buffer]
        for row in rows:
            for field, value in zip(
                columns.objects, request.shown.get(self._first + row, ()), strict=True
            ):
                shown[field][row] = value
            for new, old in zip(self._envs.observations, shown, strict=True):
                new[row] = old[row]
            self._rewards[row] = 0.0
            self._records.add(row, note)
            self._note_end(row, columns.fields.row(shown, row), False, True, note)
        self._end(rows, note)

    def _end(self, rows: list[int], note: dict[str, bool] | None = None) -> None:
        if self._same_step:
            self._start_episodes(rows, None, note)
        else:
            for row in rows:
                self._outcomes[row] = _ENDED | self._buffer

    def _reset_as_asked(self, rows: list[int], request: Request) -> None:
        keywords = {}
        for row in rows:
            seed, others = request.resets[self._first + row]
            keywords[row] = {"seed": seed, **others.load()}
        if len(self._never_reset) == self._envs.n and not self._context.rebuilt:
            # With a seed, envs that draw from the global generators repeat. Without, they do not.
            seed = keywords[rows[0]]["seed"]
            entropy = secrets.randbits(63) if seed is None else str(seed)
            self._context.seed_globals(derive(self._context.seed, entropy))
        self._reset(rows, keywords)

    def _reset(
        self,
        rows: list[int],
        keywords: dict[int, dict[str, Any]] | None = None,
        note: dict[str, bool] | None = None,
    ) -> None:
        self._start_episodes(rows, keywords, note)
        for row in rows:
            self._rewards[row] = 0.0

    def _start_episodes(
        self,
        rows: list[int],
        keywords: dict[int, dict[str, Any]] | None,
        note: dict[str, bool] | None,
    ) -> None:
        for row, info in zip(rows, self._reset_envs(rows, keywords), strict=True):
            if info or note:
                self._records.add(row, info | note if note else info)
        if self._context.check_finite:
            self._envs.check_finite(rows)

    def _reset_envs(
        self, rows: list[int], keywords: dict[int, dict[str, Any]] | None = None
    ) -> list[dict[Any, Any]]:
        self._activity = "in reset"
        if self._never_reset and self._context.rebuilt:
            # Or envs that seed themselves would repeat their first episodes.
            keywords = keywords or {row: {} for row in rows}
            for row in self._never_reset.intersection(rows):
                if keywords[row].get("seed") is None:
                    keywords[row]["seed"] = secrets.randbits(31)
        self._cells[BEAT] += 1  # a reset has a time-out of its own
        infos = self._envs.reset_with(keywords) if keywords else self._envs.reset(rows)
        self._cells[BEAT] += 1
        self._never_reset.difference_update(rows)
        return infos

    def _objects_of(self, rows: list[int]) -> dict[int, list[Any]]:
        fields = self._columns.objects
        return {
            self._first + row: [self._buffers[self._outcomes[row] & BUFFER][f][row] for f in fields]
            for row in (rows if fields else ())
        }

    def reseed_envs(self) -> None:
        self._never_reset = set(range(self._envs.n))

    def reset_new_envs(self) -> None:
        if self._never_reset and self._context.rebuilt:
            self._envs.forget_episodes()  # so that the shared observations stay as they are
            self._reset_envs(sorted(self._never_reset))

    def call(self, request: tuple[Any, Mapping[int, tuple[object, ...]]]) -> list[Any]:
        """Call a function with the env of each of the caller's rows that has arguments.

        Rows that have the same env and the same arguments share one call.
        """
        function, arguments = request
        envs, width = self._built, width_of(self._members[0])
        if isinstance(function, OnAdapter):
            envs, function = self._envs.envs, function.function
        results, self._activity = [], ""
        for row, env in enumerate(envs):
            self._cells[ITEM] = row
            known: dict[tuple[int, int], Any] = {}
            callees = sub_envs_of(env) or [env] * width
            for index, callee in enumerate(callees, (self._first + row) * width):
                if (own := arguments.get(index)) is not None:
                    if (key := (id(callee), id(own))) not in known:
                        call = functools.partial(function, callee, *copy_of(own))
                        known[key] = self._context.threads.run(row, call)
                    results.append(known[key])
        self._cells[ITEM] = -1
        return results

    def locate(self, error: BaseException) -> str:
        row = error.row if isinstance(error, DataError) else None
        row = self._cells[ITEM] if row is None else row
        return ", ".join(filter(None, [f"env {self._first + row}" * (row >= 0), self._activity]))


def _check_finite(actions: Any, rows: list[int]) -> None:
    """Actions have whatever form the caller gave them, and so no fields."""
    for row in rows:
        for array in map(np.asarray, leaves(actions[row])):
            try:
                check_finite("action", array[np.newaxis])
            except DataError as error:
                raise DataError(str(error), row) from None
