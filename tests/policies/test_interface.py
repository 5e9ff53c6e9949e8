"""torch modules act as their authors expect, in any worker and inside any of torch's wrappers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import mpsampler as mps
from mpsampler.integrations.torch import ActorCriticPolicy
from tests.doubles import contents


class Holds:
    def __init__(self, net):
        self.parts = {"body": net}

    def get_actions(self, observations):
        return self.parts["body"](torch.as_tensor(observations)).detach(), {}

    def load_state_dict(self, weights):
        self.parts["body"].load_state_dict(weights)


def assert_acted(net, batch):
    with torch.no_grad():
        expected = net(torch.tensor(batch.observations))
    np.testing.assert_allclose(batch.actions, expected, atol=1e-5)


@pytest.mark.parametrize("inference", ["workers", "parent"])
@pytest.mark.parametrize(
    "as_policy", [lambda net: net, Holds, lambda net: lambda x: net(torch.tensor(x)).detach()]
)
def test_batch_norm_acts_on_its_running_statistics(make_local, as_policy, inference):
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    net(torch.randn(16, 3))
    before = copy.deepcopy(net).eval()
    options = {"n_envs": 3, "inference": inference, "max_episode_length": 5}
    assert_acted(before, make_local(as_policy(net), "Pendulum-v1", **options).obtain_episodes(6))
    assert net[1].training and torch.equal(net[1].running_mean, before[1].running_mean)


def test_batch_norm_without_running_statistics_is_refused(make_local):
    net = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1, track_running_stats=False)).eval()
    with pytest.raises(mps.WorkerError, match="keeps no running statistics"):
        make_local(net, "Pendulum-v1", n_envs=2).obtain_episodes(2)


def test_dropout_stays_as_the_module_has_it(make_local):
    net = nn.Sequential(nn.Linear(3, 1), nn.Dropout(1.0))
    assert not make_local(net, "Pendulum-v1").obtain_episodes(1).actions.any()
    assert_acted(net.eval(), make_local(net, "Pendulum-v1").obtain_episodes(1))


@pytest.mark.parametrize("as_policy", [lambda net: net, Holds])
def test_lazy_layers_get_the_same_weights_everywhere(make_any, as_policy):
    net = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(3), nn.LazyLinear(1))
    batch = make_any(as_policy(net), "Pendulum-v1", max_episode_length=5).obtain_exact_episodes(1)
    assert_acted(net, batch)
    assert not torch.equal(net[0].weight, net[1].weight)
    assert b"mpsampler" not in pickle.dumps(net)


def test_lazy_layers_agree_in_the_copy_that_a_stream_acts_with(make_processes):
    net = nn.LazyLinear(1)
    options = {"n_workers": 1, "inference": "parent", "max_episode_length": 5}
    with make_processes(net, "Pendulum-v1", **options).stream(5) as stream:
        assert_acted(net, next(stream))


@pytest.fixture
def distributed(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield nn.parallel.DistributedDataParallel
    torch.distributed.destroy_process_group()


def wrappers(distributed):
    def compiled(net):
        return torch.compile(net, backend="eager")

    return compiled, nn.DataParallel, distributed, lambda net: compiled(distributed(net))


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["workers", "parent"])
@pytest.mark.parametrize("as_policy", [lambda net: net, Holds], ids=["alone", "held"])
def test_a_wrapped_module_takes_its_own_state_dict(
    make_processes, distributed, inference, as_policy
):
    options = {"n_workers": 1, "inference": inference, "max_episode_length": 4}
    sampler = make_processes(nn.Linear(3, 1), "Pendulum-v1", **options)
    for wrap in wrappers(distributed):
        net, other = nn.Linear(3, 1), nn.Linear(3, 1)
        assert_acted(net, sampler.obtain_episodes(1, as_policy(wrap(net))))
        assert_acted(other, sampler.obtain_episodes(1, wrap(other).state_dict()))


@pytest.mark.slow
def test_a_wrapped_policy_keeps_its_own_methods(make_local, distributed):
    policy, other = (ActorCriticPolicy(nn.Linear(4, 2), nn.Linear(4, 1)) for _ in range(2))
    expected = make_local(policy, "CartPole-v1").obtain_episodes(2, other.state_dict())
    for wrap in wrappers(distributed):
        batch = make_local(wrap(policy), "CartPole-v1").obtain_episodes(2, wrap(other).state_dict())
        assert contents(batch) == contents(expected)


@pytest.mark.slow
def test_a_compiled_function_or_forward_acts_as_the_plain_one(make_local):
    net, other = nn.Linear(3, 1), nn.Linear(3, 1)
    function = torch.compile(lambda x: net(torch.tensor(x)).detach(), backend="eager")
    assert_acted(net, make_local(function, "Pendulum-v1").obtain_episodes(1))
    net.forward = torch.compile(net.forward, backend="eager")
    assert_acted(other, make_local(net, "Pendulum-v1").obtain_episodes(1, other.state_dict()))


def test_a_layer_that_is_named_module_keeps_its_keys(make_local):
    net, other = (nn.Sequential() for _ in range(2))
    for own in net, other:
        own.add_module("module", nn.Linear(3, 1))
    assert_acted(other, make_local(net, "Pendulum-v1").obtain_episodes(1, other.state_dict()))


def test_a_get_action_for_batches_of_tensors_is_pointed_to_get_actions(make_local):
    class Actor(nn.Linear):
        def get_action(self, batch):
            return self(batch), None, None

    with pytest.raises(mps.WorkerError, match=r"add get_actions\(observations\)"):
        make_local(Actor(3, 1), "Pendulum-v1").obtain_samples(0, 1)
