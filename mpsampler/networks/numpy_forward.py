"""Computing a plain torch MLP in numpy, which has far less overhead on a few rows."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from mpsampler.data.nest import Array
from mpsampler.policies import mlp


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # exp would overflow


#: Each takes the module, for its settings, and the input.
_ACTIVATIONS: dict[type, Callable[[Any, Array], Array]] = {
    nn.Tanh: lambda _, x: np.tanh(x),
    nn.ReLU: lambda _, x: np.maximum(x, 0),
    nn.LeakyReLU: lambda module, x: np.where(x > 0, x, module.negative_slope * x),
    nn.ELU: lambda module, x: np.maximum(x, 0) + module.alpha * np.expm1(np.minimum(x, 0)),
    nn.Sigmoid: lambda _, x: _sigmoid(x),
    nn.SiLU: lambda _, x: x * _sigmoid(x),
}


def is_unmodified(module: nn.Module) -> bool:
    """Whether calling the module runs only its class's ``forward``."""
    own = module.__dict__
    return not (own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own)


def torch_is_unmodified() -> bool:
    """Whether no global hook or autocast changes what every module computes."""
    hooks = nn.modules.module
    return not (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or torch.is_autocast_enabled("cpu")
    )


class NumpyForward:
    """Runs a module through views of its weights, so that updates in place need no copy.

    The module is inspected at every call, because its owner may add a hook, replace a layer or
    move it to another device at any time.
    """

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._layers: list[mlp.Layer] = []
        self._flattens = False

    def __reduce__(self) -> tuple[Any, ...]:
        return NumpyForward, ()  # copies of the views would not follow the copied weights

    def __call__(self, module: nn.Module | None, x: Array) -> Array | None:
        """``module(x)``, or None if only torch can compute it."""
        parts: list[Any] = []
        if not _list_parts([module], parts):
            return None
        if parts != self._parts:
            self._translate([part for part in parts if isinstance(part, nn.Module)])
            self._parts = parts
        if self._flattens and x.ndim > 2:
            x = x.reshape(len(x), -1)
        if not self._layers or x.shape[1:] != self._layers[0].weight.shape[:1]:
            return None
        return mlp.forward(self._layers, x.astype(self._layers[0].weight.dtype, copy=False))

    def _translate(self, modules: list[nn.Module]) -> None:
        first = modules[0] if modules else None
        self._flattens = type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1)
        self._layers = []
        layers: list[mlp.Layer] = []
        for module in modules[self._flattens :]:
            if type(module) is nn.Linear and all(map(_has_view, module.parameters())):
                bias = None if module.bias is None else _view(module.bias)
                layers.append(mlp.Layer(_view(module.weight).T, bias, None))
            elif type(module) in _ACTIVATIONS and layers and layers[-1].activation is None:
                activation = functools.partial(_ACTIVATIONS[type(module)], module)
                layers[-1] = layers[-1]._replace(activation=activation)
            else:
                return
        self._layers = layers


def _list_parts(modules: Iterable[Any], parts: list[Any]) -> bool:
    """Append the layers, and where their weights lie. False if one is of an unknown kind."""
    for module in modules:
        kind = type(module)
        if not is_unmodified(module):
            return False
        if kind is nn.Linear:
            weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
            if type(weight) is not nn.Parameter or "bias" in module.__dict__:
                return False
            parts += module, weight.data_ptr(), weight.stride(), weight.shape
            parts.append(bias is not None and bias.data_ptr())
        elif kind in _ACTIVATIONS or kind is nn.Flatten:
            parts.append(module)
        elif kind is nn.Sequential:
            if not _list_parts(module._modules.values(), parts):
                return False
        elif kind is not nn.Identity:
            return False
    return True


def _view(tensor: torch.Tensor) -> Array:
    return np.from_dlpack(tensor.detach())  # Tensor.numpy would forbid resizing it for good


def _has_view(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)
