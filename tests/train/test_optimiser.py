"""The torch learners' optimiser and device."""

import copy
import pickle

import numpy as np
import pytest
import torch

from mpsampler.train.algorithms import optimiser as optimiser_module
from mpsampler.train.algorithms.optimiser import Optimiser
from tests.train.doubles import flat_weights


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_agrees_with_plain_adam_across_a_checkpoint(monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(optimiser_module, "_is_flattened", lambda device: not as_on_a_gpu)
    rng, ours = np.random.default_rng(0), torch.nn.Linear(3, 2)
    for weight in ours.parameters():
        weight.data.copy_(torch.tensor(rng.normal(size=weight.shape)))
    theirs, place = copy.deepcopy(ours), ours.weight.data_ptr()
    oracle = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-2, foreach=False)
    state = Optimiser(ours, 1e-2).get_state()
    for inputs in torch.tensor(rng.normal(size=(2, 60, 3)), dtype=torch.float32):
        optimiser = Optimiser(ours, 1e-2, lambda name: name)
        optimiser.set_state(state)
        for x in inputs:
            optimiser.minimise(ours(x).square().sum(), 0.01, 2.0)
            oracle.zero_grad()
            theirs(x).square().sum().backward()
            for weight in theirs.parameters():
                torch.nn.utils.clip_grad_norm_(weight, 2.0)
            oracle.step()
        state = optimiser.get_state()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
    assert not as_on_a_gpu or ours.weight.data_ptr() == place  # where cuDNN expects it


@pytest.mark.parametrize(
    ("run", "config"), [("PPO", {}), ("PPO", {"model": {"use_lstm": True}}), ("DQN", {})]
)
def test_torchs_default_device_changes_nothing(make, run, config):
    plain = make(run, **config)
    plain.train()
    with torch.device("meta"):
        trainer = make(run, **config)
        trainer.train()
        trainer.restore(trainer.save("out"))
    assert (flat_weights(trainer) == flat_weights(plain)).all()


@pytest.mark.parametrize(
    "meddle",
    [
        lambda network: network.zero_grad(),
        lambda network: network.double().float(),
        lambda network: network(torch.ones(1, 4)).sum().backward(),
    ],
)
@pytest.mark.parametrize("run", ["PPO", "DQN"])
def test_the_usual_torch_calls_leave_learning_as_it_is(make, run, meddle):
    plain, meddled = make(run), make(run)
    for _ in range(2):
        meddle(meddled.get_policy().network)
        with torch.no_grad():
            plain.train(), meddled.train()
    assert (flat_weights(plain) == flat_weights(meddled)).all()
    assert (flat_weights(plain) != flat_weights(make(run))).any()


def test_a_replaced_layer_is_learnt(make):
    trainer = make("PPO")
    trainer.train()
    head = trainer.get_policy().network.head = torch.nn.Linear(64, 2)
    before = head.weight.clone()
    trainer.train()
    assert not torch.equal(head.weight, before)


def test_training_does_not_swell_a_pickled_policy(make):
    trainer = make("PPO")
    before = len(pickle.dumps(trainer.get_policy()))
    trainer.train()
    assert len(pickle.dumps(trainer.get_policy())) < 1.1 * before


def test_a_frozen_layer_stays(make):
    trainer = make("PPO")
    trainer.train()
    trainer.get_policy().network.body.requires_grad_(False)
    before = trainer.get_weights()["default"]
    trainer.train()
    after = trainer.get_weights()["default"]
    unchanged = {name.split(".")[0] for name in before if (before[name] == after[name]).all()}
    assert unchanged == {"body"}


@pytest.mark.parametrize(
    ("run", "config"), [("PPO", {}), ("PPO", {"model": {"use_lstm": True}}), ("DQN", {})]
)
def test_a_learner_on_another_device_keeps_in_step_with_its_policy(make, run, config):
    # To torch "cpu:0" is not "cpu", so the learner treats it as it does a GPU.
    here, there = (make(run, device=device, **config) for device in ("cpu", "cpu:0"))
    assert there._learners["default"].network is not there.get_policy().network
    for trainer in here, there:
        trainer.train()
        trainer.set_weights(make(run, seed=1, **config).get_weights())
        trainer.train()
    assert (flat_weights(here) == flat_weights(there)).all()


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_a_missing_device_is_named(make, device):
    with pytest.raises(ValueError, match=f"'device' is '{device}', which torch cannot use"):
        make("PPO", device=device)


@pytest.mark.parametrize(
    ("run", "config"), [("PPO", {}), ("PPO", {"model": {"use_lstm": True}}), ("DQN", {})]
)
def test_a_policy_that_was_moved_computes_on_its_device(make, run, config):
    policy, seen = make(run, **config).get_policy(), []
    weights = policy.get_weights()
    policy.to("meta")
    policy = copy.deepcopy(policy)
    with pytest.warns(UserWarning, match="meta parameter"):
        policy.set_weights(weights)
    policy.network.head.register_forward_hook(lambda _, __, output: seen.append(output.device.type))
    with pytest.raises(NotImplementedError, match="out of meta tensor"):  # which holds no numbers
        policy.get_actions(np.zeros((2, 4), np.float32))
    assert seen == ["meta"]
