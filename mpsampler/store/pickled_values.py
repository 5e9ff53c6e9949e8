"""The values of custom spaces and simulators that only pickle can hold."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import object_array
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array, leaves, map_nest
from mpsampler.errors import as_value_error
from mpsampler.store.episodes import INFOS, each_part, with_fields
from mpsampler.store.tagged_json import Pickled, encode, unpickled

__all__ = ["pack_objects", "unpack_objects"]

_SPACE_VALUES = ("observations", "last_observations", "actions")


def pack_objects(episode: AnyBatch, *, in_infos: bool) -> AnyBatch:
    """The episode with a ``Pickled`` in place of each such value.

    Raises:
        ValueError: If an info needs pickle and ``in_infos`` is false. Infos can be left out,
            whereas an episode is nothing without its observations and actions.
    """

    def pack(value: Any, field: str) -> Any:
        try:
            encode(value, {}, field)
        except ValueError as error:
            if not (in_infos or field in _SPACE_VALUES):
                raise ValueError(
                    f"{error} Leave it out, or use --allow-pickle (allow_pickle=True in Python)."
                ) from None
            with as_value_error(f"Cannot store {field}"):
                return Pickled(type(value).__qualname__, cloudpickle.dumps(value))
        return value

    return each_part(episode, lambda part: _map_objects(part, pack))


def unpack_objects(batch: AnyBatch) -> AnyBatch:
    return each_part(batch, lambda part: _map_objects(part, lambda value, _: unpickled(value)))


def _map_objects(part: EpisodeBatch, change: Callable[[Any, str], Any]) -> EpisodeBatch:
    def column(values: Array, field: str) -> Array:
        if not values.dtype.hasobject:
            return values
        return object_array([change(value, field) for value in values.flat]).reshape(values.shape)

    def changed(name: str, nest: Any) -> Any:
        if name in INFOS:
            return {key: column(values, f"{name}/{key}") for key, values in nest.items()}
        return map_nest(lambda values: column(values, name), nest)

    nests = {name: getattr(part, name) for name in (*_SPACE_VALUES, *INFOS)}
    if not any(values.dtype.hasobject for values in leaves(nests)):
        return part
    return with_fields(part, **{name: changed(name, nest) for name, nest in nests.items()})
