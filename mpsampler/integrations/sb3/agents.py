"""What acts in the workers during training."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.noise import ActionNoise

from mpsampler.data.fields import object_array
from mpsampler.data.nest import Array, Nest
from mpsampler.envs.seeding import derive, seed_globals


class Order(NamedTuple):
    """Everything that one recording depends on, so that a rebuilt worker needs nothing else."""

    length: int
    weights: Mapping[str, torch.Tensor]
    seed: int
    #: The ticks at which gSDE draws new exploration matrices.
    sde_ticks: Sequence[int]
    #: By tick, actions for all the envs that stand in for the policy's.
    random_actions: Mapping[int, Array]
    #: One for each env, or none.
    noises: Sequence[ActionNoise]


class Agent(abc.ABC):
    """Carries out orders for the ``n`` envs from number ``first`` on."""

    def __init__(self, network: Any, first: int, n: int, order: Order) -> None:
        self._network = network
        self._rows = slice(first, first + n)
        self._n = n
        self._order, self._tick = order, 0

    def set_param_values(self, order: Order) -> None:
        self._network.load_state_dict(order.weights, strict=False)
        self._order, self._tick = order, 0

    def get_actions(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        if self._tick == 0:
            seed_globals(derive(self._order.seed, index=self._rows.start))
        with torch.no_grad():
            if self._tick in self._order.sde_ticks:
                self._network.reset_noise(self._n)
            actions, infos = self._act(observations)
        self._tick += 1
        return actions.astype(self._network.action_space.dtype, copy=False), infos

    @abc.abstractmethod
    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        """The actions for the envs, and infos with the form that the buffer stores."""


class OnPolicyAgent(Agent):
    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        network, space = self._network, self._network.action_space
        # torch's checks of a distribution take a quarter of a small network's time. Whatever
        # they would catch shows in the log-probabilities.
        torch.distributions.Distribution.set_default_validate_args(False)
        outputs = network(network.obs_to_tensor(observations)[0])
        drawn, values, log_probs = (tensor.numpy() for tensor in outputs)
        if np.isnan(log_probs).any():
            raise ValueError("The policy returned NaN. Check its weights and the observations.")
        infos = {"action": drawn, "value": values, "log_prob": log_probs}
        if not isinstance(space, Box):
            return drawn, infos
        if network.squash_output:
            return network.unscale_action(drawn), infos
        return drawn.clip(space.low, space.high), infos


class OffPolicyAgent(Agent):
    def reset(self, do_resets: Array) -> None:
        for noise, starts in zip(self._order.noises[self._rows], do_resets, strict=False):
            if starts:
                noise.reset()

    def _act(self, observations: Nest) -> tuple[Array, dict[str, Any]]:
        network, order = self._network, self._order
        if self._tick in order.random_actions:
            actions = order.random_actions[self._tick][self._rows]
        else:
            actions, _ = network.predict(observations, deterministic=False)
        if not isinstance(network.action_space, Box):
            return actions, {"action": actions}
        scaled, infos = network.scale_action(actions), {}
        if noises := order.noises[self._rows]:
            scaled = (scaled + np.stack([noise() for noise in noises])).clip(-1, 1)
            if self._tick == order.length - 1:  # their state goes back to the model
                infos["noise"] = object_array(noises)
        return network.unscale_action(scaled), {"action": scaled, **infos}
