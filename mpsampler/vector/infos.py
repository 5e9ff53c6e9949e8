"""Envs' info dicts on their way from a worker, and in the form that gymnasium gives them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError, object_array
from mpsampler.data.infos import IMMUTABLE, column, mask_key
from mpsampler.data.nest import Array

Info = dict[Any, Any]
#: Infos that have the same keys: those, the envs, and for each key the envs' values. Values that
#: are all numpy numbers of one type are that type's code and their bytes, which pickle quickly.
InfoGroup = tuple[tuple[Any, ...], list[int], list[list[Any] | tuple[str, bytes]]]


class InfosByEnv(dict[int, Info]):
    """Takes the place of a stepper's log of infos, and keeps a copy of each as it is."""

    #: Whether they hold only numbers and text.
    plain = True

    def add(self, env: int, info: Mapping[Any, Any]) -> None:
        if not isinstance(info, Mapping):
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
    kind = type(values[0])
    if kind in IMMUTABLE and issubclass(kind, np.number) and len(set(map(type, values))) == 1:
        array = np.array(values, kind)
        return array.dtype.char, array.tobytes()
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


def batched(groups: Iterable[InfoGroup], n: int) -> Info:
    """An array of ``n`` rows for each key, with a mask under ``_key``; dicts stay nested."""
    found: dict[Any, tuple[list[int], list[Any]]] = {}
    for keys, envs, columns in groups:
        for key, values in zip(keys, columns, strict=True):
            rows, pieces = found.setdefault(key, ([], []))
            rows += envs
            pieces.append(_unpacked(values))
    result: Info = {}
    for key, (rows, pieces) in found.items():
        where, mask = np.array(rows), np.zeros(n, bool)
        mask[where] = True
        dtypes = {getattr(piece, "dtype", None) for piece in pieces}
        if len(dtypes) == 1 and not isinstance(pieces[0], list):
            result[key] = np.zeros(n, pieces[0].dtype)
            result[key][where] = np.concatenate(pieces)
        else:
            own = dict(zip(rows, (value for piece in pieces for value in piece), strict=True))
            result[key] = _spread(key, dict(sorted(own.items())), n)
        if mask_key(key) not in found:  # an env's own key of that name is worth more
            result[mask_key(key)] = mask
    return result


def _spread(key: Any, values: dict[int, Any], n: int) -> Array | Info:
    """gymnasium gives a key the type of its first value. So does this, unless that would round."""
    every = list(values.values())
    first, array = every[0], None
    if key != "final_obs" and all(isinstance(value, dict) for value in every):
        return batched(as_groups(values), n)
    numeric = type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)
    if key != "final_obs" and numeric:
        array = column(every)
        wanted = np.asarray(first).dtype
        if array.dtype != wanted and array.shape[1:] == np.shape(first):
            array = _as_dtype_if_exact(array, wanted, every)
    if array is None:
        array = object_array(every)
    shape = (n, *array.shape[1:])
    result = np.empty(shape, object) if array.dtype.hasobject else np.zeros(shape, array.dtype)
    result[list(values)] = array
    return result


def _as_dtype_if_exact(array: Array, dtype: np.dtype[Any], values: list[Any]) -> Array:
    if all(isinstance(value, np.ndarray) and value.dtype == dtype for value in values):
        return np.stack(values)  # of text, say, which a column would hold as objects
    if array.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if np.array_equal(converted, array, equal_nan=True) else array
