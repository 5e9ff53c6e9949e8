"""Trainers that sample nothing, for testing code that drives trainers."""

import math
from typing import Any, ClassVar

from mpsampler.data.episode_log import Episode
from mpsampler.train.config.keys import FLAG, NUMBER, POSITIVE, Rule, optional, whole
from mpsampler.train.policy_set import DEFAULT_POLICY_ID
from mpsampler.train.trainer import Trainer


class _MockTrainer(Trainer):
    """Each iteration reports one made-up episode. The env only gives the policy its spaces."""

    default_config: ClassVar[dict[str, Any]] = {"env": "CartPole-v1", "timesteps_per_iteration": 10}
    _rules: ClassVar[dict[str, Rule]] = {"timesteps_per_iteration": whole(1)}
    _live_keys = (
        *("timesteps_per_iteration", "fail_at", "persistent_error"),
        *("height", "width", "reward_per_iteration"),
    )

    def training_step(self) -> dict[str, Any]:
        reward, steps = self._reward(self.iteration + 1), self.config["timesteps_per_iteration"]
        episode = Episode(reward=reward, length=steps, policy_rewards={DEFAULT_POLICY_ID: [reward]})
        self._history.recent.clear()  # so that the mean is the curve itself
        self._history.record(steps, [episode], 0.0)
        return {}

    def _reward(self, iteration: int) -> float:
        raise NotImplementedError


class FailingTrainer(_MockTrainer):
    """Raises ``RuntimeError`` in iteration ``fail_at``. Its reward is the iteration's number.

    It fails once: a second try succeeds, and so does a trainer that has been restored. With
    ``persistent_error`` it fails every time that it gets there. Its names are "MockFailing" and
    "__fake".
    """

    name = "MockFailing"
    default_config: ClassVar[dict[str, Any]] = {"fail_at": None, "persistent_error": False}
    _rules: ClassVar[dict[str, Rule]] = {"fail_at": optional(whole(1)), "persistent_error": FLAG}

    def setup(self) -> None:
        self._spared = False

    def restore(self, path: Any, *, allow_pickle: bool = False) -> None:
        super().restore(path, allow_pickle=allow_pickle)
        self._spared = True

    def _reward(self, iteration: int) -> float:
        if iteration == self.config["fail_at"] and (
            self.config["persistent_error"] or not self._spared
        ):
            self._spared = True
            raise RuntimeError(f"The mock trainer failed in iteration {iteration}, as asked.")
        return float(iteration)


class SaturatingTrainer(_MockTrainer):
    """Its reward is ``height * tanh(iteration / width)``.

    Its names are "MockSaturating" and "__sigmoid_fake_data".
    """

    name = "MockSaturating"
    default_config: ClassVar[dict[str, Any]] = {"height": 100.0, "width": 10.0}
    _rules: ClassVar[dict[str, Rule]] = {"height": NUMBER, "width": POSITIVE}

    def _reward(self, iteration: int) -> float:
        return float(self.config["height"] * math.tanh(iteration / self.config["width"]))


class ParameterTrainer(_MockTrainer):
    """Its reward is ``reward_per_iteration * iteration``, so a search has a known best config.

    Its names are "MockParameter" and "__parameter_tuning".
    """

    name = "MockParameter"
    default_config: ClassVar[dict[str, Any]] = {"reward_per_iteration": 10.0}
    _rules: ClassVar[dict[str, Rule]] = {"reward_per_iteration": NUMBER}

    def _reward(self, iteration: int) -> float:
        return float(self.config["reward_per_iteration"] * iteration)
