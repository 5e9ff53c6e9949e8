"""Envs' infos, from their records to the forms that vector envs give them in."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.columns import column
from mpsampler.data.fields import object_array
from mpsampler.data.infos import mask_key
from mpsampler.data.nest import Array
from mpsampler.vector.records import IN_RECORD, Unpacker, id_of
from mpsampler.vector.tables import Chosen, Columns, Leftovers

Info = dict[Any, Any]


class _Piece(NamedTuple):
    """Some rows' values for one key: a list, or an array of values that had the type ``kind``."""

    rows: Sequence[int] | Array
    values: list[Any] | Array
    kind: type = object


class InfoReader:
    """The caller's end of the records. Each env's can be read once for each time that it moves."""

    def __init__(self, columns: Columns) -> None:
        self._records = columns.records
        self._layouts = list(columns.layouts.T)  # by slot
        self._unpackers: dict[int, Unpacker] = {}
        self._leftovers: dict[tuple[int, int], Info] = {}

    def receive(self, letter: Leftovers) -> None:
        for layout in letter.layouts:
            if (layout_id := id_of(layout)) not in self._unpackers:
                self._unpackers[layout_id] = Unpacker(layout, self._records)
        self._leftovers.update(letter.values)

    def forget(self) -> None:
        """Drop what was left over and has not been read."""
        self._leftovers.clear()

    def dicts(self, envs: Sequence[int], slot: int) -> list[Info]:
        """Each env's own dict, with its values' own types."""
        ids, unpackers = self._layouts[slot].data, self._unpackers
        infos = [unpackers[ids[env]].dict_of(env, slot) if ids[env] else {} for env in envs]
        if self._leftovers:
            rest = [self._leftovers.pop((env, slot), {}) for env in envs]
            return list(map(operator.or_, rest, infos))
        return infos

    def batched(self, chosen: Chosen, slot: int) -> Info:
        """As gymnasium gives them: an array for each key, with a mask under ``_key``."""
        if not (self._unpackers or self._leftovers):
            return {}
        ids, n = self._layouts[slot][chosen.rows], len(chosen.envs)
        distinct = dict.fromkeys(ids.tolist())
        if len(distinct) == 1 and not self._leftovers:
            (layout_id,) = distinct
            return self._unpackers[layout_id].batched(chosen.rows, n, slot) if layout_id else {}
        pieces: dict[Any, list[_Piece]] = {}
        for layout_id in filter(None, distinct):
            rows, index = (ids == layout_id).nonzero()[0], chosen.rows
            index = rows + index.start if isinstance(index, slice) else index[rows]
            for item, values in self._unpackers[layout_id].columns[slot]:
                pieces.setdefault(item.key, []).append(_Piece(rows, values[index], item.kind))
        if self._leftovers:
            rest = {
                row: self._leftovers.pop((env, slot), {}) for row, env in enumerate(chosen.envs)
            }
            _add_dicts(pieces, rest)
        return _joined(pieces, n)


def batch_dicts(infos: Mapping[int, Info], n: int) -> Info:
    """The same as ``InfoReader.batched``, for dicts by row."""
    pieces: dict[Any, list[_Piece]] = {}
    _add_dicts(pieces, infos)
    return _joined(pieces, n)


def _add_dicts(pieces: dict[Any, list[_Piece]], infos: Mapping[int, Info]) -> None:
    for row, info in infos.items():
        for key, value in info.items():
            if value is not IN_RECORD:
                pieces.setdefault(key, []).append(_Piece([row], [value]))


def _joined(pieces: dict[Any, list[_Piece]], n: int) -> Info:
    result: Info = {}
    for key, own in pieces.items():
        result[key] = _assigned(own, n) if _are_numbers_of_one_form(own) else _spread(own, n)
        mask = np.zeros(n, bool)
        for piece in own:
            mask[piece.rows] = True
        if (name := mask_key(key)) not in pieces:  # an env's own key of that name is worth more
            result[name] = mask
    return result


def _are_numbers_of_one_form(pieces: list[_Piece]) -> bool:
    first = pieces[0].values
    for _, values, kind in pieces:
        # gymnasium keeps numpy's booleans as objects.
        if isinstance(values, list) or isinstance(first, list) or kind is np.bool_:
            return False
        if values is not first and (values.dtype, values.shape[1:]) != (
            first.dtype,
            first.shape[1:],
        ):
            return False
    return True


def _assigned(pieces: list[_Piece], n: int) -> Array:
    first = np.asarray(pieces[0].values)
    result = np.zeros((n, *first.shape[1:]), first.dtype)
    for rows, values, _ in pieces:
        result[rows] = values
    return result


def _spread(pieces: list[_Piece], n: int) -> Array | Info:
    """gymnasium gives a key the type of its first value. So does this, unless that would round."""
    by_row: dict[int, Any] = {}
    for rows, values, kind in pieces:
        convert = np.array if kind is np.ndarray else kind
        own = values if isinstance(values, list) else map(convert, values)
        by_row.update(zip(map(int, rows), own, strict=True))
    by_row = dict(sorted(by_row.items()))
    every = list(by_row.values())
    first, array = every[0], None
    if all(isinstance(value, dict) for value in every):
        return batch_dicts(by_row, n)
    if type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray):
        array = np.stack(every) if _are_alike(every) else column(every)
        wanted = np.asarray(first).dtype
        if array.dtype != wanted and array.shape[1:] == np.shape(first):
            array = _as_dtype_if_exact(array, wanted)
    if array is None:
        array = object_array(every)
    shape = (n, *array.shape[1:])
    result = np.empty(shape, object) if array.dtype.hasobject else np.zeros(shape, array.dtype)
    result[list(by_row)] = array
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
