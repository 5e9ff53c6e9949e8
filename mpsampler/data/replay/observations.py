"""Where a replay buffer keeps its observations, each one once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array, Nest, leaves, map_nest, take
from mpsampler.data.replay.frames import Stack, pack, unpack

_BYTES_OBJECT = 48  # what Python and the allocator add to a frame


class Observations:
    """The observation before each step, in that step's slot, and the *ends*.

    An end is an observation that no stored step starts from: the last of an episode, or of a
    fragment that has not been continued. A *place* is a slot, or ``~row`` for a row of the ends.
    There are rows for the worst case, but the system gives memory only to those that get used.

    Args:
        example: Observations with no rows.
        stacks: For each of its arrays, how that is cut into frames, or None.
    """

    def __init__(self, example: Nest, stacks: Sequence[Stack | None]) -> None:
        self.example, self._stacks = example, stacks
        self._free: list[int] = []
        self._n_ends = 0

    @classmethod
    def like(cls, batch: EpisodeBatch) -> "Observations":
        """For such batches. The first step shows which arrays are overlapping stacks of frames."""
        row = int(batch.lengths[0] > 1)
        following = batch.observations if row else batch.last_observations
        stacks: list[Stack | None] = []
        map_nest(
            lambda old, new: stacks.append(Stack.seen_in(old[0, ...], new[row, ...])),
            batch.observations,
            following,
        )
        return cls(without_rows(batch.observations), stacks)

    @property
    def bytes_per_step(self) -> int:
        return sum(
            row_bytes(array) if own is None else own.frame_bytes + _BYTES_OBJECT + 16 * own.shape[0]
            for array, own in zip(leaves(self.example), self._stacks, strict=True)
        )

    def allocate(self, capacity: int) -> None:
        self._steps, self._ends = (
            [
                np.empty((capacity, *array.shape[1:]), array.dtype)
                if stack is None
                else np.empty((capacity, stack.shape[0]), object)
                for array, stack in zip(leaves(self.example), self._stacks, strict=True)
            ]
            for _ in range(2)
        )

    def new_ends(self, count: int) -> Array:
        """The places of that many unused ends."""
        if (missing := count - len(self._free)) > 0:
            self._free += range(self._n_ends, self._n_ends + missing)
            self._n_ends += missing
        rows = self._free[-count:]
        del self._free[-count:]
        return ~np.array(rows)

    def release(self, places: Array) -> None:
        """Let go of the ends among these places."""
        if len(rows := ~places[places < 0]):
            self._free += rows.tolist()
            for ends in self._ends:
                if ends.dtype.hasobject:
                    ends[rows] = None

    def write(self, batch: EpisodeBatch, slots: Array, places: Array, earlier: Array) -> None:
        """Store the observations in ``slots``, and the last ones in the ends at ``places``.

        Args:
            earlier: For each entry, the end at which its episode was cut before, or else 0.
        """
        given = map(self._arrays, (batch.observations, batch.last_observations))
        for values, lasts, stack, steps, ends in zip(
            *given, self._stacks, self._steps, self._ends, strict=True
        ):
            if stack is None:
                steps[slots], ends[~places] = values, lasts
                continue
            end = 0
            for entry, length in enumerate(batch.lengths.tolist()):
                own = slice(end, end := end + length)
                before = ends[~earlier[entry]] if earlier[entry] else None
                rows = stack.split(values[own], lasts[entry], before)
                steps[slots[own]], ends[~places[entry]] = rows[:-1], rows[-1]

    def read(self, slots: Array, places: Array) -> tuple[Nest, Nest]:
        """The observations in ``slots``, and those at ``places``, which has the same shape.

        The two are halves of one block. glibc gives two large blocks that are freed together back
        to the system, and faulting them in again takes three times as long as filling them.
        """
        arrays = []
        both = np.concatenate([slots, places], axis=None)
        at_ends = (both < 0).nonzero()[0]
        for stack, steps, ends in zip(self._stacks, self._steps, self._ends, strict=True):
            rows = steps.take(both, axis=0, mode="clip")
            if len(at_ends):
                rows[at_ends] = ends.take(~both[at_ends], axis=0)
            values = rows if stack is None else stack.join(rows)
            arrays.append(values.reshape(2, *slots.shape, *values.shape[1:]))
        if type(self.example) is np.ndarray:
            return arrays[0][0], arrays[0][1]
        remaining = iter(arrays)
        pairs = map_nest(lambda _: next(remaining), self.example)
        return take(pairs, 0), take(pairs, 1)

    def are_equal(self, slots: Array, places: Array) -> Array:
        """Whether the observation in each slot is the same as the end at each place."""
        equal = np.ones(len(slots), bool)
        for stack, steps, ends in zip(self._stacks, self._steps, self._ends, strict=True):
            ours, theirs = steps.take(slots, axis=0), ends.take(~places, axis=0)
            if stack is None and steps.dtype.hasobject:
                equal &= [data_equivalence(*pair, True) for pair in zip(ours, theirs, strict=True)]
            else:
                equal &= (ours == theirs).reshape(len(slots), -1).all(axis=1)
        return equal

    def state_dict(self, slots: Array, places: Array) -> dict[str, object]:
        """Each array has the rows of ``slots``, and then those of the ends at ``places``."""
        arrays: list[Array | dict[str, Array]] = []
        for stack, steps, ends in zip(self._stacks, self._steps, self._ends, strict=True):
            rows = np.concatenate([steps[slots], ends[~places]])
            arrays.append(rows if stack is None else pack(rows))
        stacks = [stack and tuple(stack) for stack in self._stacks]
        return {"example": self.example, "stacks": stacks, "arrays": arrays}

    @classmethod
    def like_state(cls, state: Mapping[str, Any]) -> "Observations":
        return cls(state["example"], [own and Stack(*own) for own in state["stacks"]])

    def load(self, state: Mapping[str, Any], rows: Array, places: Array) -> None:
        """Put those rows of a ``state_dict`` in those places."""
        at_ends = places < 0
        for saved, stack, steps, ends in zip(
            state["arrays"], self._stacks, self._steps, self._ends, strict=True
        ):
            values = saved if stack is None else unpack(saved)
            steps[places[~at_ends]] = values[rows[~at_ends]]
            ends[~places[at_ends]] = values[rows[at_ends]]

    def _arrays(self, observations: Nest) -> list[Array]:
        """In the example's order, whatever that of a dict's keys."""
        return list(leaves(map_nest(lambda _, array: array, self.example, observations)))


def without_rows(nest: Nest) -> Nest:
    return map_nest(np.copy, take(nest, slice(0)))


def row_bytes(nest: Nest) -> int:
    return sum(array.itemsize * int(np.prod(array.shape[1:])) for array in leaves(nest))
