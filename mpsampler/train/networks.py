"""What PPO and DQN share: torch layers built from the ``model`` config, and their training."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler import EnvSpec
from mpsampler.train.adam import Adam
from mpsampler.train.config import COMMON_DEFAULTS, ConfigError
from mpsampler.train.encoding import Array, Encoder
from mpsampler.train.policies import Policy, Weights

_ATARI_FILTERS = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
_ATARI_SMALLEST = 36


class TorchPolicy(Policy):
    """Its ``network`` maps features to a score for each action, or to the best action.

    The network stays in eval mode, so that the learner sees the function that the workers ran.
    """

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        super().__init__(spec, config, seed)
        with torch.random.fork_rng(devices=[]), threads(1):
            torch.default_generator.manual_seed(seed)
            self.network: Any = self._build(config).float().eval()
        del self.model["custom_model"]  # workers need only what it has built

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        module = _Exported(self, preprocessing)
        example = torch.zeros(2, self.encoder.flat_size, dtype=torch.float32)
        batch = torch.export.Dim("batch")
        program = torch.export.export(module, (example,), dynamic_shapes=({0: batch},))
        path = directory / "model.pt2"
        with path.open("xb") as file:
            torch.export.save(program, file)
        return path

    def _build(self, config: Mapping[str, Any]) -> nn.Module:
        raise NotImplementedError

    def _arrays(self) -> Weights:
        return {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}


class _Exported(nn.Module):
    columns: Tensor
    shift: Tensor
    scale: Tensor
    limit: Tensor
    bounds: Tensor | None

    def __init__(self, policy: TorchPolicy, preprocessing: Mapping[str, Array]) -> None:
        super().__init__()
        self.network = copy.deepcopy(policy.network).requires_grad_(False)
        self.shape = policy.encoder.shape
        for name, array in preprocessing.items():
            self.register_buffer(name, torch.tensor(array))
        space = policy.action_space
        boxed = isinstance(space, spaces.Box)
        self.register_buffer(
            "bounds", torch.tensor(np.stack([space.low, space.high])) if boxed else None
        )

    def forward(self, observations: Tensor) -> Tensor:
        x = (observations.index_select(1, self.columns) - self.shift) / self.scale
        outputs: Tensor = self.network(
            x.clamp(-self.limit, self.limit).float().view(-1, *self.shape)
        )
        if self.bounds is None:
            return outputs
        return outputs.view(-1, *self.bounds.shape[1:]).clamp(self.bounds[0], self.bounds[1])


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


def as_tensor(features: Array) -> Tensor:
    """Pixels stay bytes until here, which keeps batches and replay four times smaller."""
    tensor = torch.from_numpy(features)
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor


def masked(scores: Tensor, mask: Array | None) -> Tensor:
    """Illegal actions get a huge negative score; minus infinity would make the entropy NaN."""
    return scores if mask is None else scores.masked_fill(torch.from_numpy(~mask), -1e30)


def linear(n_in: int, n_out: int, gain: float) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_body(encoder: Encoder, model: Mapping[str, Any]) -> tuple[nn.Module, int]:
    """The layers from an observation to a vector of features, and the length of that."""
    shape, custom, filters = encoder.shape, model["custom_model"], model["conv_filters"]
    is_module = isinstance(custom, nn.Module)
    if model["custom_model_config"] and (custom is None or is_module):
        raise ConfigError("The config key 'model.custom_model_config' needs a function to call.")
    if custom is not None:
        if filters or model["hidden_sizes"] not in ([], COMMON_DEFAULTS["model"]["hidden_sizes"]):
            raise ConfigError(
                "The config key 'model.custom_model' replaces 'model.hidden_sizes' and "
                "'model.conv_filters'. Leave those out."
            )
        body = copy.deepcopy(custom) if is_module else custom(shape, **model["custom_model_config"])
        if not isinstance(body, nn.Module):
            raise ConfigError(f"The config key 'model.custom_model' built {body!r}, not a module.")
        return body, _width(body.float().eval(), shape, "custom_model")
    if filters is None and encoder.is_image and sorted(shape)[1] >= _ATARI_SMALLEST:
        filters = _ATARI_FILTERS
    layers = nn.Sequential(*_convolutions(shape, filters)) if filters else nn.Sequential()
    if len(shape) > 1:
        layers.append(nn.Flatten())
    width = _width(layers, shape, "conv_filters")
    for size in model["hidden_sizes"]:
        layers.append(linear(width, size, math.sqrt(2)))
        layers.append(nn.Tanh() if model["activation"] == "tanh" else nn.ReLU())
        width = size
    return layers, width


def _convolutions(shape: tuple[int, ...], filters: list[list[int]]) -> Iterator[nn.Module]:
    if len(shape) != 3:
        raise ConfigError(f"The config key 'model.conv_filters' needs 3 axes, not shape {shape}.")
    channels = min(shape[0], shape[2])
    if shape[2] == channels:
        yield _ChannelsFirst()
    for out, kernel, stride in filters:
        yield nn.Conv2d(channels, out, kernel, stride)
        yield nn.ReLU()
        channels = out


def _width(body: nn.Module, shape: tuple[int, ...], key: str) -> int:
    try:
        with torch.no_grad():
            features = body(torch.zeros(2, *shape))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"The config key 'model.{key}' does not fit {shape}: {cause}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise ConfigError(f"The config key 'model.{key}' must give a (batch, features) tensor.")
    return features.shape[1]


class Optimiser(Adam):
    """Adam for a network, whose weights and gradients it makes views of two flat arrays."""

    def __init__(self, network: nn.Module, lr: float, epsilon: float) -> None:
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._values = np.concatenate([weight.detach().numpy().ravel() for weight in weights])
        self._gradient = np.zeros_like(self._values)
        super().__init__(len(self._values), lr, epsilon)
        end = 0
        for weight in weights:
            own = slice(end, end := end + weight.numel())
            weight.data = torch.from_numpy(self._values[own]).view(weight.shape)
            weight.grad = torch.from_numpy(self._gradient[own]).view(weight.shape)

    def minimise(self, loss: Tensor, max_norm: float | None) -> None:
        self._gradient.fill(0)
        torch.autograd.backward(loss)
        self.step(self._values, self._gradient, max_norm)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """A fixed count also keeps results from depending on the machine's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
