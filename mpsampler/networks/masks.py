"""Reading a mask of legal actions, in any of its usual forms.

The result has a flag for each option of each of the space's ``choice_sizes``, in order. A mask may
have that flat form, which is sb3-contrib's, or the form that the space's own ``sample`` takes:

- MultiDiscrete: a tuple with an array for each element.
- MultiBinary: for each bit, 0 or 1 to fix it, or 2 to leave it free.
- Dict and Tuple: a mask for each part. A part that has none, such as a Box, is free.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest
from mpsampler.networks.spaces import choice_sizes

#: The entry of a Dict observation that holds the mask.
MASK = "action_mask"


def mask_of(observations: Nest) -> Nest | None:
    return observations.get(MASK) if isinstance(observations, Mapping) else None


def read_masks(space: Space[Any], masks: Nest) -> Array:
    """Booleans of shape ``(rows, options)``, from masks whose arrays have a row for each env.

    Raises:
        ValueError: If the masks do not fit the space.
    """
    arrays = _arrays(masks)
    return _read(space, masks, arrays, len(arrays[0]) if arrays else 1)


def read_mask(space: Space[Any], mask: Any) -> Array:
    """``read_masks`` for the mask of one env, which gives one flat array."""
    flags: Array = read_masks(space, as_rows(mask))[0]
    return flags


def as_rows(mask: Any) -> Nest:
    """One env's mask as a batch of one."""
    if isinstance(mask, np.ndarray):
        return mask[None]
    if isinstance(mask, Mapping):
        return {key: as_rows(part) for key, part in mask.items()}
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return tuple(map(as_rows, mask))
    return None if mask is None else np.asarray(to_numpy(mask))[None]


def _read(space: Any, masks: Nest, arrays: list[Array], n: int) -> Array:
    if masks is None:
        return np.ones((n, sum(choice_sizes(space))), bool)
    if (parts := _parts(space, masks)) is not None:
        return np.hstack([_read(inner, own, _arrays(own), n) for inner, own in parts])
    rows = [array.reshape(n, -1) for array in arrays]
    flat = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
    width = sum(choice_sizes(space))
    if isinstance(space, spaces.MultiBinary) and 2 * flat.shape[1] == width:
        return np.stack([flat != 1, flat != 0], axis=2).reshape(n, width)
    if flat.shape[1] != width or isinstance(masks, Mapping):
        found = f"the keys {list(masks)}" if isinstance(masks, Mapping) else f"size {flat.shape[1]}"
        raise ValueError(
            f"An action mask with {found} does not fit the action space {space}, which has "
            f"{width} discrete options."
        )
    return flat.astype(bool)


def _parts(space: Any, masks: Nest) -> list[tuple[Any, Nest]] | None:
    """Each part of a Dict or a Tuple with its own mask, if the masks are given part by part."""
    if isinstance(space, spaces.Dict) and isinstance(masks, Mapping):
        if masks.keys() <= space.spaces.keys():
            return [(inner, masks.get(key)) for key, inner in space.spaces.items()]
    elif isinstance(space, spaces.Tuple):
        if getattr(masks, "ndim", 0) > 2:
            masks = tuple(masks.swapaxes(0, 1))
        if isinstance(masks, tuple) and len(masks) == len(space):
            return list(zip(space.spaces, masks, strict=True))
    return None


def _arrays(masks: Nest) -> list[Array]:
    if isinstance(masks, np.ndarray):
        return [masks]
    if isinstance(masks, Mapping | tuple):
        parts = masks.values() if isinstance(masks, Mapping) else masks
        return [array for part in parts for array in _arrays(part)]
    return [] if masks is None else [np.asarray(to_numpy(masks))]
