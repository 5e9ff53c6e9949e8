"""The policy that acts in the parent is the caller's own: its updates, seeds and errors."""

import copy
import pickle
import sys
import threading
import types

import numpy as np
import pytest

import mpsampler as mps
from tests.contract.parent_inference.helpers import Hashes
from tests.contract.test_stream import FRAGMENTS, read, values_of
from tests.doubles import (
    CodedEnv,
    CodedPolicy,
    check_coded,
    check_no_step_lost,
)


def test_the_callers_own_object_acts_and_its_errors_are_named(make_any):
    policy = CodedPolicy()
    policy.lock = threading.Lock()  # so it can be neither pickled nor copied
    sampler = make_any(policy, CodedEnv, inference="parent", quota="balanced", **FRAGMENTS)
    policy.value = 4
    batches = [sampler.obtain_samples(0, 60), sampler.obtain_samples(0, 60, {"value": 5})]
    assert list(map(values_of, batches)) == [(4, 0), (5, 1)] and policy.value == 5
    check_no_step_lost(batches)
    with pytest.raises(KeyError):
        sampler.obtain_samples(0, 6, {"typo": 6})
    policy.rng = None
    with pytest.raises(mps.WorkerError, match=r"in the policy.*AttributeError"):
        sampler.obtain_samples(0, 6)
    batch = sampler.obtain_samples(0, 60, CodedPolicy(7))
    check_coded(batch)
    assert values_of(batch) == (7, 2) and len(batch.rewards) >= 60 and sampler.restarts == 0


def test_module_acts_on_its_own_device_and_workers_never_import_torch(make_processes):
    import torch

    class OnMeta(torch.nn.Module):
        """Its weights are on a device whose tensors cannot be mixed with the CPU's."""

        def __init__(self):
            super().__init__()
            self.layer, self.devices = torch.nn.Linear(5, 1, device="meta"), set()

        def forward(self, observations):
            self.devices.add(observations.device.type)
            return torch.full((len(self.layer(observations)),), 7)

    module = OnMeta()
    sampler = make_processes(module, CodedEnv, inference="parent", **FRAGMENTS)
    batch = sampler.obtain_samples(0, 30)
    check_coded(batch)
    assert set(batch.actions) == {7} and module.devices == {"meta"}
    with sampler.stream(6) as stream:
        assert all(set(batch.actions) == {7} for batch in read(stream, 3))
    assert sampler.call(lambda env: "torch" in sys.modules) == [False] * 6


def test_a_seed_repeats_and_the_callers_generators_are_left_alone(make_any):
    class Noisy(CodedPolicy):
        def get_actions(self, observations):
            return np.random.randint(9, size=len(observations)) + self.rng.integers(9), {}

    def run():
        sampler = make_any(policy, CodedEnv, inference="parent", **FRAGMENTS)
        batches = [sampler.obtain_samples(0, 60), sampler.obtain_episodes(9, seed=7)]
        batches += [sampler.obtain_samples(0, 60), sampler.obtain_episodes(9, seed=7)]
        return [batch.actions.tolist() for batch in batches]

    policy = Noisy()
    before = pickle.dumps((np.random.get_state(), policy.rng.bit_generator.state))
    first, episodes, second, again = actions = run()
    assert episodes == again and first != second and run() == actions
    assert pickle.dumps((np.random.get_state(), policy.rng.bit_generator.state)) == before


def test_a_rejected_update_and_the_policys_own_weights_change_nothing(make_local):
    import torch

    def network(outputs):
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, outputs))

    net = network(1)
    before = copy.deepcopy(net.state_dict())
    sampler = make_local(net, "Pendulum-v1", inference="parent", max_episode_length=3)
    loss = net(torch.ones(3)).sum()
    sampler.obtain_samples(0, 3, net.state_dict())
    loss.backward()
    with pytest.raises(RuntimeError, match="size mismatch"):
        sampler.obtain_samples(0, 3, network(2).state_dict())
    with pytest.raises(mps.WorkerError, match="ZeroDivisionError"):
        sampler.obtain_samples(0, 3, network(1).state_dict(), lambda: 1 / 0)
    assert all(torch.equal(net.state_dict()[name], before[name]) for name in before)
    assert sampler.agent_version == 1


class Derives:
    """Keeps its parameters as they come, and acts on a number that it has worked out from them."""

    def __init__(self):
        self.set_param_values(np.zeros(1))

    def get_param_values(self):
        return self.theta

    def set_param_values(self, theta):
        self.theta, self.action = theta, int(theta[0])

    def get_actions(self, observations):
        return np.full(len(observations), self.action), {}


@pytest.mark.parametrize("whose", ["the caller's", "the policy's"])
def test_parameters_that_were_changed_in_place_are_taken_again(make_local, whose):
    policy, theta = Derives(), np.zeros(1)
    sampler = make_local(policy, CodedEnv, inference="parent", **FRAGMENTS)
    for value in 1, 2, 3:
        theta = theta if whose == "the caller's" else policy.get_param_values()
        theta += 1
        assert set(sampler.obtain_samples(0, 6, theta).actions) == {value}


def test_the_policy_and_the_caller_do_not_share_parameters(make_local):
    class Scales(Hashes):
        def set_param_values(self, params):
            self.value = params["value"]
            self.value *= 2

    sampler = make_local(Scales(), CodedEnv, inference="parent", **FRAGMENTS)
    params = {"value": np.array(1)}
    assert values_of(sampler.obtain_samples(0, 6, params)) == (2, 1) and params["value"] == 1
    params["value"] += 5
    assert values_of(sampler.obtain_samples(0, 6)) == (2, 1)
    assert values_of(sampler.obtain_samples(0, 6, types.MappingProxyType({"value": 3}))) == (6, 2)


def test_a_generator_that_comes_with_parameters_is_seeded(make_local):
    class Noisy(CodedPolicy):
        def set_param_values(self, params):
            self.rng = params["rng"]

    sampler = make_local(Noisy(), lambda: CodedEnv(5, 5), inference="parent")
    first = sampler.obtain_episodes(4, seed=7)
    second = sampler.obtain_episodes(4, {"rng": np.random.default_rng(0)}, seed=7)
    assert first.actions.tolist() == second.actions.tolist()
