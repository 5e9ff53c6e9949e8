"""What the trainers' policies share, and the one that needs only numpy."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mpsampler import EnvSpec
from mpsampler.train.config import ConfigError
from mpsampler.train.encoding import Array, Encoder, Inputs, describe_actions

Weights = dict[str, Array]


class Policy:
    """A network between an encoder and an action space, in the form that samplers take.

    Attributes:
        explore: Whether it samples its actions, or takes the best.
        reports_value: Whether it gives the agent info "value", if it has an estimate.
    """

    stateless = True

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        space: Any = spec.action_space
        self.discrete = isinstance(space, spaces.Discrete)
        if not (self.discrete or (isinstance(space, spaces.Box) and space.dtype.kind == "f")):
            raise ValueError(f"Trainers need Discrete actions or a Box of floats, not {space}.")
        self.action_space = space
        self.n_outputs = spaces.flatdim(space)
        filtered = config["observation_filter"] != "NoFilter"
        self.encoder = Encoder(spec.observation_space, filtered=filtered)
        self.model = dict(config["model"])
        self.explore, self.reports_value = True, False
        self.rng = np.random.default_rng(seed)

    def get_actions(self, observations: Any) -> tuple[Array, dict[str, Array]]:
        """The actions for a batch of observations that have passed the filter, and infos."""
        inputs = self.encoder(observations)
        if inputs.mask is not None and not (
            self.discrete and inputs.mask.shape[1:] == (self.n_outputs,)
        ):
            raise ValueError(
                f"An action_mask of shape {inputs.mask.shape[1:]} does not fit {self.action_space}."
            )
        choices, infos = self._choose(inputs)
        space = self.action_space
        if self.discrete:
            return choices + space.start, infos
        actions = choices.reshape(-1, *space.shape).clip(space.low, space.high)
        return actions.astype(space.dtype, copy=False), infos

    def set_param_values(self, weights: Mapping[str, Any]) -> None:
        self.check_weights(weights)
        for name, array in self._arrays().items():
            array[...] = weights[name]

    def get_param_values(self) -> Weights:
        return {name: array.copy() for name, array in self._arrays().items()}

    def check_weights(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise ValueError(f"Weights must be a dict of arrays, not a {type(weights).__name__}.")
        ours = {name: array.shape for name, array in self._arrays().items()}
        theirs = {name: np.shape(array) for name, array in weights.items()}
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"The weight {name!r} is {theirs.get(name, 'absent')}, but in this model it "
                    f"is {ours.get(name, 'absent')}."
                )

    def signature(self) -> dict[str, Any]:
        """What must match, besides their shapes, for weights to mean the same elsewhere."""
        return {
            "observations": self.encoder.describe(),
            "actions": describe_actions(self.action_space),
            "activation": self.model["activation"],
            "conv_filters": self.model["conv_filters"],
        }

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        """Write a file that acts without mpsampler. See ``Encoder.as_arrays`` for the input."""
        raise NotImplementedError

    def _arrays(self) -> Weights:
        """The weights themselves, not copies."""
        raise NotImplementedError

    def _choose(self, inputs: Inputs) -> tuple[Array, dict[str, Array]]:
        """An index, or an unclipped vector, for each row; and the agent infos."""
        raise NotImplementedError

    def _pick(self, scores: Array, mask: Array | None, *, sample: bool) -> Array:
        """The best legal index, or a draw from the softmax of the legal scores."""
        if sample:
            scores = scores + self.rng.gumbel(size=scores.shape)
        best: Array = (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(axis=1)
        return best


class NumpyPolicy(Policy):
    """An MLP. It explores by the softmax of its scores, or with Gaussian noise."""

    _NOISE = 0.1

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        super().__init__(spec, config, seed)
        for key in "conv_filters", "custom_model", "custom_model_config":
            if self.model[key]:
                raise ConfigError(f"The config key 'model.{key}' needs a torch trainer.")
        sizes = [math.prod(self.encoder.shape), *self.model["hidden_sizes"], self.n_outputs]
        self._depth = len(sizes) - 1
        self._weights: Weights = {}
        for layer, shape in enumerate(itertools.pairwise(sizes)):
            gain = 0.01 if layer == self._depth - 1 else 1.0
            weight = self.rng.standard_normal(shape, np.float32)
            self._weights[f"w{layer}"] = weight * (gain / math.sqrt(shape[0]))
            self._weights[f"b{layer}"] = np.zeros(shape[1], np.float32)

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        arrays: dict[str, Any] = {**preprocessing, **self._weights}
        if not self.discrete:
            arrays |= {"low": self.action_space.low, "high": self.action_space.high}
        path = directory / "model.npz"
        with path.open("xb") as file:
            np.savez(file, format_version=1, activation=self.model["activation"], **arrays)
        return path

    def _arrays(self) -> Weights:
        return self._weights

    def _choose(self, inputs: Inputs) -> tuple[Array, dict[str, Array]]:
        x = inputs.features.reshape(len(inputs.features), -1)
        if x.dtype == np.uint8:
            x = x / np.float32(255)
        for layer in range(self._depth):
            if layer:
                x = np.tanh(x) if self.model["activation"] == "tanh" else np.maximum(x, 0)
            x = x @ self._weights[f"w{layer}"] + self._weights[f"b{layer}"]
        if self.discrete:
            return self._pick(x, inputs.mask, sample=self.explore), {}
        return (x + self.rng.normal(0, self._NOISE, x.shape) if self.explore else x), {}
