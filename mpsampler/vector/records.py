"""Dicts as fixed-size records in shared memory, so that the usual infos cost no pickling.

A *layout* says which keys a dict has and the type of each value. Numbers and small arrays are
packed into the record. Whatever else the dict holds is left over, for a letter.
"""

import copy
import functools
import hashlib
import itertools
import operator
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.columns import TYPE_CODES
from mpsampler.data.fields import DataError, object_array
from mpsampler.data.infos import mask_key
from mpsampler.data.nest import Array

RECORD_BYTES = 8256  # not a power of two, or all envs' records would compete for one cache set
_MOST_LAYOUTS = 256

#: Among leftovers, keeps the place of a key whose value is in the record.
IN_RECORD = ...

_CODES: dict[type, str] = {bool: "?", int: "q", float: "d"}
_CODES |= {np.dtype(code).type: np.dtype(code).char for code in TYPE_CODES}


class Item(NamedTuple):
    """One key of a record. ``shape`` is None for a number."""

    key: str
    kind: type
    dtype: str
    shape: tuple[int, ...] | None


RecordLayout = tuple[Item, ...]


def id_of(layout: RecordLayout) -> int:
    """The same in every process, and never 0."""
    digest = hashlib.blake2b(repr(layout).encode(), digest_size=7).digest()
    return int.from_bytes(digest) + 1


def _format(layout: RecordLayout) -> struct.Struct:
    codes = []
    for item in layout:
        dtype = np.dtype(item.dtype)
        if item.shape is not None:
            codes.append(f"{dtype.itemsize * np.prod(item.shape, dtype=int)}s")
        elif dtype.kind in "iu":  # a long has another size in struct's standard form
            code = "bhiq"[dtype.itemsize.bit_length() - 1]
            codes.append(code.upper() if dtype.kind == "u" else code)
        else:
            codes.append(dtype.char)
    return struct.Struct("=" + "".join(codes))


class _Packer(NamedTuple):
    """``packs`` says for each value whether it is in the record. None if all are, as numbers."""

    id: int
    pack_into: Any
    packs: tuple[bool, ...] | None
    layout: RecordLayout


class RecordWriter:
    """A worker's end.

    Attributes:
        new_layouts, leftovers: What the caller must be sent. Leftovers are by env and slot.
    """

    def __init__(self, layouts: Array, records: Array, first: int) -> None:
        self._ids, self._memory = layouts.reshape(-1).data, records.reshape(-1).data
        self._slots, self._first = layouts.shape[1], first
        self._packers: dict[tuple[object, ...], _Packer] = {}
        self._told: set[int] = {0}
        self.new_layouts: list[RecordLayout] = []
        self.leftovers: dict[tuple[int, int], dict[Any, Any]] = {}

    def start_over(self) -> None:
        """The caller may have missed earlier letters."""
        self._told, self.new_layouts, self.leftovers = {0}, [], {}

    def add(self, row: int, info: Mapping[Any, object], slot: int = 0) -> None:
        """Write a dict into an empty slot."""
        try:
            values = info.values()
        except AttributeError:
            raise DataError(f"info is a {type(info).__name__}, but a dict was expected.") from None
        signature: tuple[object, ...] = (*info, *map(type, values))
        if np.ndarray in signature:
            signature += tuple((x.dtype, x.shape) for x in values if type(x) is np.ndarray)
        packer = self._packers.get(signature) or self._new_packer(signature, info)
        layout_id, pack_into, packs, layout = packer
        position = row * self._slots + slot
        try:
            if packs is None:
                pack_into(self._memory, position * RECORD_BYTES, *values)
            else:
                packed = itertools.compress(values, packs)
                packed_values = [x.tobytes() if type(x) is np.ndarray else x for x in packed]
                pack_into(self._memory, position * RECORD_BYTES, *packed_values)
        except struct.error:  # an integer of more than 64 bits
            layout_id, packs = 0, (False,) * len(info)
        self._ids[position] = layout_id
        if packs is not None and not all(packs):
            rest = {key: IN_RECORD if p else info[key] for key, p in zip(info, packs, strict=True)}
            self.leftovers[self._first + row, slot] = copy.deepcopy(rest)
        if layout_id not in self._told:
            self._told.add(layout_id)
            self.new_layouts.append(layout)

    def clear(self, row: int, slot: int = 0) -> None:
        self._ids[row * self._slots + slot] = 0
        self.leftovers.pop((self._first + row, slot), None)

    def _new_packer(self, signature: tuple[object, ...], info: Mapping[Any, Any]) -> _Packer:
        is_full = len(self._packers) >= _MOST_LAYOUTS  # its keys must be made up as it goes
        items, packs, room = [], [], 0 if is_full else RECORD_BYTES
        for key, value in info.items():
            kind = type(value)
            is_array = (
                kind is np.ndarray and value.dtype.char in TYPE_CODES and value.dtype.isnative
            )
            size = value.nbytes if is_array else 8
            packs.append(type(key) is str and (is_array or kind in _CODES) and 0 < size <= room)
            if packs[-1]:
                room -= size
                dtype = value.dtype.char if is_array else _CODES[kind]
                items.append(Item(key, kind, dtype, value.shape if is_array else None))
        layout = tuple(items)
        only_numbers = all(packs) and all(item.shape is None for item in layout)
        layout_id, pack_into = id_of(layout) if layout else 0, _format(layout).pack_into
        packer = _Packer(layout_id, pack_into, None if only_numbers else tuple(packs), layout)
        if not is_full:
            self._packers[signature] = packer
        return packer


class Unpacker:
    """The caller's view of every record as if it had one layout.

    Attributes:
        columns: By slot, each item with its values for all envs.
    """

    def __init__(self, layout: RecordLayout, records: Array) -> None:
        self._keys = [item.key for item in layout]
        # An env's own key of that name is worth more than a mask.
        self._mask_keys = {k: mask_key(k) for k in self._keys if mask_key(k) not in self._keys}
        self._unpack_from = _format(layout).unpack_from
        self._memory, self._slots = records.reshape(-1).data, records.shape[1]
        self._kinds = [
            item.kind if item.shape is None else functools.partial(_as_array, item)
            for item in layout
        ]
        dtype = np.dtype([("", item.dtype, item.shape or ()) for item in layout])
        packed = records[..., : dtype.itemsize].view(dtype)[..., 0]
        self.columns = [
            [
                (item, packed[:, slot][name])
                for item, name in zip(layout, dtype.names or (), strict=True)
            ]
            for slot in range(self._slots)
        ]

    def batched(self, rows: slice | Array, n: int, slot: int) -> dict[str, Array]:
        """In gymnasium's form, the infos of ``n`` envs that all have this layout."""
        infos, everywhere = {}, np.frombuffer(b"\1" * n, bool)
        for item, values in self.columns[slot]:
            own = values[rows]
            # gymnasium keeps numpy's booleans as objects.
            infos[item.key] = object_array(list(own)) if item.kind is np.bool_ else own.copy()
            if name := self._mask_keys.get(item.key):
                infos[name] = everywhere.copy()
        return infos

    def dict_of(self, env: int, slot: int) -> dict[Any, Any]:
        """With each value in the type that the env gave it."""
        values = self._unpack_from(self._memory, (env * self._slots + slot) * RECORD_BYTES)
        return dict(zip(self._keys, map(operator.call, self._kinds, values), strict=True))


def _as_array(item: Item, data: bytes) -> Array:
    return np.ndarray(item.shape or (), item.dtype, data).copy()
