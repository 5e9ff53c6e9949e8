"""Custom models in the form of RLlib's ``TorchModelV2``, and the networks that run them."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mpsampler.data.arguments import parameters_of
from mpsampler.networks import layers
from mpsampler.networks.actions import ILLEGAL
from mpsampler.networks.spaces import leaf_spaces, nested
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.policies import Policy
from mpsampler.train.rllib.keys import with_their_model_keys

_KEY = "The config key 'model.custom_model'"


class TorchModelV2:
    """A base for custom models that were written for RLlib. Also inherit ``torch.nn.Module``.

    Define ``forward``, and for PPO and A3C also ``value_function``. Give the class as
    ``model.custom_model``, or the name that it has from ``ModelCatalog.register_custom_model``.

    - It gets pixels from 0 to 255, and an ``action_mask`` among the observations. The trainer
      applies that mask too. A model may also mask actions itself, by adding minus infinity.
    - For each Box of actions it gives the means and then the logarithms of the spreads. -1 and 1
      stand for the bounds, as with RLlib's ``normalize_actions``.
    - For DQN it gives the Q values if ``hiddens`` is empty and ``dueling`` is false. Otherwise, and
      under ``use_lstm``, it gives features, and the trainer adds the layers above them.
    - A recurrent state of its own, ``custom_loss``, ``input_dict["prev_actions"]`` and
      ``free_log_std`` are refused. It stays in eval mode.

    Args:
        obs_space: A ``Box``. For any other space it is the flat form, and that space is its
            ``original_space``.
        num_outputs: How many numbers ``forward`` must give for each observation.
        model_config: The config under ``model``, with both RLlib's keys and mpsampler's.
    """

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: Mapping[str, Any],
        name: str,
    ) -> None:
        self.obs_space, self.action_space, self.num_outputs = obs_space, action_space, num_outputs
        self.model_config, self.name = model_config, name

    def forward(self, input_dict: dict[str, Any], state: Any, seq_lens: Any) -> tuple[Tensor, Any]:
        """The outputs, and ``state`` again.

        ``input_dict["obs"]`` has the observations as floats, in their dicts and tuples and with
        discrete parts one-hot. ``input_dict["obs_flat"]`` has the same as one row for each.
        """
        raise ConfigError(f"{_KEY} is {type(self).__name__}, which has no forward.")

    def value_function(self) -> Tensor:
        """The critic's value for each row of the latest ``forward``."""
        raise ConfigError(f"{_KEY} is {type(self).__name__}, which has no value_function.")

    def get_initial_state(self) -> list[Any]:
        """Empty. For memory, set ``model.use_lstm``."""
        return []

    def __call__(
        self, input_dict: Mapping[str, Any], state: Any = None, seq_lens: Any = None
    ) -> tuple[Tensor, Any]:
        """``forward``, for a model that passes ``{"obs": ...}`` to one inside it."""
        return self.forward({"obs_flat": input_dict["obs"], **input_dict}, state or [], seq_lens)


class FullyConnectedNetwork(TorchModelV2, nn.Module):
    """RLlib's name for the usual actor and critic, for use inside a ``TorchModelV2``.

    It reads ``fcnet_hiddens``, ``fcnet_activation``, ``vf_share_layers`` and ``no_final_linear``.
    If ``num_outputs`` is None, it gives its last hidden layer.
    """

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int | None,
        model_config: Mapping[str, Any],
        name: str,
    ) -> None:
        width, sizes = math.prod(obs_space.shape), model_config["fcnet_hiddens"]
        if num_outputs and model_config.get("no_final_linear"):
            sizes, num_outputs = [*sizes[:-1], num_outputs], None
        last = [width, *sizes][-1]
        super().__init__(obs_space, action_space, num_outputs or last, model_config, name)
        nn.Module.__init__(self)
        hidden = width, sizes, model_config.get("fcnet_activation", "tanh")
        self.body = self.value_body = nn.Sequential(*layers.hidden_layers(*hidden))
        self._shared = model_config.get("vf_share_layers")
        if not self._shared:
            self.value_body = nn.Sequential(*layers.hidden_layers(*hidden))
        self.head = layers.linear(last, num_outputs, 0.01) if num_outputs else nn.Identity()
        self.value_head = layers.linear(last, 1, 1.0)

    def forward(self, input_dict: dict[str, Any], state: Any, seq_lens: Any) -> tuple[Tensor, Any]:
        self._inputs = input_dict["obs_flat"].flatten(1).float()
        self._hidden = self.body(self._inputs)
        return self.head(self._hidden), state

    def value_function(self) -> Any:
        hidden = self._hidden if self._shared else self.value_body(self._inputs)
        return self.value_head(hidden).squeeze(1)


def is_model_v2(model: object) -> bool:
    return isinstance(model, type) and issubclass(model, TorchModelV2)


class ModelV2Body(nn.Module):
    """Gives a ``TorchModelV2`` its ``input_dict``, from the features of a ``raw`` encoder.

    Attributes:
        width: How many outputs it really has, whatever ``num_outputs`` asked for.
    """

    def __init__(self, policy: Policy, num_outputs: int) -> None:
        super().__init__()
        self._space, self._shape = policy.encoder.space, policy.encoder.shape
        self._shapes = [
            leaf.shape if isinstance(leaf, spaces.Box) else (spaces.flatdim(leaf),)
            for _, leaf in leaf_spaces(self._space)
        ]
        self.model = _build(policy, num_outputs).float().eval()
        try:
            outputs = self.probe()
        except (KeyError, RuntimeError) as error:
            raise ConfigError(
                f"{_KEY} fails with num_outputs={num_outputs}, on an input_dict with 'obs', "
                f"'obs_flat' and 'is_training': {error!r}"
            ) from error
        if outputs.ndim != 2 or len(outputs) != 2:
            raise ConfigError(f"{_KEY} must give one row of outputs for each observation.")
        self.width: int = outputs.shape[1]

    def forward(self, features: Tensor) -> Any:
        flat = features.flatten(1).clone()  # a model may scale its input in place
        parts = flat.split_with_sizes([math.prod(shape) for shape in self._shapes], 1)
        pairs = zip(parts, self._shapes, strict=True)
        leaves = (x.contiguous().view(-1, *shape) for x, shape in pairs)
        inputs = {"obs": nested(self._space, leaves), "obs_flat": flat, "is_training": False}
        result = self.model(inputs, [], None)
        if not (isinstance(result, tuple | list) and torch.is_tensor(result[0])):
            raise ConfigError(f"{_KEY} must return a (batch, outputs) tensor and the state.")
        return result[0].clamp(min=ILLEGAL)  # models mask actions with minus infinity

    def require_width(self, width: int) -> None:
        if self.width != width:
            raise ConfigError(f"{_KEY} gives {self.width} outputs, but num_outputs is {width}.")

    def probe(self) -> Any:
        with torch.no_grad():
            return self(torch.ones(2, *self._shape, device=next(self.parameters()).device))

    def __getstate__(self) -> Any:
        """A model keeps its latest activations, and torch cannot copy any that have a graph."""
        self.probe()
        return super().__getstate__()  # type: ignore[no-untyped-call]


class ModelV2ActorCritic(nn.Module):
    """The model's outputs are the actor's. For each Box they are its means, then its ``log_std``.

    Attributes:
        log_std: With a row for each of the latest ``forward``.
    """

    def __init__(self, policy: Policy, *, critic: bool) -> None:
        super().__init__()
        kinds = [
            kind
            for _, leaf in leaf_spaces(policy.action_space)
            for kind in (("mean", "std") if isinstance(leaf, spaces.Box) else ("score",))
            for _ in range(spaces.flatdim(leaf) * (1 + isinstance(leaf, spaces.MultiBinary)))
        ]
        columns = sorted(range(len(kinds)), key=lambda i: ("score", "mean", "std").index(kinds[i]))
        self._columns, self._n_outputs, self._critic = columns, policy.n_outputs, critic
        self.body = ModelV2Body(policy, len(columns))
        self.body.require_width(len(columns))
        if critic and self.body.model.value_function().numel() != 2:
            raise ConfigError(f"{_KEY} must give one value for each row in value_function.")

    def forward(self, features: Tensor) -> Any:
        outputs = self.body(features)[:, self._columns]
        self.log_std = outputs[:, self._n_outputs :]
        return outputs[:, : self._n_outputs]

    def evaluate(self, steps: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's values."""
        return self(steps["features"]), self.body.model.value_function().reshape(-1)

    def __getstate__(self) -> Any:
        if self._critic:  # which may keep a tensor too
            with torch.no_grad():
                self.body.probe()
                self.body.model.value_function()
        return super().__getstate__() | {"log_std": None}  # type: ignore[no-untyped-call]


def _build(policy: Policy, num_outputs: int) -> Any:
    config, space = dict(policy.model_config), policy.encoder.space
    kind, options = config.pop("custom_model"), copy.deepcopy(config["custom_model_config"])
    if not issubclass(kind, nn.Module):
        raise ConfigError(f"{_KEY} is {kind.__name__}, which must also inherit torch.nn.Module.")
    if hasattr(kind, "custom_loss"):
        raise ConfigError(f"{_KEY} has custom_loss, which is not offered.")
    if config["initial_log_std"]:
        raise ConfigError(f"{_KEY} gives the spreads itself. Leave 'model.initial_log_std' out.")
    obs_space: Any = space
    if not isinstance(space, spaces.Box):
        obs_space = spaces.Box(-np.inf, np.inf, (policy.encoder.flat_size,))
        obs_space.original_space = space
    # A model takes its options as keywords, or reads them in the config.
    parameters = parameters_of(kind.__init__) or {}
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    keywords = {key: value for key, value in options.items() if takes_any or key in parameters}
    config = with_their_model_keys(config | {"custom_model_config": options})
    config |= {"free_log_std": False, "no_final_linear": False}
    model: Any = kind(obs_space, policy.action_space, num_outputs, config, "model", **keywords)
    if len(model.get_initial_state()):
        raise ConfigError(f"{_KEY} has a state of its own, which is not offered. Use use_lstm.")
    return model
