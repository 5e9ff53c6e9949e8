"""A network's body, built from the ``model`` config."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler.data.arguments import parameters_of
from mpsampler.networks.encoding import Encoder
from mpsampler.networks.layers import Branches, Filters, Shape, hidden_layers, image_layers
from mpsampler.train.config.keys import COMMON_DEFAULTS, ConfigError

# By the shortest side that they take. The first is from Mnih et al., 2015.
_DEFAULT_FILTERS: dict[int, Filters] = {
    36: [[32, 8, 4], [64, 4, 2], [64, 3, 1]],
    16: [[16, 4, 2], [32, 3, 2]],
}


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
        layers.extend(image_layers(shape, filters[0], model["conv_activation"]))
    elif any(filters):
        layers.append(Branches(encoder, filters, model["conv_activation"]))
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
