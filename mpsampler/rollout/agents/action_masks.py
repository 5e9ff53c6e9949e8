"""Keeping the random policy to the actions that an env has marked as legal."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import mask_key
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array, map_nest
from mpsampler.envs.updates import layers_of

__all__ = ["mask_in", "note_legal_actions", "sample_legal", "with_legal_actions"]

_MASKS = ("action_mask", "action_masks")
_LISTS = ("legal_actions", "legal_moves")
_TAKEN = "mpsampler_action"


def mask_in(holder: Any, space: Space[Any]) -> Any:
    """The mask in an observation or an info, or None."""
    if not isinstance(holder, Mapping):
        return None
    for key in _MASKS:
        if holder.get(key) is not None:
            return holder[key]
    if "obs" in holder and "mask" in holder:  # Tianshou's layout
        return holder["mask"]
    for key in _LISTS:
        if holder.get(key) is not None and isinstance(space, spaces.Discrete):
            listed = np.ravel(holder[key])
            # Of two actions, [0, 1] may be a list or a mask. Action 1 is legal either way.
            if len(listed) == space.n > 1 and np.isin(listed, (0, 1)).all():
                return listed
            return np.isin(np.arange(space.n) + space.start, listed)
    return None


def sample_legal(space: Space[Any], *masks: Any) -> Any:
    """An action that all of ``masks`` allow. A mask that is None allows anything."""
    masks = tuple(mask for mask in masks if mask is not None)
    if not masks:
        return space.sample()
    if isinstance(space, spaces.Dict):
        _expect(all(isinstance(mask, Mapping) for mask in masks), space)
        return {k: sample_legal(own, *(m.get(k) for m in masks)) for k, own in space.items()}
    if isinstance(space, spaces.Tuple):
        by_part = zip(space.spaces, *(_split(mask, space) for mask in masks), strict=True)
        return tuple(itertools.starmap(sample_legal, by_part))
    if isinstance(space, spaces.Discrete):
        return space.sample(_allowed(masks, space).astype(np.int8))
    if isinstance(space, spaces.MultiBinary):
        allowed = _allowed([_binary_pairs(mask, space) for mask in masks], space)
        off, on = allowed.reshape(-1, 2).T
        return space.sample(np.where(off & on, 2, on).astype(np.int8).reshape(space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        parts = np.split(_allowed(masks, space), space.nvec.cumsum()[:-1])
        picks = [space.np_random.choice(np.flatnonzero(p)) if p.any() else 0 for p in parts]
        return (np.reshape(picks, space.shape) + space.start).astype(space.dtype)
    return space.sample()  # no convention says what a mask means for a Box


def _allowed(masks: Any, space: Space[Any]) -> Array:
    """One flag for each choice, whether the masks are flat, as in sb3-contrib, or nested."""
    flat = [_flat(mask) for mask in masks]
    size = spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
    _expect(all(len(mask) == size for mask in flat), space)
    allowed: Array = np.all(flat, axis=0)
    return allowed


def _flat(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_flat(part) for part in mask])
    return np.ravel(mask)


def _binary_pairs(mask: Any, space: spaces.MultiBinary) -> Array:
    """gymnasium's mask holds 0 or 1 to fix a bit and 2 to free it; sb3-contrib's has two flags."""
    flat = _flat(mask)
    return np.c_[flat != 1, flat != 0] if len(flat) == spaces.flatdim(space) else flat


def _split(mask: Any, space: Any) -> Any:
    if isinstance(mask, tuple | list) and len(mask) == len(space):
        return mask
    if isinstance(mask, np.ndarray) and mask.ndim > 1 and len(mask) == len(space):
        return mask
    sizes = np.cumsum([spaces.flatdim(part) for part in space])
    _expect(len(_flat(mask)) == sizes[-1], space)
    return np.split(_flat(mask), sizes[:-1])


def _expect(fits: bool, space: Space[Any]) -> None:
    if not fits:
        raise ValueError(f"The env's action mask does not fit its action space, {space}.")


def with_legal_actions(env: Any) -> Any:
    """PettingZoo envs need no wrapper: a sampler moves their masks into the observation."""
    return _LegalActions(env) if isinstance(env, gymnasium.Env) else env


class _LegalActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Draws the action again where an info or a method has a mask, which no policy can see.

    It reports what it drew in the info, from where ``note_legal_actions`` puts it in the batch.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._observation: Any = None
        self._info_mask: Any = None
        self._layers = layers_of(env)
        self._find_attribute()

    def reset(self, **arguments: Any) -> Any:
        self._observation, info = self.env.reset(**arguments)
        self._info_mask = mask_in(info, self.action_space)
        self._find_attribute()  # some envs set theirs only here
        return self._observation, info

    def step(self, action: Any) -> Any:
        own = None if self._attribute is None else getattr(*self._attribute)
        if masked := own is not None or self._info_mask is not None:
            seen = mask_in(self._observation, self.action_space)
            own = own() if callable(own) else own
            action = sample_legal(self.action_space, own, self._info_mask, seen)
        result = self.env.step(action)
        if len(result) != 5:  # the sampler explains what is wrong with it
            return result
        self._observation, info = result[0], result[4]
        self._info_mask = mask_in(info, self.action_space) if info else None
        # In a dict, the action keeps its nesting and dtypes.
        return (*result[:4], {**(info or {}), _TAKEN: {"action": action}}) if masked else result

    def _find_attribute(self) -> None:
        places = itertools.product(self._layers, _MASKS)
        self._attribute = next((place for place in places if _gives_mask(*place)), None)


def _gives_mask(env: Any, name: str) -> bool:
    """Not if it is a method that needs arguments, such as Taxi's ``action_mask(state)``."""
    if not callable(method := getattr(env, name, None)):
        return hasattr(env, name)
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def note_legal_actions(batch: AnyBatch) -> None:
    """Replace the actions that were drawn again, in place."""
    if not isinstance(batch, EpisodeBatch) or _TAKEN not in batch.env_infos:
        return
    batch.env_infos.pop(mask_key(_TAKEN), None)
    batch.actions = map_nest(np.ndarray.copy, batch.actions)  # Ray's arrays are read-only
    for row, taken in enumerate(batch.env_infos.pop(_TAKEN)):
        if taken is not None:
            _write_row(batch.actions, row, taken["action"])


def _write_row(actions: Any, row: int, action: Any) -> None:
    map_nest(lambda column, value: column.__setitem__(row, value), actions, action)
