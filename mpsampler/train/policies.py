"""What the trainers' policies share, and the one that needs only numpy."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mpsampler import EnvSpec, MeanStdFilter
from mpsampler.data.nest import Array, Nest, take
from mpsampler.networks.actions import ActionCoder, Choices
from mpsampler.networks.encoding import Encoder, as_batch
from mpsampler.networks.masks import mask_of
from mpsampler.policies import mlp
from mpsampler.train.config.keys import ConfigError

Weights = dict[str, Array]

#: Version 1 has unscaled Box actions and rewards, and convolves fewer kinds of image.
VERSION = 2


class Inputs(NamedTuple):
    """An encoder's features, and which scores are legal: None if all are."""

    features: Array
    mask: Array | None


class Policy:
    """A network between an encoder and an action space, in the form that samplers take.

    Attributes:
        explore: Whether it samples its actions, or takes the best.
        reports_value: Whether it gives the agent info "value", if it has an estimate.
        version: How its weights are read. A policy from a checkpoint keeps the version it had.
        observation_filter: The one that its trainer has for it, which an export includes.
    """

    stateless = True
    version = 1  # for pickles that have none
    observation_filter: MeanStdFilter | None = None

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        self.version = VERSION
        self.action_space: Any = spec.action_space
        self.discrete = isinstance(self.action_space, spaces.Discrete)
        self.n_outputs = self.actions.n_outputs
        filtered = config["observation_filter"] != "NoFilter"
        self.encoder = Encoder(spec.observation_space, filtered=filtered)
        self.model_config = dict(config["model"])
        self.explore, self.reports_value = config.get("explore") is not False, False
        self.rng = np.random.default_rng(seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model" in state:  # a pickle from version 0.1
            state["model_config"] = state.pop("model")
        vars(self).update(state)

    def to(self, device: str) -> None:
        """Act on that device from now on, if the network is torch's. Arrays stay numpy's."""

    @functools.cached_property
    def actions(self) -> ActionCoder:
        return ActionCoder(self.action_space, scaled=self.version > 1)

    def inputs(self, observations: Nest) -> Inputs:
        return Inputs(self.encoder(observations), self.actions.legal(mask_of(observations)))

    def get_actions(self, observations: Nest) -> tuple[Nest, dict[str, Array]]:
        """The actions for a batch of observations that have passed the filter, and infos."""
        choices, infos = self._choose(self.inputs(observations))
        return self.actions.decode(choices), infos

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Array] | None = None,
        prev_action: Any = None,
        prev_reward: float | None = None,
        info: Any = None,
        *,
        explore: bool | None = None,
        observation_filter: MeanStdFilter | None = None,
        clip_actions: bool = True,
    ) -> tuple[Any, list[Array], dict[str, Any]]:
        """The action for one observation, the next recurrent state, and the agent infos.

        Args:
            obs: Filtered already, unless ``observation_filter`` is given.
            state: With ``model.use_lstm``, what the last call returned; None starts an episode.
            prev_action: Needed, like ``prev_reward``, if the model feeds it back.
            info: The env's info, which no built-in policy reads.
            explore: By default, the policy's ``explore``.
            clip_actions: RLlib's callers pass it. Actions are always within their bounds.
        """
        batch = as_batch(obs, self.encoder.space)
        if observation_filter is not None:
            batch = self.encoder.filtered(batch, observation_filter)
        before, self.explore = self.explore, self.explore if explore is None else explore
        try:
            actions, state, infos = self._act_from(batch, state, prev_action, prev_reward)
        finally:
            self.explore = before
        action = take(actions, 0)
        return int(action) if self.discrete else action, state, take(infos, 0)

    def get_initial_state(self) -> list[Array]:
        """The recurrent state at the start of an episode. It is empty without an LSTM."""
        return []

    def set_param_values(self, weights: Mapping[str, Any]) -> None:
        self.check_weights(weights)
        for name, array in self._arrays().items():
            array[...] = weights[name]

    def get_param_values(self) -> Weights:
        return {name: array.copy() for name, array in self._arrays().items()}

    def check_weights(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise ValueError(f"Weights must be a dict of arrays, not a {type(weights).__name__}.")
        ours = self._shapes()
        theirs = {name: np.shape(array) for name, array in weights.items()}
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"The weight {name!r} is {theirs.get(name, 'absent')}, but in this model it "
                    f"is {ours.get(name, 'absent')}."
                )

    def get_state(self) -> dict[str, Any]:
        """A copy of the weights, with what they were made for."""
        return {"weights": self.get_param_values(), "signature": self.signature()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take what ``get_state`` returned, here or in a policy for the same spaces and model."""
        if not isinstance(state, Mapping) or not state.keys() >= {"weights", "signature"}:
            raise ValueError(
                "set_state takes what get_state returns. For weights, use set_weights."
            )
        before = self.get_state()
        try:
            self.adopt(state["signature"])
            for key, own in self.signature().items():
                if (saved := state["signature"].get(key)) != own:
                    raise ValueError(f"The state has {key} {saved}, where this policy has {own}.")
            self.set_param_values(state["weights"])
        except ValueError:
            self.adopt(before["signature"])
            self.set_param_values(before["weights"])
            raise

    def get_weights(self) -> Weights:
        """A copy of the weights, by name."""
        return self.get_param_values()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Take what ``get_weights`` returned."""
        self.set_param_values(weights)

    def signature(self) -> dict[str, Any]:
        """What must match, besides their shapes, for weights to mean the same elsewhere."""
        activation = self.model_config["activation"]
        if (in_convolutions := self.model_config.get("conv_activation", "relu")) != "relu":
            activation += f", and {in_convolutions} in convolutions"
        return {
            "observations": self.encoder.describe(),
            "actions": self.actions.describe(),
            "activation": activation,
            "conv_filters": self.model_config["conv_filters"],
        } | ({"version": self.version} if self.version > 1 else {})

    def adopt(self, signature: Mapping[str, Any]) -> None:
        """Get ready for weights that were saved with this signature, perhaps by version 1."""
        self.version = min(signature.get("version", 1), VERSION)
        vars(self).pop("actions", None)  # cached, and dependent on the version

    def export_model(
        self, directory: str | os.PathLike[str], observation_filter: MeanStdFilter | None = None
    ) -> str:
        """Write the greedy policy for use without mpsampler, and return the file's path.

        Raises:
            FileExistsError: If ``directory`` already holds a model.
            ValueError: If it expects filtered observations, and has no filter to include.
        """
        observation_filter = observation_filter or self.observation_filter
        if self.encoder.expects_filter and observation_filter is None:
            raise ValueError(
                "This policy expects filtered observations, so an export needs its filter. Pass "
                "observation_filter, or use the trainer's export_model."
            )
        Path(directory).mkdir(parents=True, exist_ok=True)
        return str(self.export(Path(directory), self.encoder.as_arrays(observation_filter)))

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        """Write a file that acts without mpsampler. See ``Encoder.as_arrays`` for the input."""
        raise NotImplementedError

    def _arrays(self) -> Weights:
        """The weights themselves, not copies, if they are on the CPU."""
        raise NotImplementedError

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self._arrays().items()}

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        """The choices for each row, and the agent infos."""
        raise NotImplementedError

    def _act_from(
        self, batch: Nest, state: Sequence[Array] | None, prev_action: Any, prev_reward: Any
    ) -> tuple[Nest, list[Array], dict[str, Array]]:
        """``get_actions`` for one row, from a given recurrent state; also the next state."""
        if state is not None and len(state):
            raise ValueError("This policy has no recurrent state. Set model.use_lstm for one.")
        actions, infos = self.get_actions(batch)
        return actions, [], infos


class NumpyPolicy(Policy):
    """An MLP. It explores by the softmax of its scores, or with Gaussian noise."""

    _NOISE = 0.1

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        super().__init__(spec, config, seed)
        for key in "conv_filters", "custom_model", "custom_model_config", "use_lstm":
            if self.model_config[key]:
                raise ConfigError(f"The config key 'model.{key}' needs a torch trainer.")
        sizes = [math.prod(self.encoder.shape), *self.model_config["hidden_sizes"], self.n_outputs]
        self._depth = len(sizes) - 1
        self._weights = mlp.initial_weights(
            sizes, lambda shape: self.rng.standard_normal(shape, np.float32)
        )

    def export(self, directory: Path, preprocessing: Mapping[str, Array]) -> Path:
        weights, actions = self.get_param_values(), self.actions
        # The last layer takes over the scaling, so that the file gives the env's units.
        weight, bias = (weights[f"{kind}{self._depth - 1}"] for kind in "wb")
        numbers = slice(actions.n_scores, None)
        weight[:, numbers] *= actions.scale
        bias[numbers] = actions.centre + actions.scale * bias[numbers]
        arrays: dict[str, Any] = {**preprocessing, **weights}
        if isinstance(self.action_space, spaces.Box):
            arrays |= {"low": self.action_space.low, "high": self.action_space.high}
        elif actions.n_numbers:
            arrays |= {"low": actions.low, "high": actions.high}
        path = directory / "model.npz"
        with path.open("xb") as file:
            np.savez(file, format_version=1, activation=self.model_config["activation"], **arrays)
        return path

    def _arrays(self) -> Weights:
        return self._weights

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        x = inputs.features.reshape(len(inputs.features), -1)
        if x.dtype == np.uint8:
            x = x / np.float32(255)
        activation = mlp.ACTIVATIONS[self.model_config["activation"]]
        outputs = mlp.forward(mlp.layers_of(self._weights, self._depth, activation), x)
        rng = self.rng if self.explore else None
        return self.actions.choose(outputs, inputs.mask, rng, self._NOISE), {}
