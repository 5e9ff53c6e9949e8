"""Envs' info dicts on their way from a worker, and in the form that gymnasium gives them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError, object_array
from mpsampler.data.infos import IMMUTABLE, TYPE_CODES, column, mask_key
from mpsampler.data.nest import Array

Info = dict[Any, Any]
#: Infos that have the same keys: those, the envs, and for each key the envs' values. Values that
#: are all numpy numbers of one type are that type's code and their bytes, which pickle quickly.
InfoGroup = tuple[tuple[Any, ...], list[int], list[list[Any] | tuple[str, bytes]]]

_CODE_OF: dict[type, str] = {np.dtype(code).type: code for code in TYPE_CODES if code != "?"}


class InfosByEnv(dict[int, Info]):
    """Takes the place of a stepper's log of infos, and keeps a copy of each as it is."""

    #: Whether they hold only numbers and text.
    plain = True

    def add(self, env: int, info: Mapping[Any, Any]) -> None:
        if type(info) is not dict and not isinstance(info, Mapping):
            raise DataError(f"info is a {type(info).__name__}, but a dict was expected.")
        if IMMUTABLE.issuperset(map(type, info.values())):
            self[env] = dict(info)
        else:
            self[env], self.plain = copy.deepcopy(dict(info)), False

    def pack(self) -> list[InfoGroup]:
        by_keys: dict[tuple[Any, ...], list[int]] = {}
        for env, info in self.items():
            by_keys.setdefault(tuple(info), []).append(env)
        groups: list[InfoGroup] = []
        for keys, envs in by_keys.items():
            self.plain = self.plain and IMMUTABLE.issuperset(map(type, keys))
            rows = zip(*[self[env].values() for env in envs], strict=True)
            groups.append((keys, envs, list(map(_packed, rows))))
        return groups


def _packed(values: Sequence[Any]) -> list[Any] | tuple[str, bytes]:
    if (code := _CODE_OF.get(type(values[0]))) and len(set(map(type, values))) == 1:
        return code, b"".join(values)
    return list(values)


def _unpacked(values: list[Any] | tuple[str, bytes]) -> list[Any] | Array:
    return values if isinstance(values, list) else np.frombuffer(values[1], values[0])


def as_groups(infos: Mapping[int, Info]) -> list[InfoGroup]:
    return [(tuple(info), [env], [[v] for v in info.values()]) for env, info in infos.items()]


def by_env(groups: Iterable[InfoGroup]) -> dict[int, Info]:
    """Each env's own dict, with its values' own types. Envs with an empty one are left out."""
    infos: dict[int, Info] = {}
    for keys, envs, columns in groups:
        for key, values in zip(keys, columns, strict=True):
            for env, value in zip(envs, _unpacked(values), strict=True):
                infos.setdefault(env, {})[key] = value
    return infos


def batched(groups: Sequence[InfoGroup], n: int) -> Info:
    """An array of ``n`` rows for each key, with a mask under ``_key``; dicts stay nested."""
    if groups and (usual := _batched_numbers(groups, n)) is not None:
        return usual
    found: dict[Any, tuple[list[int], list[Any]]] = {}
    for keys, envs, columns in groups:
        for key, values in zip(keys, columns, strict=True):
            rows, pieces = found.setdefault(key, ([], []))
            rows += envs
            pieces.append(values)
    result: Info = {}
    everywhere = list(range(n))
    for key, (rows, pieces) in found.items():
        if (array := _joined_numbers(pieces)) is None:
            own = dict(zip(rows, (x for piece in pieces for x in _unpacked(piece)), strict=True))
            result[key] = _spread(key, dict(sorted(own.items())), n)
        elif rows == everywhere:
            result[key] = array
        else:
            result[key] = np.zeros(n, array.dtype)
            result[key][rows] = array
        if (name := mask_key(key)) not in found:  # an env's own key of that name is worth more
            result[name] = _mask(rows, n)
    return result


def _batched_numbers(groups: Sequence[InfoGroup], n: int) -> Info | None:
    """``batched``, if every env has the same keys and each key holds numbers of one type."""
    keys, rows = groups[0][0], []
    for own_keys, envs, _ in groups:
        if own_keys != keys:
            return None
        rows += envs
    if rows != list(range(n)):
        return None
    result, everywhere = {}, np.frombuffer(b"\1" * n, bool)
    for key, *pieces in zip(keys, *[columns for _, _, columns in groups], strict=True):
        if (array := _joined_numbers(pieces)) is None or (name := mask_key(key)) in keys:
            return None
        result[key], result[name] = array, everywhere.copy()
    return result


def _mask(rows: list[int], n: int) -> Array:
    flags = bytearray(n)
    for row in rows:
        flags[row] = True
    return np.frombuffer(flags, bool)


def _joined_numbers(pieces: list[Any]) -> Array | None:
    """One array of several groups' values, if they are all packed numbers of one type."""
    code, data = pieces[0][0], bytearray()
    for piece in pieces:
        if type(piece) is list or piece[0] != code:
            return None
        data += piece[1]
    return np.frombuffer(data, code)


def _spread(key: Any, values: dict[int, Any], n: int) -> Array | Info:
    """gymnasium gives a key the type of its first value. So does this, unless that would round."""
    every = list(values.values())
    first, array = every[0], None
    if key != "final_obs" and all(isinstance(value, dict) for value in every):
        return batched(as_groups(values), n)
    numeric = type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)
    if key != "final_obs" and numeric:
        array = np.stack(every) if _are_alike(every) else column(every)
        wanted = np.asarray(first).dtype
        if array.dtype != wanted and array.shape[1:] == np.shape(first):
            array = _as_dtype_if_exact(array, wanted)
    if array is None:
        array = object_array(every)
    shape = (n, *array.shape[1:])
    result = np.empty(shape, object) if array.dtype.hasobject else np.zeros(shape, array.dtype)
    result[list(values)] = array
    return result


def _are_alike(values: list[Any]) -> bool:
    """Whether they are numpy's, with one dtype and shape. It may be one that no column has."""
    first = values[0]
    return all(
        isinstance(x, np.ndarray | np.generic) and (x.dtype, x.shape) == (first.dtype, first.shape)
        for x in values
    )


def _as_dtype_if_exact(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if np.array_equal(converted, array, equal_nan=True) else array
