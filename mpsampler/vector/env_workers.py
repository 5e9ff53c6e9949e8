"""Envs in a pool's workers, stepped by the caller: what every kind of vector env stands on."""

import copy
import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from mpsampler.data.arguments import whole_number
from mpsampler.data.nest import Array, Nest
from mpsampler.errors import SamplerError
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.pool.barrier import wait_until
from mpsampler.pool.exchange import IDLE
from mpsampler.pool.options import Options
from mpsampler.vector import env_pool, tables
from mpsampler.vector.driver import Adapt
from mpsampler.vector.infos import InfoReader
from mpsampler.vector.joint import width_of
from mpsampler.vector.tables import ASKED, BUFFER, STATE, Chosen, Columns, Leftovers, Request, State


class Results(NamedTuple):
    """A row for each of some envs. Their infos are in ``EnvWorkers.infos``."""

    observations: Nest
    rewards: Array
    terminations: Array
    truncations: Array


class Actions(NamedTuple):
    """Checked actions: an array with its code for ``Columns.actions``, or a payload by worker."""

    code: int
    values: Array | dict[int, Payload]


class _Turn(NamedTuple):
    """What some of one worker's envs are asked to do."""

    envs: list[int]
    code: int
    actions: list[Payload]
    resets: dict[int, tuple[int | None, Payload]]


def _state_table(changes: Mapping[State, State], keep: int) -> Array:
    """For each byte of an env's state, the one that follows. ``keep`` are the bits that stay."""
    new = [changes.get(byte & STATE, byte & STATE) | byte & keep for byte in range(2 * ASKED)]  # type: ignore[call-overload]
    return np.array(new, np.uint8)


_AFTER_INTERRUPT = _state_table({State.RUNNING: State.INTERRUPTED}, BUFFER)
_AFTER_INTERRUPT[:ASKED] = range(ASKED)  # the others have not moved
_AFTER_RESTART = _state_table(
    {
        State.RUNNING: State.RESTARTED,
        State.INTERRUPTED: State.RESTARTED,
        State.ENDED: State.ENDED_AND_RESTARTED,
    },
    BUFFER | ASKED,
)
_BUFFER_OF = bytes(byte & BUFFER for byte in range(256))
_WITH_ASKED = bytes(byte | ASKED for byte in range(256))


class EnvWorkers:
    """Starts resets and steps of chosen envs, and takes their results from the exchange.

    Hold ``lock`` throughout each public call of a vector env, and once its arguments are checked,
    do its work in ``with workers:``. An env's state changes only as such a block ends well. After
    any other end, the envs that had been asked to move are truncated at their next step, with their
    last observation, as are those of a worker that has died.

    Attributes:
        descriptions: Each env's spaces, metadata and render mode.
        width: How many of the caller's rows each env has.
        everybody: All the envs.
        ready: The envs whose results have arrived and have not been taken, oldest first.
        interrupted: Between calls, whether the last one raised.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], object]],
        n_workers: int | None,
        options: Options,
        *,
        same_step: bool,
        adapt: Adapt,
    ) -> None:
        functions = list(env_fns)
        if not functions or not all(map(callable, functions)):
            raise TypeError("env_fns must be a list of functions that each return an env.")
        self.n = n = len(functions)
        count = min(n, usable_cpus() if n_workers is None else whole_number("n_workers", n_workers))
        bounds = [-(-n * worker // count) for worker in range(count + 1)]
        self._envs_of = [range(*pair) for pair in itertools.pairwise(bounds)]
        worker_of = [worker for worker, own in enumerate(self._envs_of) for _ in own]
        #: From a tuple of envs to its ``Chosen``. Loops ask for the same ones again and again.
        self.choose = functools.lru_cache(256)(functools.partial(tables.choose, worker_of))
        self.everybody = self.choose(tuple(range(n)))
        self.pool = pool = env_pool.make_pool(
            functions, self._envs_of, options, same_step=same_step, adapt=adapt
        )
        self.lock, self._exchange = pool.lock, pool.exchange
        self._finalizer = weakref.finalize(self, pool.close)
        self.ready: list[int] = []
        self.interrupted = False
        # For a few envs, bytes are much quicker than an array.
        self._state_bytes = bytearray(n)
        self._states = np.frombuffer(self._state_bytes, np.uint8)
        self._moving: dict[int, list[int]] = {}  # by worker, the envs of its present turn
        self._resets: dict[int, tuple[int | None, Payload]] = {}  # among those, by env
        self._queued: dict[int, deque[_Turn]] = {}
        #: By worker, the envs of the turn in which it last failed that have not stepped since.
        self._suspects: dict[int, set[int]] = {}
        self._taken: Chosen | None = None
        try:
            self.descriptions, self._spec = env_pool.describe(pool)
            table = tables.create_table(self._spec, bounds)
        except BaseException:
            self.close()
            raise
        self.width = width_of(self.descriptions[0].members)
        pool.exchange.tables = {0: (table,)}
        self._columns = Columns(self._spec, table)
        self._order_bytes = self._columns.orders.data
        self.infos = InfoReader(self._columns)

    def check_usable(self) -> None:
        if os.getpid() != self.pool.pid:
            raise SamplerError("The vector env belongs to the process that made it.")
        self.pool.check_open()

    def __enter__(self) -> None:
        if self.pool.closed or os.getpid() != self.pool.pid:
            self.check_usable()
        if self.interrupted:
            self.pool.begin()
            self._moving, self._resets, self._queued, self.ready = {}, {}, {}, []
            self._taken = None
            self._columns.orders[:] = 0
            self.infos.forget()
            self._states[:] = _AFTER_INTERRUPT[self._states]
        self.interrupted = True

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.pool.cancel()
            return
        # No signal handler runs between these lines, since they call nothing.
        if self._taken is not None:
            self._states[self._taken.rows] = self._columns.outcomes[self._taken.rows]
        self._taken, self.interrupted = None, False

    def ended(self) -> list[int]:
        """The envs that have not been reset since the caller got their episodes' last steps."""
        states = self._states & STATE
        envs: list[int] = np.flatnonzero(
            (states == State.ENDED) | (states == State.ENDED_AND_RESTARTED)
        ).tolist()
        return envs

    def unreceived(self, chosen: Chosen) -> list[int]:
        """Those of these envs that have been asked to move, and whose results were not taken."""
        states = self._state_bytes
        return [env for env in chosen.envs if states[env] >= ASKED]

    def freeze_actions(self, chosen: Chosen, actions: Array | Sequence[Any]) -> Actions:
        """Before the ``with`` block, so that actions that cannot be sent cost no episode."""
        if isinstance(actions, np.ndarray) and (code := self._columns.code_of(actions)):
            return Actions(code, actions)
        by_env = dict(zip(chosen.envs, actions, strict=True))
        payloads = {
            worker: freeze({env: by_env[env] for env in envs}, "the actions")
            for worker, envs in chosen.by_worker.items()
        }
        return Actions(0, payloads)

    def step(self, chosen: Chosen, actions: Actions) -> None:
        """Start a step of envs whose last results have been taken, or queue it for busy workers."""
        (code, values), index, columns = actions, chosen.rows, self._columns
        states, orders = self._state_bytes, self._order_bytes
        for run in chosen.runs:
            states[run] = states[run].translate(_WITH_ASKED)
        if code:
            columns.actions(code)[index] = values
        all_serve = len(self.pool.serving) == len(self._envs_of)
        if (
            code
            and all_serve
            and not columns.objects
            and self._moving.keys().isdisjoint(chosen.by_worker)
        ):
            for run in chosen.runs:  # nobody needs a letter, so all start at once
                orders[run] = states[run]
            self._moving.update(chosen.by_worker)
            self._exchange.give(0, chosen.by_worker, code)
            return
        for worker, envs in chosen.by_worker.items():
            self._queue(worker, _Turn(list(envs), code, [] if code else [values[worker]], {}))

    def step_interrupted(self, envs: Sequence[int]) -> None:
        """Start a step of envs that had been asked to move in a block that raised.

        They need no actions, because each is either truncated or reset.
        """
        chosen = self.choose(tuple(envs))
        self._states[chosen.rows] |= ASKED
        for worker, own in chosen.by_worker.items():
            self._queue(worker, _Turn(list(own), 0, [], {}))

    def reset(self, seeds: Mapping[int, int | None], keywords: Mapping[int, Payload]) -> None:
        """Start to reset the envs that are the keys of ``seeds``, dropping all untaken results.

        Args:
            keywords: For each of them, a payload of the reset's other keywords.
        """
        self._queued.clear()
        self.finish()
        self.ready = []
        self.infos.forget()
        self._columns.outcomes[:], self._columns.layouts[:] = self._states, 0  # for the others
        self.reset_some(seeds, keywords)

    def reset_some(self, seeds: Mapping[int, int | None], keywords: Mapping[int, Payload]) -> None:
        """The same for envs whose results have been taken, while the others go on."""
        chosen = self.choose(tuple(seeds))
        self._states[chosen.rows] |= ASKED
        for worker, envs in chosen.by_worker.items():
            self._queue(
                worker, _Turn(envs, 0, [], {env: (seeds[env], keywords[env]) for env in envs})
            )

    def _queue(self, worker: int, turn: _Turn) -> None:
        if worker not in self._moving:
            self._start(worker, turn)
            return
        queued = self._queued.setdefault(worker, deque())
        if queued and queued[-1].code == turn.code and not (turn.resets or queued[-1].resets):
            queued[-1].envs.extend(turn.envs)
            queued[-1].actions.extend(turn.actions)
        else:
            queued.append(turn)

    def _start(self, worker: int, turn: _Turn) -> None:
        pool, columns, envs = self.pool, self._columns, turn.envs
        if worker not in pool.serving:
            if pool.was_rebuilt(worker):
                own = slice(self._envs_of[worker].start, self._envs_of[worker].stop)
                self._states[own] = _AFTER_RESTART[self._states[own]]
                columns.outcomes[own] = _AFTER_RESTART[
                    columns.outcomes[own]
                ]  # if still to be taken
            pool.serve(worker)
        columns.orders[envs] = self._states[envs]
        self._moving[worker] = envs
        self._resets.update(turn.resets)
        shown = {
            env: [
                columns.observations[field][self._states[env] & BUFFER, env]
                for field in columns.objects
            ]
            for env in (envs if columns.objects else ())
            if self._states[env] & STATE in (State.INTERRUPTED, State.RESTARTED)
        }
        if turn.actions or turn.resets or shown:
            self._exchange.send(0, worker, Request(turn.actions, turn.resets, shown), turn.code)
        else:
            self._exchange.give(0, [worker], turn.code)

    def finish(self, timeout: float | None = None) -> bool:
        """Wait until every env that was asked to has moved. False if ``timeout`` passed first."""
        if timeout is not None:
            return wait_until(lambda: not self._moving, self._poll, timeout)
        while self._moving:
            self._poll()
        return True

    def wait_for(self, count: int, timeout: float | None = None) -> bool:
        """Wait until that many envs are ready. False if ``timeout`` seconds passed first."""
        if self._queued:  # a worker that has finished may have more to do
            self._poll(0)
        if timeout is not None:
            return wait_until(lambda: len(self.ready) >= count, self._poll_for_any, timeout)
        while len(self.ready) < count:
            self._poll(None, for_any=True)
        return True

    def _poll_for_any(self, timeout: float | None) -> None:
        self._poll(timeout, for_any=True)

    def _poll(self, timeout: float | None = None, for_any: bool = False) -> None:
        exchange, moving = self._exchange, self._moving
        bell = exchange.any_turn if for_any or self._queued else exchange.all_turns[0]
        for worker, _ in self.pool.poll(timeout, bell):  # a worker that serves replies only if lost
            if (envs := moving.get(worker)) is not None:
                self._suspects[worker] = set(envs)
                resets = {env: self._resets[env] for env in envs if env in self._resets}
                self._start(worker, _Turn(envs, 0, [], resets))  # no env of its will need an action
        words, mail = exchange.words[0], exchange.mail[0]
        has_more_to_do = bool(mail or self._resets or self._queued or self.pool.failures.in_a_row)
        for worker in [*moving]:
            if words[worker] > IDLE:
                words[worker], envs = IDLE, moving.pop(worker)
                self.ready += envs
                if has_more_to_do:
                    self._end_turn(worker, envs, mail.pop(worker, None))

    def _end_turn(self, worker: int, envs: list[int], letter: object) -> None:
        columns = self._columns
        if isinstance(letter, Leftovers):
            self.infos.receive(letter)
            for env, values in letter.observations.items():
                for field, value in zip(columns.objects, values, strict=True):
                    columns.observations[field][columns.outcomes[env] & BUFFER, env] = value
        resets = [self._resets.pop(env) for env in envs if env in self._resets]
        if worker in self.pool.failures.in_a_row and not resets:
            # Only its own steps clear an env, or one that always crashes would be rebuilt for ever.
            stepped = {env for env in envs if self._state_bytes[env] & STATE == State.RUNNING}
            self._suspects[worker] = self._suspects.get(worker, set()) - stepped
            if stepped and not self._suspects[worker]:
                self.pool.failures.succeeded([worker])
        if queued := self._queued.get(worker):
            turn = queued.popleft()
            if not queued:
                del self._queued[worker]
            self._start(worker, turn)

    def take_ready(self, count: int) -> tuple[Chosen, Results]:
        """The envs that have been ready for longest, and their results."""
        chosen = self.choose(tuple(self.ready[:count]))
        del self.ready[:count]
        return chosen, self._take(chosen, copied=True)

    def take(self, chosen: Chosen) -> Results:
        """Wait for these envs, which have been asked to move. Others stay ready."""
        wanted = set(chosen.envs)
        while not wanted.issubset(self.ready):
            self._poll(None, for_any=True)
        self.ready = [env for env in self.ready if env not in wanted]
        return self._take(chosen, copied=True)

    def take_all(self, *, copied: bool = True) -> Results:
        """After ``finish``: a row for every env. Without ``copied``, observations may be views."""
        self.ready = []
        return self._take(self.everybody, copied=copied)

    def _take(self, chosen: Chosen, *, copied: bool) -> Results:
        columns, index, self._taken = self._columns, chosen.rows, chosen
        buffers = columns.outcomes[index].tobytes().translate(_BUFFER_OF)
        if type(index) is slice and buffers.count(buffers[0]) == len(buffers):
            arrays = []
            for array in columns.observations:
                arrays.append(
                    array[buffers[0], index].copy() if copied else array[buffers[0], index]
                )
        else:
            arrays = [array[list(buffers), chosen.envs] for array in columns.observations]
        return Results(
            self._with_objects(arrays) if columns.objects else columns.fields.nest(arrays),
            columns.rewards[index].copy(),
            columns.terminations[index].copy(),
            columns.truncations[index].copy(),
        )

    def _with_objects(self, arrays: list[Array]) -> Nest:
        """gymnasium batches Text, Sequence, Graph and OneOf values in its own way."""
        space, fields, n = self._spec.observation_space, self._columns.fields, len(arrays[0])
        rows = copy.deepcopy([fields.row(arrays, row) for row in range(n)])
        empty: Any = create_empty_array(space, n, np.zeros)
        return concatenate(space, rows, empty)

    def close(self) -> None:
        self.pool.close()
        self._finalizer.detach()
