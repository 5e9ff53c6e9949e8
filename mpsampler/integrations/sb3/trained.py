"""A trained SB3 model as a policy for any sampler."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.integrations.sb3.networks import acting_copy, uncompiled


def from_sb3(
    path_or_model: str | os.PathLike[str] | io.BufferedIOBase | BaseAlgorithm,
    *,
    deterministic: bool = True,
    vec_normalize: str | os.PathLike[str] | VecNormalize | None = None,
) -> "TrainedPolicy":
    """A policy that acts as the model's ``predict`` does, from a copy of its weights.

    Loading unpickles, so use only files that you trust.

    Args:
        path_or_model: A model, or a file that ``save`` wrote.
        deterministic: Whether to take the likeliest action instead of exploring.
        vec_normalize: The ``VecNormalize`` that the model was trained in, or its saved file.
            A model that is still in one needs none.
    """
    if isinstance(path_or_model, BaseAlgorithm):
        network, settings = uncompiled(path_or_model.policy), vars(path_or_model)
        if vec_normalize is None:
            vec_normalize = path_or_model.get_vec_normalize_env()
    elif isinstance(path_or_model, str | os.PathLike | io.BufferedIOBase):
        network, settings = _read(path_or_model)
    else:
        raise TypeError(
            f"from_sb3 takes an SB3 model or its saved file, not a {type(path_or_model).__name__}."
        )
    if type(network).predict is not BasePolicy.predict:
        raise TypeError(
            f"{type(network).__name__} overrides predict, as recurrent and masked policies do. "
            "from_sb3 does not support those."
        )
    # An on-policy model keeps raw observations only in a VecNormalize; an off-policy one always.
    kept_raw = settings.get("_last_original_obs") is not None
    if vec_normalize is None and kept_raw and isinstance(network, ActorCriticPolicy):
        raise ValueError("The model was trained in a VecNormalize. Pass that as vec_normalize.")
    if isinstance(vec_normalize, str | os.PathLike):
        vec_normalize = load_from_pkl(os.fspath(vec_normalize))
    return TrainedPolicy(
        acting_copy(network),
        None if vec_normalize is None else _Scaling(vec_normalize),
        deterministic=deterministic,
        use_sde=settings.get("use_sde", False),
        exploration_rate=settings.get("exploration_rate", 0.0),
    )


def _read(file: Any) -> tuple[BasePolicy, dict[str, Any]]:
    """Unlike an algorithm's ``load``, this allocates no buffer and reseeds nothing."""
    source = os.fspath(file) if isinstance(file, os.PathLike) else file
    settings, weights, _ = load_from_zip_file(source, device="cpu")
    if not settings or "policy_class" not in settings or "policy" not in weights:
        raise ValueError(f"{file} does not hold a whole SB3 model.")
    cls, arguments = settings["policy_class"], dict(settings["policy_kwargs"])
    if issubclass(cls, ActorCriticPolicy):
        arguments["use_sde"] = settings["use_sde"]
    spaces = settings["observation_space"], settings["action_space"]
    with torch.random.fork_rng(devices=[]):
        network = cls(*spaces, lambda _: 0.0, **arguments)
    network.load_state_dict(weights["policy"])
    return network, settings


class _Scaling:
    """A ``VecNormalize``'s treatment of observations, frozen."""

    def __init__(self, source: VecNormalize) -> None:
        if not isinstance(source, VecNormalize):
            raise TypeError(f"vec_normalize must be a VecNormalize, not a {type(source).__name__}.")
        statistics: Any = source.obs_rms if source.norm_obs else {}
        by_key = statistics if isinstance(statistics, dict) else {None: statistics}
        self._limit = source.clip_obs
        self._moments = {
            key: (running.mean.copy(), np.sqrt(running.var + source.epsilon))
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
