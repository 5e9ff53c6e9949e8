"""Pickling the torch modules whose plain copies would differ from them, or from each other.

Pickled samplers refer to the class and the functions here by their names and module.
"""

import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpsampler.ipc.frames import Reduced

if TYPE_CHECKING:
    from torch import nn


def reduce(obj: Any) -> Reduced | None:
    """How to pickle ``obj``, or None for the usual way."""
    if type(obj) is types.FunctionType and _is_compiled_in_place(obj):
        return uncompiled, (vars(obj)["_torchdynamo_orig_callable"],)
    nn = getattr(sys.modules["torch"], "nn", None)
    if nn is None or not issubclass(type(obj), nn.Module):
        return None
    if type(obj) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        return undistributed, (obj.module, obj.training)
    if isinstance(obj, nn.modules.lazy.LazyModuleMixin):
        fix_lazy_weights(obj)
    return None


def _is_compiled_in_place(function: types.FunctionType) -> bool:
    """Whether it comes from ``torch.compile``, and importing a module would not make it again."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return False
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    by_value = found is not function or function.__module__ == "__main__"
    return by_value and "_torchdynamo_orig_callable" in vars(function)


def uncompiled(function: Callable[..., object]) -> Callable[..., object]:
    return function


def undistributed(module: "nn.Module", training: bool) -> "nn.Module":
    """A wrapper with the same ``state_dict`` that needs no process group and no other device."""
    from torch import nn

    wrapper = nn.DataParallel.__new__(nn.DataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.training = module, [], training
    return wrapper


def fix_lazy_weights(layer: Any) -> None:
    """Have a lazy layer and all its copies draw the same weights, whenever each first runs."""
    if layer.has_uninitialized_params() and "initialize_parameters" not in vars(layer):
        seed = int(sys.modules["torch"].randint(2**62, (), device="cpu"))
        layer.initialize_parameters = SeededInitialiser(layer, seed)


class SeededInitialiser:
    """Stands in once for a lazy layer's ``initialize_parameters``."""

    def __init__(self, layer: Any, seed: int) -> None:
        self._layer, self._seed = layer, seed

    def __call__(self, *args: object, **kwargs: object) -> None:
        torch, layer = sys.modules["torch"], self._layer
        gpus = {weight.device.index for weight in layer.parameters() if weight.is_cuda}
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(self._seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(self._seed)
            type(layer).initialize_parameters(layer, *args, **kwargs)
        del layer.initialize_parameters
