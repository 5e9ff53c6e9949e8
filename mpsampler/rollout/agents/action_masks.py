"""Keeping the random policy to the actions that an env has marked as legal."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import mask_key
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array, map_nest
from mpsampler.envs.updates import layers_of
from mpsampler.networks.masks import read_mask
from mpsampler.networks.spaces import choice_sizes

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
    sizes = choice_sizes(space)
    given = [read_mask(space, mask) for mask in masks if mask is not None and sizes]
    if not given:  # no convention says what a mask means for a Box
        return space.sample()
    flags = functools.reduce(np.logical_and, given)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return _sample(space, (flags[start:end] for start, end in bounds))


def _sample(space: Space[Any], choices: Iterator[Array]) -> Any:
    """``choices`` has the flags of each of the space's choices in turn."""
    if isinstance(space, spaces.Discrete):
        return space.start + space.dtype.type(_pick(next(choices), space.np_random))
    if isinstance(space, spaces.Dict):
        return {key: _sample(part, choices) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_sample(part, choices) for part in space)
    own = list(itertools.islice(choices, len(choice_sizes(space))))
    if isinstance(space, spaces.MultiBinary):
        off, on = np.transpose(own)
        return space.sample(np.where(off & on, 2, on).astype(np.int8).reshape(space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        picks = [_pick(flags, space.np_random) for flags in own]
        return (np.reshape(picks, space.shape) + space.start).astype(space.dtype)
    return space.sample()


def _pick(flags: Array, rng: np.random.Generator) -> int:
    """What gymnasium's ``sample`` draws, without its checks of the mask, which are slow."""
    options = flags.nonzero()[0]
    return int(options[rng.integers(len(options))]) if len(options) else 0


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
