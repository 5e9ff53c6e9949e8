"""What the torch algorithms share: a learner for each policy, and a trainer that holds them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import MeanStdFilter
from mpsampler.data.nest import Array
from mpsampler.networks import layers
from mpsampler.train.algorithms.optimiser import Optimiser
from mpsampler.train.config.keys import (
    NOT_NEGATIVE,
    POSITIVE,
    ConfigError,
    Rule,
    list_of,
    optional,
    whole,
)
from mpsampler.train.torch_policy import TorchPolicy
from mpsampler.train.trainer import Trainer

PolicyT = TypeVar("PolicyT", bound=TorchPolicy)


def schedule_of(values: Rule) -> Rule:
    """The rule for a key such as ``lr_schedule``."""
    pairs = list_of(list_of(NOT_NEGATIVE, "", 2), "")

    def accepts(points: Any) -> bool:
        if not (pairs.accepts(points) and points):
            return False
        rising = all(a[0] < b[0] for a, b in itertools.pairwise(points))
        return rising and all(values.accepts(value) for _, value in points)

    wanted = f"a list of [timestep, value] with rising timesteps, each value {values.wanted}"
    return optional(Rule(wanted, accepts, pairs.convert))


def scheduled(config: Mapping[str, Any], key: str, timestep: int) -> float:
    """``config[key]``, unless it has a schedule, which is linear between its points."""
    points = config.get(f"{key}_schedule")
    if points is None:
        return float(config[key])
    return _interpolated(timestep, *map(tuple, points))


@functools.lru_cache(16)  # it is asked at every update
def _interpolated(timestep: int, *points: tuple[float, float]) -> float:
    timesteps, values = zip(*points, strict=True)
    return float(np.interp(timestep, timesteps, values))


class Learner(Generic[PolicyT]):
    """Trains one policy, inside ``learning()``.

    Attributes:
        network: The policy's own network, or a copy if ``device`` is not the CPU.
        timestep: The env steps so far, which schedules follow.
    """

    def __init__(self, policy: PolicyT, config: Mapping[str, Any]) -> None:
        self.policy, self.config = policy, config
        self.device = _device(config["device"])
        self.timestep = 0
        self._attach()

    @contextlib.contextmanager
    def learning(self, timestep: int) -> Iterator[None]:
        """Within this, ``network`` has the policy's weights. Afterwards, the policy has its."""
        self.timestep = timestep
        self._follow_policy()
        copied = self.network is not self.policy.network
        if copied:
            self.network.load_state_dict(self.policy.network.state_dict())
        try:
            with layers.threads(self.config["learner_threads"]), torch.enable_grad():
                yield
        finally:
            if copied:
                self.policy.network.load_state_dict(self.network.state_dict())

    def setting(self, key: str) -> float:
        """The present value of a config key that may have a schedule."""
        return scheduled(self.config, key, self.timestep)

    def tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def minimise(self, loss: Tensor) -> None:
        self.optimiser.minimise(loss, self.setting("lr"), self.config["grad_clip"])

    def clipped(self, rewards: Array) -> Array:
        """Rewards as ``clip_rewards`` asks: their signs, cut to a limit, or unchanged."""
        if not np.isfinite(rewards).all():
            raise FloatingPointError("A reward is NaN or infinite. check_finite finds the step.")
        limit = self.config["clip_rewards"]
        if limit is True:
            return np.asarray(np.sign(rewards))
        return rewards.clip(-limit, limit) if limit else rewards

    def get_state(self) -> dict[str, Any]:
        """A checkpoint holds each of these entries by policy id."""
        return {"optimisers": self.optimiser.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._follow_policy()
        self.optimiser.set_state(state["optimisers"])

    def _gradient_group(self, weight_name: str) -> str:
        """The gradients of different groups are clipped separately."""
        return "network"

    def _attach(self) -> None:
        """Build all that depends on the policy's network."""
        self._attached_to = list(self.policy.network.parameters())
        self.network: Any = self.policy.network
        if self.device != torch.device("cpu"):
            self.network = layers.copy_to(self.network, self.device)
            for module in self.network.modules():
                if isinstance(module, nn.RNNBase) and not module.dropout:
                    module.train()  # cuDNN gives no gradients in eval mode
        self.optimiser = Optimiser(self.network, self.config["adam_epsilon"], self._gradient_group)

    def _follow_policy(self) -> None:
        """Start afresh if a user has replaced weights, or a checkpoint has rebuilt the network."""
        if list(map(id, self.policy.network.parameters())) != list(map(id, self._attached_to)):
            self._attach()


LearnerT = TypeVar("LearnerT", bound=Learner[Any])


class TorchTrainer(Generic[LearnerT], Trainer):
    """Keeps a ``_learner_class`` for each trained policy, and saves and restores them."""

    default_config: ClassVar[dict[str, Any]] = {
        "lr_schedule": None,
        "adam_epsilon": 1e-8,
        "grad_clip": None,
        "clip_rewards": False,
        "learner_threads": 1,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "lr_schedule": schedule_of(NOT_NEGATIVE),
        "adam_epsilon": POSITIVE,
        "grad_clip": optional(POSITIVE),
        "clip_rewards": optional(
            Rule(
                "true, false or a number above 0",
                lambda value: isinstance(value, bool) or POSITIVE.accepts(value),
            )
        ),
        "learner_threads": whole(1),
    }
    _live_keys: ClassVar[tuple[str, ...]] = ("lr", "lr_schedule", "grad_clip", "learner_threads")
    _learner_class: type[LearnerT]

    def setup(self) -> None:
        self._learners: dict[str, LearnerT] = {
            policy_id: self._learner_class(policy, self._learner_config(policy_id))
            for policy_id, policy in self._policies.trained.items()
        }

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for policy_id, learner in self._learners.items():
            for key, value in learner.get_state().items():
                state.setdefault(key, {})[policy_id] = value
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """A policy that was not being trained at the save keeps its learner as it is."""
        for policy_id in self._learners.keys() & state["optimisers"].keys():
            own = {
                key: by_policy[policy_id]
                for key, by_policy in state.items()
                if isinstance(by_policy, dict) and policy_id in by_policy  # a subclass may add more
            }
            self._learners[policy_id].set_state(own)

    @property
    def _timestep(self) -> int:
        return int(self._counters["timesteps_total"])

    def _filters(self) -> dict[str, MeanStdFilter]:
        """The filters that the next batch will pass, by policy id. Empty if there are none."""
        filters = self._policies.filters
        if filters is None:
            return {}
        return {key: filters.get(key) or MeanStdFilter() for key in self._learners}


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name)
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(
            f"The config key 'device' is {name!r}, which torch cannot use: {cause}"
        ) from None
    return torch.device(name)
