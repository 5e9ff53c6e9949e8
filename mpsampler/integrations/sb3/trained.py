"""A trained SB3 model as a policy for any sampler."""

import io
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.integrations.sb3.networks import acting_copy, uncompiled
from mpsampler.integrations.sb3.saved_files import read_model, read_vec_normalize

_NETWORK_KEYS = ("policy_class", "policy_kwargs", "observation_space", "action_space")
_MODEL_KEYS = (*_NETWORK_KEYS, "use_sde", "exploration_rate", "_last_obs", "_last_original_obs")
_SCALING_KEYS = ("norm_obs", "obs_rms", "clip_obs", "epsilon")


def from_sb3(
    path_or_model: str | os.PathLike[str] | io.BufferedIOBase | BaseAlgorithm,
    *,
    deterministic: bool = True,
    vec_normalize: str | os.PathLike[str] | VecNormalize | Literal[False] | None = None,
    allow_pickle: bool = False,
) -> "TrainedPolicy":
    """A policy that acts as the model's ``predict`` does, from a copy of its weights.

    Args:
        path_or_model: A model, or a file that ``save`` wrote.
        deterministic: Whether to take the likeliest action instead of exploring.
        vec_normalize: The ``VecNormalize`` that the model was trained in, or its saved file.
            A model that is still in one needs none. False says that there was none.
        allow_pickle: Whether a file may run code of its own, as one with a custom policy or
            features extractor must. Allow it only for files that you trust.

    Raises:
        ValueError: If the file needs ``allow_pickle``, or shows that it needs ``vec_normalize``.
    """
    if isinstance(path_or_model, BaseAlgorithm):
        network, settings = uncompiled(path_or_model.policy), vars(path_or_model)
        if vec_normalize is None:
            vec_normalize = path_or_model.get_vec_normalize_env()
    elif isinstance(path_or_model, str | os.PathLike | io.BufferedIOBase):
        network, settings = _read(path_or_model, allow_pickle)
    else:
        raise TypeError(
            f"from_sb3 takes an SB3 model or its saved file, not a {type(path_or_model).__name__}."
        )
    if type(network).predict is not BasePolicy.predict:
        raise TypeError(
            f"{type(network).__name__} overrides predict, as recurrent and masked policies do. "
            "from_sb3 does not support those."
        )
    scaling = None
    if isinstance(vec_normalize, str | os.PathLike):
        scaling = _Scaling(read_vec_normalize(vec_normalize, _SCALING_KEYS, allow_pickle))
    elif isinstance(vec_normalize, VecNormalize):
        scaling = _Scaling(vars(vec_normalize))
    elif vec_normalize is not None and vec_normalize is not False:
        kind = type(vec_normalize).__name__
        raise TypeError(f"vec_normalize must be a VecNormalize, not a {kind}.")
    elif vec_normalize is None and _shows_normalisation(network, settings):
        raise ValueError(
            "The model was trained in a VecNormalize, as its last observation shows. Pass that as "
            "vec_normalize, or False if the model is to see raw observations."
        )
    return TrainedPolicy(
        acting_copy(network),
        scaling,
        deterministic=deterministic,
        use_sde=settings.get("use_sde", False),
        exploration_rate=settings.get("exploration_rate", 0.0),
    )


def _shows_normalisation(network: BasePolicy, settings: Mapping[str, Any]) -> bool:
    """An on-policy model keeps a raw observation only in a ``VecNormalize``.

    An off-policy model always keeps one, so it shows only that what it saw is not the env's kind.
    """
    raw, seen = settings.get("_last_original_obs"), settings.get("_last_obs")
    if raw is None or isinstance(network, ActorCriticPolicy):
        return raw is not None
    return seen is not None and _is_rescaled(network.observation_space, raw, seen)


def _is_rescaled(space: spaces.Space[Any], raw: Any, seen: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return any(_is_rescaled(own, raw[key], seen[key]) for key, own in space.items())
    if not isinstance(space, spaces.Box) or not raw.shape[1:] == seen.shape[1:] == space.shape:
        return False
    was_inside, is_inside = ((space.low <= own) & (own <= space.high) for own in (raw, seen))
    return bool(raw.dtype != seen.dtype or (was_inside.all() and not is_inside.all()))


def _read(file: Any, allow_pickle: bool) -> tuple[BasePolicy, dict[str, Any]]:
    """Unlike an algorithm's ``load``, this allocates no buffer and reseeds nothing."""
    settings, weights = read_model(file, _MODEL_KEYS, allow_pickle)
    if not settings.keys() >= set(_NETWORK_KEYS):
        raise ValueError(f"{file} does not hold a whole SB3 model.")
    cls, arguments = settings["policy_class"], dict(settings["policy_kwargs"])
    if issubclass(cls, ActorCriticPolicy):
        arguments["use_sde"] = settings["use_sde"]
    both = settings["observation_space"], settings["action_space"]
    with torch.random.fork_rng(devices=[]):
        network = cls(*both, lambda _: 0.0, **arguments)
    network.load_state_dict(weights)
    return network, settings


class _Scaling:
    """A ``VecNormalize``'s treatment of observations, frozen."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        statistics = source["obs_rms"] if source["norm_obs"] else {}
        by_key = statistics if isinstance(statistics, dict) else {None: statistics}
        self._limit = source["clip_obs"]
        self._moments = {
            key: (running.mean.copy(), np.sqrt(running.var + source["epsilon"]))
            for key, running in by_key.items()
        }

    def __call__(self, observations: Nest, key: str | None = None) -> Nest:
        if isinstance(observations, dict):
            return {name: self(values, name) for name, values in observations.items()}
        if key not in self._moments:
            return observations
        mean, deviation = self._moments[key]
        scores = (observations - mean) / deviation
        return scores.clip(-self._limit, self._limit).astype(np.float32)


class TrainedPolicy:
    """What ``from_sb3`` returns. Its parameters are the SB3 policy's ``state_dict``."""

    stateless = True

    def __init__(
        self,
        network: Any,
        scaling: _Scaling | None,
        *,
        deterministic: bool,
        use_sde: bool,
        exploration_rate: float,
    ) -> None:
        self._network = network
        self._scaling = scaling
        self._deterministic = deterministic
        self._use_sde = use_sde and not deterministic
        self._exploration_rate = 0.0 if deterministic else exploration_rate

    @property
    def network(self) -> Any:
        """The copy of the SB3 policy that acts."""
        return self._network

    def get_actions(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        network, space = self._network, self._network.action_space
        if self._scaling is not None:
            observations = self._scaling(observations)
        if self._use_sde:  # or every worker would keep the one matrix that it was copied with
            with torch.no_grad():
                network.reset_noise(len(next(leaves(observations))))
        actions, _ = network.predict(observations, deterministic=self._deterministic)
        if self._exploration_rate:
            for row in np.flatnonzero(np.random.rand(len(actions)) < self._exploration_rate):
                actions[row] = space.sample()
        return actions.astype(space.dtype, copy=False), {}

    def get_param_values(self) -> dict[str, torch.Tensor]:
        return {name: value.clone() for name, value in self._network.state_dict().items()}

    def set_param_values(self, params: Mapping[str, torch.Tensor]) -> None:
        self._network.load_state_dict(params)
