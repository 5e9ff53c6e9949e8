"""The state that an env loses when it is built again."""

from collections.abc import Iterable

from gymnasium import Env

from mpsampler.envs.reachable import MOST_OBJECTS, held_by
from mpsampler.envs.updates import layers_of

_BESIDE_A_MEAN = "count", "n", "std", "var"


def running_statistics(envs: Iterable[object]) -> tuple[str, ...]:
    """The names of the wrappers that adapt to the data they see, such as NormalizeObservation."""
    layers = [layer for env in envs for layer in layers_of(env)]
    layers += [inner for inner in held_by(layers, (), MOST_OBJECTS) if issubclass(type(inner), Env)]
    return tuple(dict.fromkeys(type(layer).__name__ for layer in layers if _adapts(layer)))


def _adapts(layer: object) -> bool:
    """Whether it, or an attribute of it, keeps a running mean."""
    own = getattr(layer, "__dict__", {})
    states = [own, *(getattr(value, "__dict__", {}) for value in own.values())]
    for state in states:
        names = {str(name).lstrip("_") for name in state}
        for prefix in [name.removesuffix("mean") for name in names if name.endswith("mean")]:
            if "noise" not in prefix and names & {prefix + end for end in _BESIDE_A_MEAN}:
                return True
    return False
