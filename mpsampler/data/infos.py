"""Info dicts as one array per key, with nothing lost or rounded."""

import copy
import enum
import gc
import itertools
import sys
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mpsampler.data.columns import NUMBERS, NUMERIC_KINDS, as_objects, column, join
from mpsampler.data.fields import OBJECT, DataError, object_array, own_copy, to_numpy
from mpsampler.data.nest import Array

#: What an env or a policy reports beside a step. Its keys are the user's, and usually text.
Info: TypeAlias = Mapping[Any, object]
#: The infos of many steps, as an array for each key.
Infos: TypeAlias = dict[Any, Array]
#: For each key of a vector env's info, its values, and its mask if it has one.
Unbatched: TypeAlias = dict[Hashable, tuple[Array, Array | None]]

IMMUTABLE = NUMBERS | {str, bytes, type(None)}
_SHARED = (type, types.NoneType, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class _Key(enum.Enum):
    #: In place of an info's key: each value is the whole info of its step.
    WHOLE = enum.auto()


def mask_key(key: Hashable) -> str:
    return f"_{key}"


def mask_of(infos: Info, key: Hashable) -> Array | None:
    """Which rows have ``key``; None if all do.

    A mask has no mask. So flags under ``"_" + key`` that do have one are an env's own info.
    """
    return None if _mask(infos, mask_key(key)) is not None else _mask(infos, key)


def with_own_flags_marked(infos: Infos, own_keys: Iterable[Hashable]) -> Infos:
    """Add a mask to those of the env's ``own_keys`` that would hide rows if taken for one."""
    own_keys = set(own_keys)
    for key in own_keys:
        flags = mask_of(infos, key) if mask_key(key) in own_keys else None
        if flags is not None and not flags.all():
            infos[mask_key(mask_key(key))] = np.ones(len(flags), bool)
    return infos


class InfoLog:
    """Collects infos by position, copying each at once, and turns them into arrays."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Hashable, ...], tuple[list[int], list[object]]] = {}
        self._blocks: dict[Hashable, tuple[list[int], list[Array]]] = {}
        self._pieces: dict[Hashable, tuple[list[Array], list[Array]]] = {}
        # For each list above, how many of its items have been measured, and their size.
        self._measured: dict[int, tuple[int, int]] = {}

    @property
    def nbytes(self) -> int:
        """Roughly the memory held. It is measured on demand, to keep that out of each step."""
        lists: list[Sequence[object]] = [items for _, items in self._rows.values()]
        lists += [arrays for _, arrays in (*self._blocks.values(), *self._pieces.values())]
        total = 0
        for items in lists:
            count, size = self._measured.get(id(items), (0, 0))
            size += size_of(items[count:])
            self._measured[id(items)] = len(items), size
            total += size
        return total

    def __bool__(self) -> bool:
        return bool(self._rows or self._blocks or self._pieces)

    def add(self, position: int, info: Info) -> None:
        """Record the info of one step."""
        try:
            values: Iterable[object] = info.values()
        except AttributeError:
            raise DataError(f"info is a {type(info).__name__}, but a dict was expected.") from None
        if not IMMUTABLE.issuperset(map(type, values)):
            values = list(map(snapshot, values))
        try:
            positions, flat = self._rows[tuple(info)]
        except KeyError:
            positions, flat = self._rows[tuple(info)] = [], []
        positions.append(position)
        flat += values  # a tuple for each step would keep setting off the garbage collector

    def add_block(self, start: int, key: Hashable, values: Array) -> None:
        """Record one key for consecutive steps. The log keeps ``values``."""
        try:
            starts, blocks = self._blocks[key]
        except KeyError:
            if key is _Key.WHOLE:
                self.add_scattered(np.arange(start, start + len(values)), key, values)
                return
            starts, blocks = self._blocks[key] = [], []
        starts.append(start)
        blocks.append(values)

    def add_scattered(self, positions: Array, key: Hashable, values: Array) -> None:
        """Record one key for the given steps. The log keeps both arrays."""
        if key is _Key.WHOLE:
            for position, info in zip(positions.tolist(), values, strict=True):
                if info:
                    self.add(position, info)
            return
        places, arrays = self._pieces.setdefault(key, ([], []))
        places.append(positions)
        arrays.append(values)

    def as_blocks(self, n: int) -> Infos:
        """What ``add`` has recorded for ``n`` steps, in the form in which another log takes it.

        Unlike ``arrays``, it adds no masks, which that log would take for keys.
        """
        kinds = {
            (key, type(value))
            for keys, (_, flat) in self._rows.items()
            for key, value in zip(itertools.cycle(keys), flat)
        }
        if (blocks := self._complete_arrays(n, None)) is not None and len(blocks) == len(kinds):
            return blocks
        infos: list[Info] = [{}] * n
        for keys, (positions, flat) in self._rows.items():
            values = iter(flat)
            for position in positions:
                infos[position] = {key: next(values) for key in keys}
        return {_Key.WHOLE: object_array(infos)}

    def pack(self) -> None:
        """Turn what has been added into arrays, which take far less memory."""
        for keys, (positions, flat) in self._rows.items():
            where = np.array(positions)
            for index, key in enumerate(keys):
                self.add_scattered(where, key, column(flat[index :: len(keys)]))
            self._measured.pop(id(flat), None)
        for key, (starts, blocks) in self._blocks.items():
            array = join(blocks)
            if starts[-1] + len(blocks[-1]) - starts[0] == len(array):
                where = np.arange(starts[0], starts[0] + len(array))
            else:
                sizes = np.array([len(block) for block in blocks])
                where = np.arange(len(array)) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
            self.add_scattered(where, key, array)
            self._measured.pop(id(blocks), None)
        self._rows.clear()
        self._blocks.clear()

    def arrays(self, n: int, places: Array | None = None) -> Infos:
        """One array of ``n`` rows per key.

        What was recorded at position p goes to row ``places[p]``, or nowhere if that is -1.
        """
        if not self:
            return {}
        if (complete := self._complete_arrays(n, places)) is not None:
            return with_own_flags_marked(complete, complete)
        self.pack()
        found = {}
        for key, pieces in self._pieces.items():
            where, values = map(join, pieces)
            if places is not None:
                where = places[where]
                if len(places) > n:
                    kept = where >= 0
                    where, values = where[kept], values[kept]
            if len(where):
                found[key] = where, values
        for key in [key for key, (where, _) in found.items() if len(where) < n]:
            if key in found and _is_own_mask(key, found):
                del found[mask_key(key)]
        result = {}
        for key, (where, values) in found.items():
            result[key] = _blank(n, values)
            result[key][where] = values
            if len(where) == n:
                continue
            if mask_key(key) not in found:
                result[mask_key(key)] = mask = np.zeros(n, bool)
                mask[where] = True
            elif not np.array_equal(where, found[mask_key(key)][0]):
                raise _mask_is_taken(key)
        return with_own_flags_marked(result, found)

    def _complete_arrays(self, n: int, places: Array | None) -> Infos | None:
        """The short way to ``arrays``, for steps that have all had the same keys."""
        if self._pieces or len(self._rows) > 1 or (places is not None and len(places) != n):
            return None
        result = {}
        for keys, (positions, flat) in self._rows.items():
            if positions != list(range(n)):
                return None
            for index, key in enumerate(keys):
                result[key] = column(flat[index :: len(keys)])
        for key, (_, blocks) in self._blocks.items():
            if key in result or len(values := join(blocks)) != n:
                return None
            result[key] = values
        if places is None:
            return result
        order = places.argsort()
        return {key: values.take(order, 0) for key, values in result.items()}


def _is_own_mask(key: Hashable, found: Mapping[Hashable, tuple[Array, Array]]) -> bool:
    """Whether the env has reported just the mask that ``key`` needs, as vector wrappers do."""
    where, flags = found.get(mask_key(key), (None, None))
    if where is None or flags is None or flags.dtype != bool or flags.ndim != 1:
        return False
    if not (flags.all() and np.array_equal(where, found[key][0])):
        raise _mask_is_taken(key)
    return True


def size_of(values: Sequence[Any]) -> int:
    """Roughly the bytes that the values take in a batch, with everything inside them."""
    total = 0
    for value in values:
        if type(value) is not np.ndarray or value.dtype.hasobject:
            break
        total += value.nbytes
    else:
        return total
    if NUMBERS.issuperset(map(type, values)):
        return 8 * len(values)
    total, seen = 0, set()
    while values:
        others, inside = [], []
        for value in values:
            if id(value) in seen or isinstance(value, _SHARED):
                continue
            seen.add(id(value))
            if not hasattr(type(value), "nbytes"):
                others.append(value)
                continue
            total += value.nbytes
            if isinstance(value, np.ndarray) and value.dtype.hasobject:
                inside += value.ravel().tolist()
        total += sum(map(sys.getsizeof, others))
        values = inside + gc.get_referents(*others)
    return total


def snapshot(value: Any) -> Any:
    """A copy of an info's value that the env cannot change later."""
    if type(value) in IMMUTABLE:
        return value
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    if type(value) is np.ndarray and value.dtype.kind in NUMERIC_KINDS:
        return value.copy()
    value = to_numpy(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return own_copy(value)


def block(name: str, key: Hashable, values: Any, n: int) -> Array:
    """Copy ``name[key]``, which has a value for each of ``n`` envs, into an array of ``n`` rows."""
    if type(values) is np.ndarray and values.shape[:1] == (n,) and values.dtype.kind in "fib":
        return values.copy()
    name = f"{name}[{key!r}]"
    values = to_numpy(values)
    if type(values) is not np.ndarray:
        if isinstance(values, Mapping):
            return _dicts(name, values, n)
        if isinstance(values, tuple) and any(getattr(item, "ndim", 0) for item in values):
            # With as many envs as items, the items would pass for rows.
            raise DataError(f"{name} is a tuple of arrays. Give each array its own key.")
        if isinstance(values, list | tuple):
            values = column([snapshot(value) for value in values])
        values = np.asarray(values)
    if values.shape[:1] != (n,):
        raise DataError(f"{name} has shape {values.shape}, but needs a row for each of {n} envs.")
    array: Array = values
    return array.copy() if array.dtype.kind in NUMERIC_KINDS else copy.deepcopy(as_objects(array))


def concatenate_infos(parts: Sequence[Infos], sizes: Sequence[int]) -> Infos:
    """Join infos end to end, with a mask for each key that some rows lack."""
    if not any(parts):
        return {}
    first = parts[0]
    if list(map(dict.keys, parts)).count(first.keys()) == len(parts):
        return {key: join([part[key] for part in parts]) for key in first}
    keys = dict.fromkeys(key for part in parts for key in part)
    masks = {mask_key(key) for part in parts for key in part if _mask(part, key) is not None}
    masks = {key for key in masks if mask_key(key) not in keys}  # a mask has no mask of its own
    result = {}
    for key in keys:
        if key in masks:
            continue
        values = join([part[key] for part in parts if key in part])
        covered = np.repeat([key in part for part in parts], sizes)
        result[key] = _blank(len(covered), values)
        result[key][covered] = values
        if mask_key(key) in keys and mask_key(key) not in masks:
            own_flags = any(_mask(part, key) is not None for part in parts)
            apart = own_flags or any((key in p) != (mask_key(key) in p) for p in parts)
            gaps = any(m is not None and not m.all() for m in (mask_of(p, key) for p in parts))
            if gaps or (apart and not covered.all()):
                raise _mask_is_taken(key)
        elif any(mask_key(key) in part and key not in part for part in parts):
            raise _mask_is_taken(key)
        elif mask_key(key) in masks or not covered.all():
            own = [(_mask(part, key), len(part[key])) for part in parts if key in part]
            result[mask_key(key)] = mask = covered.copy()
            mask[covered] = np.concatenate([np.ones(n, bool) if m is None else m for m, n in own])
    return result


def _mask(infos: Info, key: Hashable) -> Array | None:
    mask = to_numpy(infos.get(mask_key(key)))
    return mask if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.ndim == 1 else None


def _mask_is_taken(key: Hashable) -> DataError:
    return DataError(
        f"the info key {key!r} is missing at some steps, so it needs a mask under "
        f"{mask_key(key)!r}, which is an info key too. Rename one of them."
    )


def _blank(n: int, like: Array) -> Array:
    shape = (n, *like.shape[1:])
    return np.empty(shape, OBJECT) if like.dtype.hasobject else np.zeros(shape, like.dtype)


def _dicts(name: str, values: Info, n: int) -> Array:
    """Turn a dict of batched values, masks and all, into one dict per env."""
    rows: list[dict[Hashable, object]] = [{} for _ in range(n)]
    for key, (array, mask) in unbatch(name, values, n).items():
        for row in range(n) if mask is None else np.flatnonzero(mask).tolist():
            rows[row][key] = array[row]
    return object_array(rows)


def unbatch(name: str, infos: Info, n: int) -> Unbatched:
    """Copy a vector env's info: for each key its ``n`` values, and its mask if it has one."""
    result = {}
    mask_keys = set()
    for key, values in infos.items():
        mask = mask_of(infos, key)
        if mask is not None:
            mask_keys.add(mask_key(key))
        result[key] = block(name, key, values, n), mask if mask is None else mask.copy()
    for key in mask_keys:
        del result[key]
    return result
