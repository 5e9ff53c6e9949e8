"""The arrays that hold a space's values, and the checks on what is put in them."""

import copy
import math
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from mpsampler.data.nest import Array, Nest
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.ipc.signals import raised_by_signal_handler

OBJECT = np.dtype(object)


class DataError(ValueError):
    """An env or a policy returned something that cannot be stored truthfully."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


def to_numpy(value: Any) -> Any:
    """Turn a torch tensor into an array, which may share its memory. Other values pass.

    numpy has no bfloat16, so torch's and JAX's become float32, which holds every value.
    """
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        if str(value.dtype) == "torch.bfloat16":
            value = value.float()
        return value.numpy(force=True)
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.name == "bfloat16":
        return np.asarray(value, np.float32)
    return value


def object_array(values: Sequence[object] | Array) -> Array:
    """A one-dimensional array of the values themselves, whatever their shapes."""
    return np.fromiter(values, OBJECT, len(values))


def own_copy(value: Any) -> Any:
    """A deep copy. Text that numpy has passed on, as its ``choice`` does, is a ``str`` again."""
    if type(value) is str:
        return value
    return value.item() if type(value) in (np.str_, np.bytes_) else copy.deepcopy(value)


class Field(NamedTuple):
    """One array of a step. Text, Sequence, Graph and OneOf values have dtype ``object``."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, n: int) -> Array:
        return np.empty((n, *self.shape), self.dtype)

    def one(self, value: object) -> Nest:
        """Check one env's value, and return what to assign to its row."""
        if self.dtype.hasobject:
            return own_copy(value)
        array = value if type(value) is np.ndarray else self._as_array(value)
        if array.shape != self.shape:
            raise DataError(
                f"{self.name} has shape {array.shape}, but its space has {self.shape}. "
                "Fix the space or the value that is returned."
            )
        return array if array.dtype == self.dtype else self._cast(array, batched=False)

    def many(self, values: Any, n: int) -> Array:
        """Check the values of ``n`` envs, and return them in a new array."""
        if self.dtype.hasobject:
            if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != n:
                raise DataError(f"{self.name} must be {n} values, not {reprlib.repr(values)}.")
            return object_array(list(map(own_copy, values)))
        array = values if type(values) is np.ndarray else self._as_array(values)
        if array.shape != (n, *self.shape):
            raise DataError(
                f"the batch of {self.name} has shape {array.shape}, but {(n, *self.shape)} was "
                f"expected: one row for each of {n} envs, in its space's shape {self.shape}."
            )
        return array.copy() if array.dtype == self.dtype else self._cast(array, batched=True)

    def _as_array(self, value: object) -> Array:
        try:
            if type(value) is list and value and hasattr(value[0], "detach"):
                value = list(map(to_numpy, value))
            return np.asarray(to_numpy(value))
        except ValueError as error:
            if raised_by_signal_handler(error):
                raise
            raise DataError(f"{self.name} is not an array of shape {self.shape}: {error}") from None

    def _cast(self, array: Array, *, batched: bool) -> Array:
        """Change the dtype. Only floats may be rounded, and only to other floats."""
        if array.dtype.hasobject:
            array = self._as_array(array.tolist())
        elif array.dtype.kind == "V":
            array = to_numpy(array)
        if array.dtype.kind not in "biuf":
            raise DataError(
                f"{self.name} is {reprlib.repr(array.tolist())}, but numbers of dtype "
                f"{self.dtype} were expected."
            )
        if array.dtype.kind == self.dtype.kind and array.itemsize <= self.dtype.itemsize:
            return array.astype(self.dtype, order="C")
        if array.dtype.kind == self.dtype.kind == "f":
            try:
                with np.errstate(over="raise", under="ignore", invalid="ignore"):
                    return array.astype(self.dtype, order="C")
            except FloatingPointError:
                pass  # find the value below
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype, order="C")
            if array.dtype.kind == self.dtype.kind == "f":
                changed = np.isinf(result) > np.isinf(array)
            else:
                # Either test alone misses a case: int64 and float compare after rounding,
                # and -1 comes back from an unsigned type as -1.
                changed = (result != array) | (result.astype(array.dtype) != array)
        if np.count_nonzero(changed):
            where = tuple(np.argwhere(changed)[0])
            raise DataError(
                f"{self.name} holds {array[where]}, which would become {result[where]} in its "
                f"space's dtype {self.dtype}. Fix the space or the value that is returned.",
                int(where[0]) if batched else None,
            )
        return result


REWARD = Field("reward", (), np.dtype(np.float64))


_SCALARS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})


def check_finite(name: str, array: Array, rows: Sequence[int] | None = None) -> None:
    """Check the values of these rows, or of all."""
    if array.dtype.kind != "f":
        return
    chosen = array if rows is None else array.take(rows, 0)
    if not np.isfinite(chosen).all():
        where = tuple(np.argwhere(~np.isfinite(chosen))[0])
        raise DataError(
            f"{name} holds {chosen[where]}, but check_finite=True expects finite numbers.",
            int(where[0]) if rows is None else rows[where[0]],
        )


def as_reward(value: Any) -> float:
    if type(value) in _SCALARS:
        return float(value)
    array = np.asarray(to_numpy(value))
    if array.size != 1:
        raise DataError(f"reward has shape {array.shape}, but a single number was expected.")
    return float(REWARD.one(array.reshape(())))


def as_flag(name: str, value: object) -> bool:
    """``terminated`` or ``truncated`` as a bool. Its truth would not do: ``[False]`` is true."""
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | float) or hasattr(value, "__array__"):
        array = np.asarray(to_numpy(value))
        if array.size == 1 and array.dtype.kind in "biuf" and not np.isnan(array).any():
            return bool(array.item())
    raise DataError(
        f"{name} is {reprlib.repr(value)}, but a single bool was expected. An env with several "
        'agents must be a PettingZoo env, or return dicts with the key "__all__".'
    )


def as_flags(name: str, values: Any, n: int) -> Array:
    """A vector env's ``terminated`` or ``truncated`` as ``n`` bools."""
    if type(values) is np.ndarray and values.shape == (n,) and values.dtype.kind == "b":
        return values
    values = to_numpy(values)
    if not isinstance(values, list | tuple) and np.ndim(values) == 0:
        return np.full(n, as_flag(name, values))
    if len(values) != n:
        raise DataError(f"{name} has {len(values)} values, but there are {n} envs.")
    return np.array([as_flag(name, value) for value in values])


class Fields:
    """Converts between a space's nested values and a flat list with one item per field."""

    #: Whether ``write`` takes a dict with more keys than its space has.
    drops_extra_keys = False

    def __init__(self, space: AnySpace, name: str) -> None:
        self._name = name
        self._tree = _tree(space, name)
        self.flat: list[Field] = list(_flatten(self._tree, self._tree, name))
        #: The only field, unless the space is a Dict or a Tuple.
        self.single = self._tree if isinstance(self._tree, Field) else None

    def empty(self, n: int) -> list[Array]:
        if field := self.single:
            return [np.empty((n, *field.shape), field.dtype)]
        return [field.empty(n) for field in self.flat]

    def write(self, arrays: list[Array], row: int, value: Nest) -> None:
        """Check one env's value and copy it into a row of ``arrays``."""
        if self.single:
            arrays[0][row] = self.single.one(value)
            return
        items = _flatten(self._tree, value, self._name, self.drops_extra_keys)
        for field, array, item in zip(self.flat, arrays, items, strict=True):
            array[row] = field.one(item)

    def many(self, values: Nest, n: int) -> list[Array]:
        """Check a nest that holds ``n`` envs' values, and copy it into new arrays."""
        if field := self.single:
            plain = type(values) is np.ndarray and values.dtype is field.dtype is not OBJECT
            if plain and values.shape == (n, *field.shape):
                return [values.copy()]
            return [field.many(values, n)]
        if isinstance(values, list) and len(values) == n:
            arrays = self.empty(n)
            for row, value in enumerate(values):
                self.write(arrays, row, value)
            return arrays
        items = _flatten(self._tree, values, self._name)
        return [field.many(item, n) for field, item in zip(self.flat, items, strict=True)]

    def nest(self, items: Sequence[object]) -> Nest:
        """Put one item per field into the space's dicts and tuples."""
        return items[0] if self.single else _fill(self._tree, iter(items))

    def row(self, arrays: Sequence[Array], row: int) -> Nest:
        return self.nest([array[row] for array in arrays])

    def check_finite(self, arrays: Sequence[Array], rows: Sequence[int] | None = None) -> None:
        for field, array in zip(self.flat, arrays, strict=True):
            check_finite(field.name, array, rows)


class StepFields:
    """The columns of a step, in order: the observation's fields, the action's, the reward."""

    def __init__(self, spec: EnvSpec) -> None:
        self.observation = Fields(spec.observation_space, "observation")
        self.action = Fields(spec.action_space, "action")
        self.columns = [*self.observation.flat, *self.action.flat, REWARD]
        self.nbytes = sum(field.nbytes for field in self.columns)

    def describe(self) -> str:
        return ", ".join(f"{f.name} {f.dtype}{list(f.shape)}" for f in self.columns[:-1])


def duplicate(array: Array) -> Array:
    """A copy that shares nothing with ``array``, not even the objects in it."""
    return copy.deepcopy(array) if array.dtype.hasobject else array.copy()


def _tree(space: AnySpace, name: str) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _tree(item, _child(name, key)) for key, item in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_tree(item, _child(name, i)) for i, item in enumerate(space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Field(name, tuple(map(int, space.shape or ())), _canonical(space.dtype))
    return Field(name, (), OBJECT)


def _canonical(dtype: DTypeLike | None) -> np.dtype[np.generic]:
    """numpy's own object for a dtype. An unpickled one is equal to it, but fails an ``is`` test."""
    canonical: np.dtype[np.generic] = np.dtype(np.dtype(dtype).name)
    return canonical


def _child(name: str, key: Hashable) -> str:
    return f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key}]"


def _flatten(tree: Nest, value: Nest, name: str, extra_keys: bool = False) -> Iterator[Nest]:
    if isinstance(tree, Field):
        yield value
        return
    if isinstance(tree, dict):
        if not isinstance(value, Mapping) or not (
            value.keys() >= tree.keys() if extra_keys else value.keys() == tree.keys()
        ):
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value)
            raise DataError(f"{name} has {found}, but its space has the keys {list(tree)}.")
        branches: Iterable[tuple[Hashable, Nest]] = tree.items()
    else:
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        if not (is_array or isinstance(value, tuple | list)) or len(value) != len(tree):
            raise DataError(
                f"{name} is {reprlib.repr(value)}, but its space is a tuple of {len(tree)}."
            )
        branches = enumerate(tree)
    for key, branch in branches:
        if isinstance(branch, Field):
            yield value[key]
        else:
            yield from _flatten(branch, value[key], _child(name, key), extra_keys)


def _fill(tree: Nest, items: Iterator[object]) -> Nest:
    if isinstance(tree, Field):
        return next(items)
    if isinstance(tree, dict):
        return {key: _fill(branch, items) for key, branch in tree.items()}
    return tuple(_fill(branch, items) for branch in tree)
