"""The base of the policies whose network is a torch module, and exporting them."""

import copy
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler import EnvSpec
from mpsampler.data.nest import Array
from mpsampler.networks import layers
from mpsampler.networks.encoding import Encoder
from mpsampler.networks.numpy_forward import (
    NumpyForward,
    is_unmodified,
    torch_is_unmodified,
)
from mpsampler.train import bodies
from mpsampler.train.policies import Policy, Weights
from mpsampler.train.rllib.model_v2 import ModelV2Body, is_model_v2

_MODEL_V2_FEATURES = 256  # RLlib's default for the layer below DQN's heads


class TorchPolicy(Policy):
    """Its ``network`` maps features to the outputs that ``ActionCoder`` describes.

    The network stays in eval mode, so that the learner sees the function that the workers ran.

    Attributes:
        value_scale: Turns the network's values into the units of the env's rewards.
        device: Where it acts. That is the CPU, but for the copy that does parent inference.
    """

    #: The keys outside ``model`` that shape the network. They join ``model_config``.
    _network_keys: ClassVar[tuple[str, ...]] = ()
    value_scale = 1.0
    device = torch.device("cpu")
    has_model_v2 = False  # for pickles that do not say

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        super().__init__(spec, config, seed)
        self.model_config |= {key: config[key] for key in self._network_keys}
        self.has_model_v2 = is_model_v2(self.model_config["custom_model"])
        if self.has_model_v2:
            filtered = self.encoder.expects_filter
            self.encoder = Encoder(spec.observation_space, filtered=filtered, raw=True)
        self.network: Any = self._new_network(seed)
        if self.model_config["custom_model"] is not None:
            del self.model_config["custom_model"]  # workers need only what it has built

    def make_body(self) -> tuple[nn.Module, int]:
        if not self.has_model_v2:
            return bodies.make_body(self.encoder, self.model_config, self.version)
        body = ModelV2Body(self, [_MODEL_V2_FEATURES, *self.model_config.get("hiddens", ())][-1])
        return body, body.width

    @property
    def model(self) -> nn.Module:
        """RLlib's name for ``network``. With a ``TorchModelV2``, it is your own instance."""
        model: nn.Module = self.network.body.model if self.has_model_v2 else self.network
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.device.type != "cpu":
            self.network.to(self.device)  # see ``layers.copy_to``

    def to(self, device: str) -> None:
        self.network, self.device = self.network.to(device), torch.device(device)

    def set_param_values(self, weights: Mapping[str, Any]) -> None:
        if self.device.type == "cpu":
            super().set_param_values(weights)
        else:
            self.check_weights(weights)
            layers.load(self.network, weights)

    def adopt(self, signature: Mapping[str, Any]) -> None:
        before = bodies.choose_filters(self.encoder, self.model_config, self.version)
        super().adopt(signature)
        filters = bodies.choose_filters(self.encoder, self.model_config, self.version)
        if filters != before and "custom_model" in self.model_config:
            self.network = self._new_network(0)

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        batch = torch.export.Dim("batch")
        with warnings.catch_warnings(), self.device:
            module, inputs = self._exported(preprocessing)
            # A TorchModelV2 keeps activations for its value_function, which is not exported.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            program = torch.export.export(module, inputs, dynamic_shapes=[{0: batch}] * len(inputs))
        path = directory / "model.pt2"
        with path.open("xb") as file:
            torch.export.save(program, file)
        return path

    def _build(self) -> nn.Module:
        raise NotImplementedError

    @functools.cached_property
    def _numpy_layers(self) -> tuple[NumpyForward, NumpyForward]:
        return NumpyForward(), NumpyForward()

    def _in_numpy(self, features: Array) -> Array | None:
        """``head(body(features))``, for plain MLPs. Version 1 keeps torch's exact rounding."""
        network, (body, head) = self.network, self._numpy_layers
        plain = self.version > 1 and is_unmodified(network) and torch_is_unmodified()
        hidden = body(network.body, features) if plain and features.dtype != np.uint8 else None
        return None if hidden is None else head(network.head, hidden)

    def _tensor(self, features: Array) -> Tensor:
        """Pixels move to the device as bytes."""
        return layers.as_floats(torch.from_numpy(features).to(self.device))

    def _new_network(self, seed: int) -> nn.Module:
        with layers.seeded(seed):
            return self._build().float().eval()

    def _arrays(self) -> Weights:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.network.state_dict().items()}

    def _exported(self, preprocessing: Mapping[str, Array]) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """The module to export, and examples of its arguments."""
        observations = torch.zeros(2, self.encoder.flat_size, dtype=torch.float32)
        return Exported(self, preprocessing), (observations,)


class Exported(nn.Module):
    """A greedy policy from flat raw observations to scores, and to numbers in the env's units."""

    columns: Tensor
    shift: Tensor
    scale: Tensor
    limit: Tensor
    to_env: Tensor

    def __init__(self, policy: TorchPolicy, preprocessing: Mapping[str, Array]) -> None:
        super().__init__()
        self.network = copy.deepcopy(policy.network).requires_grad_(False)
        actions, space = policy.actions, policy.action_space
        self.input_shape = policy.encoder.shape
        self.output_shape = space.shape if isinstance(space, spaces.Box) else (actions.n_outputs,)
        for name, array in preprocessing.items():
            self.register_buffer(name, torch.tensor(array))
        for_scores = np.repeat([[0], [1], [-np.inf], [np.inf]], actions.n_scores, axis=1)
        for_numbers = np.stack([actions.centre, actions.scale, actions.low, actions.high])
        self.register_buffer("to_env", torch.tensor(np.hstack([for_scores, for_numbers])).float())

    def forward(self, observations: Tensor) -> Any:
        return self.decode(self.network(self.encode(observations)))

    def encode(self, observations: Tensor) -> Tensor:
        x = (observations.index_select(1, self.columns) - self.shift) / self.scale
        return x.clamp(-self.limit, self.limit).float().view(-1, *self.input_shape)

    def decode(self, outputs: Tensor) -> Tensor:
        centre, scale, low, high = self.to_env.unbind()
        return (centre + scale * outputs).clamp(low, high).view(-1, *self.output_shape)
