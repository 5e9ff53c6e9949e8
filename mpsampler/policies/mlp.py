"""Multilayer perceptrons in numpy, and a policy that needs nothing more."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from mpsampler.data.nest import Array
from mpsampler.data.spec import AnySpace
from mpsampler.networks.actions import refuse_nan

Activation = Callable[[Array], Array]

ACTIVATIONS: dict[str, Activation] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "linear": lambda x: x,
}


class Layer(NamedTuple):
    """``activation(x @ weight + bias)``. The arrays may be views of another library's weights."""

    weight: Array
    bias: Array | None
    activation: Activation | None


_Layer = tuple[Array, Array | None, Activation | None]  # far quicker to make at every step


def forward(layers: Sequence[_Layer], x: Array) -> Array:
    """The outputs for a batch of vectors, or for a flat array of indices as one-hot vectors."""
    for weight, bias, activation in layers:
        x = weight[x] if x.ndim == 1 else x.dot(weight)  # half of what @ costs for few rows
        if bias is not None:
            x += bias
        if activation is not None:
            x = activation(x)
    return x


def initial_weights(
    sizes: Sequence[int], draw: Callable[[tuple[int, int]], Array]
) -> dict[str, Array]:
    """``w0``, ``b0``, ``w1`` and so on, for these widths. ``draw`` gives standard normals."""
    weights = {}
    for layer, (n_in, n_out) in enumerate(itertools.pairwise(sizes)):
        # A small last layer starts a policy close to uniform.
        scale = (0.01 if layer == len(sizes) - 2 else 1.0) / math.sqrt(n_in)
        weights[f"w{layer}"] = (scale * draw((n_in, n_out))).astype(np.float32)
        weights[f"b{layer}"] = np.zeros(n_out, np.float32)
    return weights


def layers_of(weights: Mapping[str, Array], depth: int, activation: Activation) -> list[_Layer]:
    """The layers of weights that are named as by ``initial_weights``. The last one is linear."""
    return [
        (weights[f"w{i}"], weights[f"b{i}"], activation if i < depth - 1 else None)
        for i in range(depth)
    ]


class MLPPolicy:
    """A tanh network that samples its actions: categorical for Discrete, Gaussian for Box.

    It reports each action's ``log_prob``. Gaussian actions are not clipped to the space.

    Args:
        observation_space: A Box, which is flattened, or a Discrete, which is one-hot encoded.
        action_space: A Discrete or a Box of floats.
        hidden_sizes: The widths of the hidden layers.
        seed: Seeds the initial weights. A sampler seeds the choice of actions.
    """

    stateless = True

    def __init__(
        self,
        observation_space: AnySpace,
        action_space: AnySpace,
        hidden_sizes: Sequence[int] = (64, 64),
        seed: int | None = 0,
    ) -> None:
        for space in observation_space, action_space:
            if not isinstance(space, spaces.Box | spaces.Discrete):
                raise TypeError(f"MLPPolicy handles Box and Discrete spaces, not {space}.")
        self._observation_space = observation_space
        self._action_space = action_space
        self._rng = np.random.default_rng(seed)
        sizes = [spaces.flatdim(observation_space), *hidden_sizes, spaces.flatdim(action_space)]
        self._depth = len(sizes) - 1
        self._params = initial_weights(sizes, self._rng.standard_normal)
        if isinstance(action_space, spaces.Box):
            self._params["log_std"] = np.zeros(sizes[-1], np.float32)

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Array]]:
        outputs = self._forward(np.asarray(observations))
        refuse_nan(outputs.sum())
        space = self._action_space
        if isinstance(space, spaces.Discrete):
            choices = (outputs + self._rng.gumbel(size=outputs.shape)).argmax(axis=1)
            chosen = outputs[np.arange(len(choices)), choices]
            return choices + space.start, {
                "log_prob": chosen - np.logaddexp.reduce(outputs, axis=1)
            }
        log_std = self._params["log_std"]
        noise = self._rng.standard_normal(outputs.shape, np.float32)
        actions = (outputs + noise * np.exp(log_std)).reshape(-1, *(space.shape or ()))
        log_prob = -(0.5 * noise**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(axis=1)
        return actions, {"log_prob": log_prob}

    def get_param_values(self) -> dict[str, Array]:
        return {name: values.copy() for name, values in self._params.items()}

    def set_param_values(self, params: Mapping[str, Array]) -> None:
        expected = {name: values.shape for name, values in self._params.items()}
        if not isinstance(params, Mapping) or expected != {k: np.shape(params[k]) for k in params}:
            raise ValueError(f"MLPPolicy needs a dict of parameters with the shapes {expected}.")
        self._params = {name: np.array(params[name], np.float32) for name in expected}

    def _forward(self, observations: Array) -> Array:
        space = self._observation_space
        if isinstance(space, spaces.Discrete):
            x = observations - space.start
        else:
            x = observations.reshape(len(observations), -1).astype(np.float32)
        return forward(layers_of(self._params, self._depth, np.tanh), x)
