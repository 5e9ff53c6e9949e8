"""The arrays that a vector env shares with its workers."""

import math
from typing import Any

import numpy as np

from mpsampler.data.fields import REWARD, Field, Fields
from mpsampler.data.infos import TYPE_CODES
from mpsampler.data.layout import Layout, Rows
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.memory.segments import Segment

#: The bits of an env's order: which buffer to write, and whether to reset in place of a step.
BUFFER, RESET = 1, 2

_BYTE = np.dtype(np.uint8)
_WIDEST = 8  # actions keep the dtype that the caller gave them, up to this many bytes
# A worker's mailbox is its envs' rows of this.
_MAIL = Field("mail", (2048,), _BYTE)


def shared_layout(spec: EnvSpec) -> Layout:
    observation = Fields(spec.observation_space, "observation").flat
    action = Field("action", (_WIDEST * math.prod(spec.action_space.shape or ()),), _BYTE)
    return Layout([*observation, *observation, REWARD, Field("order", (), _BYTE), action, _MAIL])


class SharedArrays:
    """Some envs' rows of them.

    Attributes:
        observations: Two buffers, which are written in turn. Each has an array for each field.
        orders: What each env is to do in a step whose actions are here too.
    """

    def __init__(self, spec: EnvSpec, segment: Segment, rows: Rows) -> None:
        columns = shared_layout(spec).columns(segment.memory, rows)
        *both, self.rewards, orders, self._bytes, self._mail = columns
        self.observations = both[: len(both) // 2], both[len(both) // 2 :]
        self.orders = orders.data
        self._shape = spec.action_space.shape
        self._actions: dict[str, Array] = {}

    def put_actions(self, actions: object, rows: Any = ...) -> str | None:
        """Returns the type code to read them with, or None if they cannot be shared."""
        if type(actions) is not np.ndarray or actions.shape[1:] != self._shape:
            return None
        code: str = actions.dtype.char
        if code not in TYPE_CODES or not actions.dtype.isnative:
            return None
        (self._actions[code] if code in self._actions else self.actions(code))[rows] = actions
        return code

    def mailbox(self, rows: range) -> memoryview:
        """The memory of the one whose worker has these rows."""
        return self._mail[rows.start : rows.stop].ravel().data

    def actions(self, dtype: str) -> Array:
        if dtype not in self._actions:
            rows = self._bytes.view(dtype)[:, : self._bytes.shape[1] // _WIDEST]
            self._actions[dtype] = rows.reshape(len(rows), *(self._shape or ()))
        return self._actions[dtype]
