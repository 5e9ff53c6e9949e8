"""The updates that a worker applies to its envs."""

import functools
import logging
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs import registration

from mpsampler.caller.registries import portable
from mpsampler.data.arguments import parameters_of
from mpsampler.envs.calls import awaited
from mpsampler.envs.copies import copy_of
from mpsampler.envs.simulator_output import quiet_if_asked
from mpsampler.ipc.process.keeper import report_closing
from mpsampler.ipc.signals import raised_by_signal_handler

_PETTINGZOO_WRAPPERS = ("pettingzoo.utils.wrappers", "pettingzoo.utils.conversions")


class EnvUpdate:
    """Called in a worker with an env (None if there is none yet); returns the env to use next.

    Subclass it to change envs in place. A rebuilt worker replays the updates since the env was
    last replaced, so an update should have the same effect each time that it runs. It skips a
    ``SetTaskUpdate`` that a later one has made pointless. Updates of your own classes must all be
    kept, so if they are large and frequent, replace the envs now and then.
    """

    def __call__(self, old_env: Any = None) -> Any:
        return old_env


class NewEnvUpdate(EnvUpdate):
    """Closes the old env and builds a new one.

    Args:
        env_constructor: Returns an env or a vector env. It is given ``seed=`` if it has a
            parameter of that name.
    """

    def __init__(self, env_constructor: Callable[..., object]) -> None:
        if not callable(env_constructor):
            raise TypeError(f"env_constructor must be callable, not {env_constructor!r}.")
        self.env_constructor = env_constructor

    def __call__(self, old_env: Any = None) -> Any:
        close_env(old_env)
        return self.env_constructor()


class ExistingEnvUpdate(EnvUpdate):
    """Closes the old env and uses a copy of ``env``."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __call__(self, old_env: Any = None) -> Any:
        if old_env is not self.env:
            close_env(old_env)
        return self.env


class SetTaskUpdate(EnvUpdate):
    """Calls ``set_task(task)`` on the env, first building an ``env_type()`` if it is not one.

    Args:
        env_type: The env's class. One of the same module and name counts as the same, unless
            it is defined in a function.
        task: What ``set_task`` takes.
        wrapper_constructor: Called as ``(env, task)`` on the unwrapped env at every update, so
            that no wrapper keeps an earlier task. Without it the env keeps its wrappers.
    """

    def __init__(
        self,
        env_type: type,
        task: Any,
        wrapper_constructor: Callable[[Any, Any], object] | None = None,
    ) -> None:
        if not isinstance(env_type, type):
            raise TypeError(f"env_type must be a class, not {env_type!r}.")
        self.env_type = env_type
        self.task = task
        self.wrapper_constructor = wrapper_constructor

    def __call__(self, old_env: Any = None) -> Any:
        layers = layers_of(old_env)
        env = self._among(layers)
        if env is None and isinstance(old_env, gymnasium.vector.VectorEnv):
            if self.wrapper_constructor is not None or not hasattr(layers[-1], "call"):
                raise TypeError("SetTaskUpdate cannot reach into this vector env. Send a factory.")
            if any(self._among(layers_of(sub)) is None for sub in sub_envs_of(old_env)):
                raise TypeError(
                    f"SetTaskUpdate cannot turn a vector env's envs into {self.env_type.__name__}. "
                    "Send a factory."
                )
            layers[-1].call("set_task", self.task)
            return old_env
        if env is None:
            close_env(old_env)
            env = self.env_type()
        elif self.wrapper_constructor is None:
            env = old_env
        awaited(attribute_of(env, "set_task")(self.task))
        if self.wrapper_constructor is None:
            return env
        return self.wrapper_constructor(env, self.task)

    def _among(self, layers: Sequence[object]) -> object:
        # A script's class is another object in a pickled sampler, or after a fork, so go by its
        # name. But each call of a function makes a different class under the same name.
        name = type_name(self.env_type)
        if "<locals>" in name:
            return next((layer for layer in layers if type(layer) is self.env_type), None)
        return next((layer for layer in layers if type_name(type(layer)) == name), None)


class SetAttrUpdate(EnvUpdate):
    """Sets attributes of the env, as in ``SetAttrUpdate(level=3)``, and lets its episode go on.

    Each is set on the outermost wrapper that has it, or else on the env, which must have it. It
    may be a property. A rebuilt worker gets the latest value of each, until the env is replaced.
    """

    def __init__(self, **attributes: object) -> None:
        self.attributes = attributes

    def __call__(self, old_env: Any = None) -> Any:
        for env in sub_envs_of(old_env) or [old_env]:
            layers = layers_of(env)
            for name, value in self.attributes.items():
                # PettingZoo's wrappers forward what is read from them, but not what is set.
                owners = [layer for layer in layers if name in dir(layer)]
                if owners:
                    setattr(owners[0], name, copy_of(value))
                elif isinstance(layers[-1], gymnasium.vector.AsyncVectorEnv):
                    layers[-1].set_attr(name, [value] * env.num_envs)
                else:
                    raise AttributeError(f"Neither {env} nor a wrapper has the attribute {name!r}.")
        return old_env


def only_sets_attributes(source: object) -> bool:
    """Whether an update, or a list of them, leaves the envs' episodes running."""
    items = source if isinstance(source, list) else [source]
    return {SetAttrUpdate} == {type(item) for item in items if item is not None}


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class MakeFromSpec:
    """Builds a registered env. Pickled samplers refer to this class by its name and module."""

    def __init__(self, spec: registration.EnvSpec) -> None:
        self.spec = spec

    def __call__(self) -> gymnasium.Env:
        return gymnasium.make(self.spec)

    def __getstate__(self) -> dict[str, object]:
        return {"spec": portable(self.spec)}


class EnvContext(dict[str, Any]):
    """An env's own copy of ``env_config``, which also says where the env is.

    Attributes:
        worker_index: As in RLlib, workers count from 1, and 0 is the caller.
        vector_index: The env's place among its worker's envs, from 0.
    """

    worker_index = 0
    vector_index = 0


@dataclass(frozen=True)
class MakeFromCreator:
    """Builds an env from a config. Pickled samplers refer to this class by its name and module."""

    creator: Callable[..., object]
    config: dict[str, Any]
    #: Whether the creator takes the config as one argument, rather than as keywords.
    whole: bool

    def __call__(self, seed: int | None = None, place: tuple[int, int] = (0, 0)) -> object:
        config = EnvContext(copy_of(self.config))  # creators often pop from it
        config.worker_index, config.vector_index = place
        seeded = seed is not None and "seed" not in config and _has_seed_parameter(self.creator)
        own = {"seed": seed} if seeded else {}
        return self.creator(config, **own) if self.whole else self.creator(**config, **own)


def apply_update(
    update: EnvUpdate, old_env: object, seed: int, place: tuple[int, int] = (0, 0)
) -> Any:
    """The env that ``update`` leaves. ``place`` is its ``worker_index`` and ``vector_index``."""
    quiet_if_asked()
    maker = _constructor_of(update)
    if isinstance(maker, MakeFromCreator):
        close_env(old_env)
        env = maker(seed, place)
    elif maker is not None and _has_seed_parameter(maker):
        close_env(old_env)
        env = maker(seed=seed)
    else:
        env = update(old_env)
    if not is_env(env):
        raise TypeError(f"The env factory or update returned {reprlib.repr(env)}, not an env.")
    return env


def takes_seed(update: EnvUpdate) -> bool:
    maker = _constructor_of(update)
    if isinstance(maker, MakeFromCreator):
        return "seed" not in maker.config and _has_seed_parameter(maker.creator)
    return maker is not None and _has_seed_parameter(maker)


def _constructor_of(update: EnvUpdate) -> Callable[..., object] | None:
    if isinstance(update, NewEnvUpdate) and type(update).__call__ is NewEnvUpdate.__call__:
        return update.env_constructor
    return None


def _has_seed_parameter(maker: Callable[..., object]) -> bool:
    if isinstance(maker, functools.partial) and "seed" in maker.keywords:
        return False  # the user has chosen it
    parameter = (parameters_of(maker) or {}).get("seed")
    return parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY


def replaces(update: EnvUpdate | None) -> bool:
    """Whether the result owes nothing to the old env."""
    return type(update) in (NewEnvUpdate, ExistingEnvUpdate)


def is_env(obj: object) -> bool:
    return not isinstance(obj, type) and hasattr(obj, "step") and hasattr(obj, "reset")


def close_env(env: object) -> None:
    if hasattr(env, "close"):
        awaited(env.close())


def close_or_warn(env: object) -> None:
    """For an env that is no longer needed, whose error must not keep others from closing."""
    warn_if_raises(functools.partial(close_env, env))


def warn_if_raises(close: Callable[[], object]) -> None:
    try:
        close()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        logging.getLogger("mpsampler").warning("An env raised while closing.", exc_info=True)
    report_closing()


def layers_of(env: object) -> list[Any]:
    """The env's wrappers from the outside in, then the env."""
    layers: list[Any] = [env]
    while _is_wrapper(layer := layers[-1]):
        layers.append(layer.aec_env if "aec_env" in vars(layer) else layer.env)
    return layers


def sub_envs_of(env: object) -> list[Any]:
    """The envs inside a vector env, if they are objects in this process."""
    inner = layers_of(env)[-1]
    return inner.envs if isinstance(inner, gymnasium.vector.SyncVectorEnv) else []


def _is_wrapper(env: object) -> bool:
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return True
    modules = (cls.__module__ for cls in type(env).__mro__)
    return any(module.startswith(_PETTINGZOO_WRAPPERS) for module in modules)


def attribute_of(env: object, name: str) -> Any:
    """An attribute of the outermost layer that has it; gymnasium's wrappers forward nothing."""
    *wrappers, inner = layers_of(env)
    return getattr(next((layer for layer in wrappers if hasattr(layer, name)), inner), name)
