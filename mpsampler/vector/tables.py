"""What a vector env and its workers share, and the letters for what cannot be shared."""

import enum
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.columns import TYPE_CODES
from mpsampler.data.fields import REWARD, Field, Fields
from mpsampler.data.layout import Table
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.memory.payload import Payload
from mpsampler.vector.records import RECORD_BYTES, RecordLayout


class State(enum.IntEnum):
    """What an env's next step has to do. It shares a byte with ``BUFFER`` and ``ASKED``."""

    #: Step it.
    RUNNING = 0
    #: Reset it: the caller has been told that its episode is over.
    ENDED = 2
    #: Truncate its episode, because it has moved in a call that raised.
    INTERRUPTED = 4
    #: Truncate its episode, because its worker has been rebuilt.
    RESTARTED = 6
    #: Reset it, and say that its worker has been rebuilt.
    ENDED_AND_RESTARTED = 8


#: Which of the two buffers has the observation that the caller got last. Workers write the other,
#: so one that dies in the middle of a step spoils nothing.
BUFFER = 1
#: Set from the moment that an env is asked to move, until the caller has what came of it.
ASKED = 16
STATE = ASKED - 1 - BUFFER

#: An env's records. The last two are for an episode that ends and is reset in the same step.
INFO, FINAL_INFO, FINAL_OBSERVATION = SLOTS = range(3)

_BYTE, _FLAG, _LAYOUT_ID = np.dtype(np.uint8), np.dtype(bool), np.dtype(np.int64)
_WIDEST = 8  # actions keep the dtype that the caller gave them, up to this many bytes


class Chosen(NamedTuple):
    """Some envs, in order. ``rows`` picks them from an array, as do all of ``runs`` together."""

    envs: list[int]
    rows: slice | Array
    runs: list[slice]
    by_worker: dict[int, list[int]]


def choose(worker_of: list[int], envs: tuple[int, ...]) -> Chosen:
    if len(set(envs)) < len(envs) or not all(0 <= env < len(worker_of) for env in envs):
        last = len(worker_of) - 1
        raise ValueError(f"The envs must be different numbers from 0 to {last}, not {list(envs)}.")
    by_worker: dict[int, list[int]] = {}
    for env in envs:
        by_worker.setdefault(worker_of[env], []).append(env)
    if envs and envs == tuple(range(envs[0], envs[-1] + 1)):
        rows = slice(envs[0], envs[-1] + 1)
        return Chosen(list(envs), rows, [rows], by_worker)
    return Chosen(list(envs), np.array(envs, np.intp), [slice(e, e + 1) for e in envs], by_worker)


class Run(NamedTuple):
    """Neighbouring rows that move in a turn, and the bytes that their columns start it with."""

    rows: slice
    zeros: bytes
    #: They are running, and their observations are in the other buffer, unless an episode ends.
    outcomes: bytes
    layout_bytes: slice
    no_layouts: bytes


class Orders(NamedTuple):
    """The rows that are to move: all of them, those that need an action, by order, and in runs."""

    moving: list[int]
    stepping: list[int]
    by_order: dict[int, list[int]]
    runs: list[Run]


@functools.lru_cache(256)
def read_orders(orders: bytes) -> Orders:
    """Nothing in the result may be changed."""
    moving = [row for row, order in enumerate(orders) if order]
    by_order: dict[int, list[int]] = {}
    for row in moving:
        by_order.setdefault(orders[row], []).append(row)
    runs, stop, width = [], 0, len(SLOTS) * _LAYOUT_ID.itemsize
    for moves, group in itertools.groupby(orders, bool):
        outcomes = bytes(State.RUNNING | ~order & BUFFER for order in group)
        start, stop = stop, stop + (n := len(outcomes))
        if moves:  # the caller may not have taken the others' results yet
            layouts = slice(start * width, stop * width)
            runs.append(Run(slice(start, stop), bytes(n), outcomes, layouts, bytes(n * width)))
    stepping = [row for row in moving if orders[row] & STATE == State.RUNNING]
    return Orders(moving, stepping, by_order, runs)


class Request(NamedTuple):
    """The caller's letter. All of it is by env.

    Attributes:
        actions: Payloads of actions by env, for those that are no array of numbers.
        resets: The seed, and a payload of the other keywords, of each reset that was asked for.
        shown: The fields that are objects of an observation at which an episode is truncated.
    """

    actions: list[Payload]
    resets: dict[int, tuple[int | None, Payload]]
    shown: dict[int, list[Any]]


class Leftovers(NamedTuple):
    """A worker's letter.

    Attributes:
        layouts: Those of its records' layouts that the caller has not been told of.
        values: By env and slot, the items that are not in the record.
        observations: By env, the fields of its observation that are objects.
    """

    layouts: list[RecordLayout]
    values: dict[tuple[int, int], dict[Any, Any]]
    observations: dict[int, list[Any]]


def create_table(spec: EnvSpec, bounds: list[int]) -> Table:
    observation = [f for f in Fields(spec.observation_space, "").flat if not f.dtype.hasobject]
    action_bytes = _WIDEST * math.prod(spec.action_space.shape or ())
    fields = [
        *observation,
        *observation,
        Field("action", (action_bytes,), _BYTE),
        Field("order", (), _BYTE),
        Field("outcome", (), _BYTE),
        REWARD,
        Field("terminated", (), _FLAG),
        Field("truncated", (), _FLAG),
        Field("layout", (len(SLOTS),), _LAYOUT_ID),
        Field("record", (len(SLOTS), RECORD_BYTES), _BYTE),
    ]
    return Table.create(fields, bounds)


class Columns:
    """One worker's rows of the table, or all of them.

    Attributes:
        observations: For each field, an array by buffer and env. Those of objects are not shared.
        objects: The places of those among the fields.
        orders: The state of each env that is to move in its worker's turn, and otherwise 0.
        outcomes: Each env's state once the caller has its results.
        layouts: For each of an env's records, the id of its layout, or 0 if it is empty.
    """

    def __init__(self, spec: EnvSpec, table: Table, worker: int | None = None) -> None:
        *buffers, actions, orders, outcomes, rewards, terminated, truncated, layouts, records = (
            table.columns(worker)
        )
        self._action_bytes, self.orders, self.outcomes = actions, orders, outcomes
        self.rewards, self.terminations, self.truncations = rewards, terminated, truncated
        self.layouts, self.records = layouts, records
        self.fields = Fields(spec.observation_space, "observation")
        pairs = map(_stacked, buffers[: len(buffers) // 2], buffers[len(buffers) // 2 :])
        self.observations = [
            np.empty((2, len(orders)), object) if field.dtype.hasobject else next(pairs)
            for field in self.fields.flat
        ]
        self.objects = [i for i, field in enumerate(self.fields.flat) if field.dtype.hasobject]
        self._action_shape = spec.action_space.shape
        self._actions: dict[int, Array] = {}

    def code_of(self, actions: Array) -> int:
        """The number for ``actions`` below, or 0 if these actions cannot be shared."""
        if type(actions) is not np.ndarray or actions.shape[1:] != self._action_shape:
            return 0
        return TYPE_CODES.find(actions.dtype.char) + 1 if actions.dtype.isnative else 0

    def actions(self, code: int) -> Array:
        if code not in self._actions:
            width = self._action_bytes.shape[1] // _WIDEST
            rows = self._action_bytes.view(TYPE_CODES[code - 1])[:, :width]
            self._actions[code] = rows.reshape(len(rows), *(self._action_shape or ()))
        return self._actions[code]


def _stacked(first: Array, second: Array) -> Array:
    """A view of two arrays of one segment, as one with a new first axis."""
    strides = second.ctypes.data - first.ctypes.data, *first.strides
    return np.lib.stride_tricks.as_strided(first, (2, *first.shape), strides).view(first.dtype)
