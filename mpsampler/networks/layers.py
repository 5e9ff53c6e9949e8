"""Torch layers from an encoder's features to a vector."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler.data.nest import Array
from mpsampler.networks.encoding import Encoder

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Shape = tuple[int, ...]

#: A ``[channels, kernel, stride]`` for each layer. A kernel or stride may be ``[height, width]``.
Filters = Sequence[Sequence[Any]]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "linear": nn.Identity}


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


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, -3)


class Branches(nn.Module):
    """Convolves the images among a flat vector's columns, and passes on the other columns."""

    def __init__(self, encoder: Encoder, filters: Sequence[Filters], activation: str) -> None:
        super().__init__()
        self.widths = [spaces.flatdim(space) for space in encoder.part_spaces]
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Unflatten(1, space.shape), *image_layers(space.shape, own, activation))
            if own
            else nn.Identity()
            for space, own in zip(encoder.part_spaces, filters, strict=True)
        )

    def forward(self, features: Tensor) -> Tensor:
        parts = zip(self.branches, features.split_with_sizes(self.widths, 1), strict=True)
        return torch.cat([branch(part) for branch, part in parts], 1)


def image_layers(shape: Shape, filters: Filters, activation: str) -> nn.Sequential:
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


def _initialise(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """A fixed count also keeps results from depending on the machine's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Layers built within this are on the CPU, and their weights depend on the seed alone."""
    with torch.random.fork_rng(devices=[]), threads(1), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def copy_to(network: ModuleT, device: torch.device) -> ModuleT:
    """``to`` also puts a recurrent layer's weights back into the one block that cuDNN wants."""
    return copy.deepcopy(network).to(device)


def weights_of(network: nn.Module) -> dict[str, Array]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def load(network: nn.Module, weights: Mapping[str, Array]) -> None:
    network.load_state_dict({name: torch.tensor(x, device="cpu") for name, x in weights.items()})
