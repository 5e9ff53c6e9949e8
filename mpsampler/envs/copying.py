"""The state that an env loses when it is built again."""

from collections.abc import Iterable
from typing import Any

from gymnasium import Env

from mpsampler.envs.updates import layers_of, sub_envs_of

_BESIDE_A_MEAN = "count", "n", "std", "var"


def running_statistics(envs: Iterable[Any]) -> tuple[str, ...]:
    """The names of the wrappers that adapt to the data they see, such as NormalizeObservation."""
    layers = [layer for env in envs for own in (env, *sub_envs_of(env)) for layer in layers_of(own)]
    layers += [inner for layer in layers for env in _held_envs(layer) for inner in layers_of(env)]
    return tuple(dict.fromkeys(type(layer).__name__ for layer in layers if _adapts(layer)))


def _held_envs(layer: Any) -> list[Env[Any, Any]]:
    """Such as a multi-agent env keeps for its agents: in attributes, or in lists or dicts."""
    owner = layer.env if hasattr(type(layer), "is_adapter") else layer
    found = []
    for name, value in getattr(owner, "__dict__", {}).items():
        items = list(value.values()) if isinstance(value, dict) else value
        items = items if isinstance(items, list | tuple) else [items] * (name != "env")
        found += [item for item in items if isinstance(item, Env)]
    return found


def _adapts(layer: Any) -> bool:
    """Whether it, or an attribute of it, keeps a running mean."""
    own = getattr(layer, "__dict__", {})
    states = [own, *(getattr(value, "__dict__", {}) for value in own.values())]
    for state in states:
        names = {str(name).lstrip("_") for name in state}
        for prefix in [name.removesuffix("mean") for name in names if name.endswith("mean")]:
            if "noise" not in prefix and names & {prefix + end for end in _BESIDE_A_MEAN}:
                return True
    return False
