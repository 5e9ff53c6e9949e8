"""Torch layers built from the ``model`` config."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler.data.arguments import parameters_of
from mpsampler.train.config.keys import COMMON_DEFAULTS, ConfigError
from mpsampler.train.encoding import Encoder

Shape = tuple[int, ...]

#: A ``[channels, kernel, stride]`` for each layer. A kernel or stride may be ``[height, width]``.
Filters = Sequence[Sequence[Any]]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "linear": nn.Identity}

# By the shortest side that they take. The first is from Mnih et al., 2015.
_DEFAULT_FILTERS: dict[int, Filters] = {
    36: [[32, 8, 4], [64, 4, 2], [64, 3, 1]],
    16: [[16, 4, 2], [32, 3, 2]],
}


def as_floats(features: Tensor) -> Tensor:
    """Pixels stay bytes until here, which keeps batches four times smaller."""
    return features / 255 if features.dtype == torch.uint8 else features


def linear(n_in: int, n_out: int, gain: float) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    _initialise(layer, gain)
    return layer


def hidden_layers(width: int, sizes: Sequence[int], activation: str) -> Iterator[nn.Module]:
    for size in sizes:
        yield linear(width, size, math.sqrt(2))
        yield _ACTIVATIONS[activation]()
        width = size


def make_body(encoder: Encoder, model: Mapping[str, Any], version: int) -> tuple[nn.Module, int]:
    """The layers from an observation to a vector of features, and the length of that."""
    shape, custom = encoder.shape, model["custom_model"]
    if model["custom_model_config"] and (custom is None or isinstance(custom, nn.Module)):
        raise ConfigError("The config key 'model.custom_model_config' needs a function to call.")
    if custom is not None:
        body = _custom_body(shape, model)
        return body, _width(body.float().eval(), shape, "custom_model")
    filters = choose_filters(encoder, model, version)
    if model["conv_filters"] and not any(filters):
        raise ConfigError(
            "The config key 'model.conv_filters' needs 3 axes, or 2 for a grey image, or 4 for a "
            f"stack of frames. The observations are {encoder.describe()}."
        )
    layers = nn.Sequential()
    if len(shape) > 1:
        layers.extend(_image_layers(shape, filters[0], model["conv_activation"]))
    elif any(filters):
        layers.append(_Branches(encoder, filters, model["conv_activation"]))
    width, sizes = _width(layers, shape, "conv_filters"), model["hidden_sizes"]
    layers.extend(nn.Sequential(*hidden_layers(width, sizes, model["activation"])))
    return layers, sizes[-1] if sizes else width


def choose_filters(encoder: Encoder, model: Mapping[str, Any], version: int) -> list[Filters]:
    """The convolutions for each of the observation's arrays: none, unless it is an image."""
    alone, given = len(encoder.part_spaces) == 1, model["conv_filters"]

    def choose(space: Any) -> Filters:
        axes, is_bytes = len(space.shape), space.dtype == np.uint8
        if not (isinstance(space, spaces.Box) and 2 <= axes <= 4):
            return []
        if given is not None:
            return list(given) if alone or is_bytes or axes > 2 else []
        side = sorted(space.shape)[-2]
        if version == 1:
            return _DEFAULT_FILTERS[36] if alone and is_bytes and axes == 3 and side >= 36 else []
        fitting = (own for least, own in _DEFAULT_FILTERS.items() if side >= least)
        return next(fitting, []) if is_bytes or axes > 2 else []

    return [choose(space) for space in encoder.part_spaces]


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, -3)


class _Branches(nn.Module):
    """Convolves the images among a flat vector's columns, and passes on the other columns."""

    def __init__(self, encoder: Encoder, filters: Sequence[Filters], activation: str) -> None:
        super().__init__()
        self.widths = [spaces.flatdim(space) for space in encoder.part_spaces]
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Unflatten(1, space.shape), *_image_layers(space.shape, own, activation)
            )
            if own
            else nn.Identity()
            for space, own in zip(encoder.part_spaces, filters, strict=True)
        )

    def forward(self, features: Tensor) -> Tensor:
        parts = zip(self.branches, features.split_with_sizes(self.widths, 1), strict=True)
        return torch.cat([branch(part) for branch, part in parts], 1)


def _image_layers(shape: Shape, filters: Filters, activation: str) -> nn.Sequential:
    """From an image or a stack of frames to a vector. The shorter end axis holds the channels."""
    layers, sides = nn.Sequential(), shape[-2:]
    if filters and len(shape) == 2:
        layers.append(nn.Unflatten(1, (1, shape[0])))
        channels = 1
    elif filters:
        channels = min(shape[-3], shape[-1])
        if shape[-1] == channels:
            layers.append(_ChannelsFirst())
            sides = shape[-3:-1]
        if len(shape) == 4:
            layers.append(nn.Flatten(1, 2))
            channels *= shape[0]
    # RLlib writes kernels as [height, width], and pads before each layer but the last.
    n_padded = len(filters) - 1 if all(np.ndim(kernel) for _, kernel, _ in filters) else 0
    for index, (out, kernel, stride) in enumerate(filters):
        if index < n_padded:
            padding, sides = _same_padding(sides, kernel, stride)
            layers.append(padding)
        convolution = nn.Conv2d(channels, out, kernel, stride)
        _initialise(convolution, math.sqrt(2))
        layers.append(convolution).append(_ACTIVATIONS[activation]())
        channels = out
    return layers.append(nn.Flatten())


def _same_padding(sides: Shape, kernel: Any, stride: Any) -> tuple[nn.Module, Shape]:
    """The padding after which a convolution divides each side by its stride, and those sides."""
    outputs = np.ceil(np.divide(sides, stride)).astype(int)
    high, wide = np.maximum((outputs - 1) * stride + kernel - np.array(sides), 0).tolist()
    edges = wide // 2, wide - wide // 2, high // 2, high - high // 2
    return nn.ZeroPad2d(edges), tuple(outputs)


def _custom_body(shape: Shape, model: Mapping[str, Any]) -> nn.Module:
    usual_sizes = COMMON_DEFAULTS["model"]["hidden_sizes"]
    if model["conv_filters"] or model["hidden_sizes"] not in ([], usual_sizes):
        raise ConfigError(
            "The config key 'model.custom_model' replaces 'model.hidden_sizes' and "
            "'model.conv_filters'. Leave those out."
        )
    custom, keywords = model["custom_model"], model["custom_model_config"]
    if isinstance(custom, nn.Module):
        return copy.deepcopy(custom)
    if {"action_space", "num_outputs"} <= set(parameters_of(custom) or ()) - set(keywords):
        raise ConfigError(
            "The config key 'model.custom_model' has the arguments of RLlib's TorchModelV2. Make "
            "it a subclass of mpsampler.train.TorchModelV2."
        )
    body = custom(shape, **keywords)
    if not isinstance(body, nn.Module):
        raise ConfigError(f"The config key 'model.custom_model' built {body!r}, not a module.")
    return body


def _initialise(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def _width(body: nn.Module, shape: Shape, key: str) -> int:
    try:
        with torch.no_grad():
            features = body(torch.zeros(2, *shape))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"The config key 'model.{key}' does not fit {shape}: {cause}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise ConfigError(f"The config key 'model.{key}' must give a (batch, features) tensor.")
    return features.shape[1]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """A fixed count also keeps results from depending on the machine's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
