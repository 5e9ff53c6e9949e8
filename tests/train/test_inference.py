"""Where a trainer's policies act."""

import os

import numpy as np
import pytest
import torch

from mpsampler import train
from mpsampler.train.torch_policy import TorchPolicy
from tests.train.doubles import Relay, comparable, flat_weights


class OnlyHere(torch.nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 4)
        self.pid = os.getpid()

    def forward(self, x):
        assert os.getpid() == self.pid
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("PPO", {"model": {"custom_model": OnlyHere, "use_lstm": True}}),
        ("PPO", {"env": Relay, "multiagent": {"policies": {"a": None, "b": {"run": "DQN"}}}}),
        ("DQN", {"model": {"custom_model": OnlyHere}, "overlap_sampling": True}),
    ],
)
def test_policies_act_in_the_trainers_process_and_a_seed_repeats(make, run, config):
    config = config | {"inference": "parent", "num_workers": 2, "evaluation_interval": 2}
    config |= {"observation_filter": "MeanStdFilter", "evaluation_num_episodes": 2}
    first, second = make(run, **config), make(run, **config)
    before = flat_weights(first)
    results = [[comparable(own.train()) for _ in range(2)] for own in (first, second)]
    assert results[0] == results[1] and (flat_weights(first) != before).any()


def test_the_parent_acts_with_the_latest_weights(make):
    trainer = make("PPO", inference="parent", num_workers=1, explore=False)
    for action in 0, 1:
        weights = trainer.get_weights()["default"] | {"head.bias": 99 * np.eye(2)[action]}
        trainer.set_weights({"default": weights})
        assert set(trainer.sample()["default"].actions) == {action}


@pytest.mark.parametrize(
    ("run", "config", "moved"),
    [
        ("PPO", {}, True),
        ("DQN", {}, True),
        ("PPO", {"inference": "workers"}, False),
        ("APEX", {}, False),
        ("A3C", {}, False),
        ("PPO", {"env": Relay, "multiagent": {"policies": {"a": None, "b": len}}}, False),
    ],
)
def test_policies_act_on_the_learners_device_where_they_can(make, monkeypatch, run, config, moved):
    devices = []
    monkeypatch.setattr(TorchPolicy, "to", lambda self, device: devices.append(device))
    trainer = make(run, device="meta", backend="local", **config)
    assert trainer.sampler is not None and devices == ["meta"] * moved


@pytest.mark.parametrize("run", ["ES", "A3C", "APEX"])
def test_algorithms_with_a_policy_for_each_worker_refuse_the_parent(run):
    with pytest.raises(ValueError, match="'inference'"):
        train.get_trainer_class(run)({"inference": "parent"}, "CartPole-v1")
