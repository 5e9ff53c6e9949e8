"""garage's envs and env updates, as updates for the core.

The core keeps the updates that it would need to rebuild a worker, and drops those that a later
one supersedes, which it tells by their exact class. So each kind of garage update becomes the
core's own class of that kind; otherwise a task set at every call would pile up in every snapshot.

Pickled samplers refer to the classes here by their names and module.
"""

import reprlib
from typing import Any

import garage
from garage.sampler import EnvUpdate, ExistingEnvUpdate, NewEnvUpdate, SetTaskUpdate

import mpsampler as mps
from mpsampler.integrations.garage.custom_workers import PlaceholderEnv
from mpsampler.integrations.garage.envs import AdaptedEnv


def for_stock_worker(update: Any) -> Any:
    """One worker's update, which may be a list with an item for each of its envs."""
    if isinstance(update, list):
        return [None if item is None else _for_one_env(item) for item in update]
    return _for_one_env(update)


def for_custom_worker(update: Any) -> mps.EnvUpdate:
    """One worker's update, which reaches the worker as it is, whatever its type."""
    items = update if isinstance(update, list) else [update]
    if all(_is_instance(item) or type(item) is NewEnvUpdate for item in items):
        return mps.ExistingEnvUpdate(PlaceholderEnv(update))
    if all(type(item) is SetTaskUpdate for item in items):
        return mps.SetTaskUpdate(PlaceholderEnv, update)
    return OtherUpdate(PlaceholderEnv, update)


def _for_one_env(update: Any) -> mps.EnvUpdate:
    if _is_instance(update):
        env = update if isinstance(update, garage.Environment) else update()
        return mps.ExistingEnvUpdate(AdaptedEnv(env))
    if type(update) is NewEnvUpdate:
        return mps.NewEnvUpdate(Constructor(update))
    if type(update) is SetTaskUpdate:
        return mps.SetTaskUpdate(AdaptedEnv, update)
    if isinstance(update, EnvUpdate):
        return OtherUpdate(AdaptedEnv, update)
    raise TypeError(
        f"An env must be a garage Environment or a garage EnvUpdate, not {reprlib.repr(update)}. "
        "For gymnasium's envs and ids, use the samplers in mpsampler itself."
    )


def _is_instance(update: Any) -> bool:
    return isinstance(update, garage.Environment) or type(update) is ExistingEnvUpdate


class Constructor:
    """Builds each of a worker's envs from one ``NewEnvUpdate``."""

    def __init__(self, update: Any) -> None:
        self._update = update
        self._built: list[Any] = []

    def __call__(self) -> AdaptedEnv:
        env = self._update(None)
        inner = getattr(env, "unwrapped", env)
        if any(inner is other for other in self._built):
            raise ValueError(
                "The env constructor returned the same env twice, but each of a worker's envs "
                "must be its own. Make a new one each time."
            )
        self._built.append(inner)
        return AdaptedEnv(env)


class OtherUpdate(mps.EnvUpdate):
    """An update whose effect is unknown, so that no later one of its kind supersedes it."""

    def __init__(self, holder: type[AdaptedEnv | PlaceholderEnv], update: Any) -> None:
        self._holder = holder
        self._update = update

    def __call__(self, old_env: Any = None) -> Any:
        env = self._holder() if old_env is None else old_env
        env.set_task(self._update)
        return env
