"""The policies that act in the workers during training."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.noise import ActionNoise

from mpsampler.data.fields import object_array, to_numpy
from mpsampler.data.nest import Array, Nest
from mpsampler.integrations.sb3.networks import acting_module
from mpsampler.seeding.generators import derive, seed_globals


class RolloutParameters(NamedTuple):
    """Everything that one rollout depends on, so that a rebuilt worker needs nothing else."""

    length: int
    #: The ``state_dict`` of the policy's ``acting_module``.
    weights: Mapping[str, Any]
    seed: int
    #: The steps at which gSDE draws new exploration matrices.
    sde_steps: Sequence[int]
    #: By step, actions for all the envs that stand in for the policy's.
    random_actions: Mapping[int, Array]
    #: One for each env, or none.
    noises: Sequence[ActionNoise]


class RolloutPolicy(abc.ABC):
    """Acts with an SB3 policy for the ``n`` envs from number ``first`` on."""

    def __init__(self, network: Any, first: int, n: int, params: RolloutParameters) -> None:
        self._network = network
        self._rows = slice(first, first + n)
        self._n = n
        self._params, self._step = params, 0

    def set_param_values(self, params: RolloutParameters) -> None:
        acting_module(self._network).load_state_dict(params.weights)
        self._params, self._step = params, 0

    def get_actions(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        if self._step == 0:
            seed_globals(derive(self._params.seed, index=self._rows.start))
        with torch.no_grad():
            if self._step in self._params.sde_steps:
                self._network.reset_noise(self._n)
            actions, infos = self._act(observations)
        self._step += 1
        return actions.astype(self._network.action_space.dtype, copy=False), infos

    @abc.abstractmethod
    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        """The actions for the envs, and infos with the form that the buffer stores."""


class OnPolicyRolloutPolicy(RolloutPolicy):
    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        network, space = self._network, self._network.action_space
        # torch's checks of a distribution take a quarter of a small network's time. Whatever
        # they would catch shows in the log-probabilities.
        torch.distributions.Distribution.set_default_validate_args(False)
        drawn, values, log_probs = map(to_numpy, network(network.obs_to_tensor(observations)[0]))
        if np.isnan(log_probs).any():
            raise ValueError("The policy returned NaN. Check its weights and the observations.")
        infos = {"action": drawn, "value": values, "log_prob": log_probs}
        if not isinstance(space, Box):
            return drawn, infos
        if network.squash_output:
            return network.unscale_action(drawn), infos
        return drawn.clip(space.low, space.high), infos


class OffPolicyRolloutPolicy(RolloutPolicy):
    def reset(self, do_resets: Array) -> None:
        for noise, starts in zip(self._params.noises[self._rows], do_resets, strict=False):
            if starts:
                noise.reset()

    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        network, params = self._network, self._params
        if self._step in params.random_actions:
            actions = params.random_actions[self._step][self._rows]
        else:
            actions, _ = network.predict(observations, deterministic=False)
        if not isinstance(network.action_space, Box):
            return actions, {"action": actions}
        scaled, infos = network.scale_action(actions), {}
        if noises := params.noises[self._rows]:
            scaled = (scaled + np.stack([noise() for noise in noises])).clip(-1, 1)
            if self._step == params.length - 1:  # their state goes back to the model
                infos["noise"] = object_array(noises)
        return network.unscale_action(scaled), {"action": scaled, **infos}
