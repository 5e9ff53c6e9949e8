"""ActorCriticPolicy, against torch's own distributions on the user's own modules."""

import copy
import pickle
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode

from mpsampler.integrations.torch import ActorCriticPolicy, mask_activations, record_activations
from tests import games

FOUR = spaces.Box(-9, 9, (4,), np.float64)
PARTS = spaces.MultiDiscrete([2, 4, 3], start=[0, -1, 5])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def mlp(n_out, activation=nn.Tanh, n_in=4):
    return nn.Sequential(nn.Linear(n_in, 16), activation(), nn.Linear(16, n_out))


def rows(n=50):
    return np.random.default_rng(0).normal(0, 2, (n, 4))


def act(policy, observations):
    """The actions, the infos, and whether torch computed any layer for them."""
    with mock.patch.object(nn.functional, "linear", wraps=nn.functional.linear) as linear:
        return *policy.get_actions(observations), linear.called


def in_torch(policy):
    policy.actor.register_forward_hook(lambda *_: None)
    return policy


@pytest.fixture(params=["numpy", "torch"])
def route(request):
    return in_torch if request.param == "torch" else lambda policy: policy


def expected_log_probs(outputs, actions, space, log_std=None):
    actions = torch.as_tensor(actions).reshape(len(actions), -1)
    if isinstance(space, spaces.Box):
        return Normal(outputs, log_std.exp().flatten()).log_prob(actions).sum(1)
    choices = actions - torch.as_tensor(space.start).flatten()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    parts = zip(outputs.split(sizes, 1), choices.T, strict=True)
    return sum(Categorical(logits=logits).log_prob(choice) for logits, choice in parts)


class Accepts(gymnasium.Env):
    observation_space = FOUR

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=4), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.np_random.normal(size=4), 0.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        PARTS,
        spaces.MultiDiscrete([[2, 3], [1, 2]]),
        spaces.Box(-np.inf, np.inf, (2, 3)),
        spaces.Box(-np.inf, np.inf, ()),
    ],
    ids=str,
)
def test_reports_agree_with_torch_after_each_update(make_local, route, space):
    actor, critic = mlp(spaces.flatdim(space)), mlp(1)
    policy = route(ActorCriticPolicy(actor, critic, action_space=space))
    sampler = make_local(policy, lambda: Accepts(space), n_envs=3)
    for _ in range(3):
        with torch.no_grad():
            for weights in policy.parameters():
                weights += 0.2 * torch.randn_like(weights)
        batch = sampler.obtain_samples(0, 60, policy.state_dict())
        inputs = torch.tensor(batch.observations, dtype=torch.float32)
        log_probs = expected_log_probs(actor(inputs), batch.actions, space, policy.log_std)
        evaluation = policy.evaluate_actions(batch.observations, batch.actions)
        assert evaluation.log_probs.requires_grad and evaluation.entropies.shape == log_probs.shape
        for ours, expected in (
            (batch.agent_infos["log_prob"], log_probs),
            (evaluation.log_probs.detach(), log_probs),
            (batch.agent_infos["value"], critic(inputs)[:, 0]),
            (policy.predict_values(batch.observations).detach(), critic(inputs)[:, 0]),
        ):
            np.testing.assert_allclose(ours, expected.detach(), rtol=0, atol=1e-5)


def test_samples_follow_the_distribution_and_greedy_takes_its_mode(route):
    observations = rows(1).repeat(20_000, 0)
    inputs = torch.tensor(observations[0], dtype=torch.float32)
    policy = route(ActorCriticPolicy(mlp(9), action_space=PARTS))
    choices = policy.get_actions(observations)[0] - PARTS.start
    parts = policy.actor(inputs).detach().split([2, 4, 3])
    for logits, column in zip(parts, choices.T, strict=True):
        np.testing.assert_allclose(np.bincount(column) / 20_000, logits.softmax(0), atol=0.015)
    policy.greedy = True
    assert (policy.get_actions(observations)[0] - PARTS.start == [p.argmax() for p in parts]).all()

    policy = route(ActorCriticPolicy(mlp(2), log_std=[-1.0, 0.5]))
    actions, means = policy.get_actions(observations)[0], policy.actor(inputs).detach()
    np.testing.assert_allclose(actions.mean(0), means, atol=0.04)
    np.testing.assert_allclose(actions.std(0), np.exp([-1, 0.5]), rtol=0.03)
    policy.greedy = True
    np.testing.assert_allclose(policy.get_actions(observations)[0][0], means, atol=1e-6)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_masks_rule_actions_out_part_by_part(route, as_tuple):
    mask = np.tile(np.int8([0, 1, 1, 0, 1, 0, 0, 0, 0]), (400, 1))  # the last part has none
    given = tuple(np.split(mask, [2, 6], 1)) if as_tuple else mask
    observations = {"observation": rows(400), "action_mask": given}
    policy = route(ActorCriticPolicy(mlp(9), mlp(1), action_space=PARTS))
    actions, infos = policy.get_actions(observations)
    assert [set(column) for column in actions.T] == [{1}, {-1, 1}, {5, 6, 7}]
    logits = policy.actor(torch.tensor(rows(400)).float()).detach()
    logits[:, [0, 3, 5]] = -1e9
    expected = expected_log_probs(logits, actions, PARTS)
    np.testing.assert_allclose(infos["log_prob"], expected, atol=1e-5)
    _, log_probs, entropies = policy.evaluate_actions(observations, actions)
    np.testing.assert_allclose(log_probs.detach(), expected, atol=1e-5)
    (log_probs + entropies).sum().backward()
    assert all(weights.grad.isfinite().all() for weights in policy.actor.parameters())


def test_nested_actions_take_their_logits_and_masks_part_by_part(route):
    inner = spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3, start=5)])
    space = spaces.Dict(aim=spaces.Box(-np.inf, np.inf, (2,)), keys=inner)
    policy = route(ActorCriticPolicy(mlp(7), log_std=[0.5, -1], action_space=space))
    mask = {"keys": (np.tile([2, 1], (400, 1)), np.tile([1, 0, 1], (400, 1)))}
    observations = {"observation": rows(400), "action_mask": mask}
    actions, infos = policy.get_actions(observations)
    bits, choices = map(torch.tensor, actions["keys"])
    assert bits.unique(dim=0).tolist() == [[0, 1], [1, 1]] and choices.unique().tolist() == [5, 7]
    outputs = policy.actor(torch.tensor(rows(400)).float())
    parts = [
        (Normal(outputs[:, :2], policy.log_std.exp()), torch.tensor(actions["aim"])),
        (Bernoulli(logits=outputs[:, 2:3]), bits[:, :1].float()),
        (Categorical(logits=outputs[:, None, [4, 6]]), (choices[:, None] - 5) // 2),
    ]
    log_probs = sum(part.log_prob(taken).sum(1) for part, taken in parts)
    entropies = sum(part.entropy().sum(1) for part, _ in parts)
    np.testing.assert_allclose(infos["log_prob"], log_probs.detach(), atol=1e-5)
    evaluation = policy.evaluate_actions(observations, actions)
    torch.testing.assert_close(evaluation[1:], (log_probs, entropies))


@pytest.mark.parametrize("options", [{}, {"greedy": True}, {"log_std": 0.0}], ids=str)
def test_nan_among_the_observations_is_an_error(route, options):
    observations = rows()
    observations[7, 2] = np.nan
    with pytest.raises(ValueError, match="returned NaN"):
        route(ActorCriticPolicy(mlp(2, nn.ReLU), **options)).get_actions(observations)


def test_doubles_are_cast_before_they_move():
    class NoDoubles(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not (torch.is_tensor(result) and result.is_meta and result.itemsize == 8), func
            return result

    policy = ActorCriticPolicy(mlp(4), mlp(1), 0.0).to("meta")
    with NoDoubles():
        assert policy.evaluate_actions(rows(), rows()).log_probs.is_meta


def test_policies_that_version_1_pickled_act_as_they_did():
    sample = Path(__file__).parents[2] / "samples/torch_policies_v1.pkl"
    observations, policies = pickle.loads(sample.read_bytes())
    assert policies.pop("recurrent")[0].value_head is None
    for policy, (actions, infos) in policies.values():
        now = policy.get_actions(observations)
        np.testing.assert_allclose(now[0], actions, atol=1e-6, strict=True)
        np.testing.assert_allclose(now[1]["log_prob"], infos["log_prob"], atol=1e-6)


def test_plays_only_legal_moves_of_a_board_game(make_local, route):
    policy = route(ActorCriticPolicy(nn.Sequential(nn.Flatten(), mlp(9, n_in=18))))
    own = make_local(policy, games.tictactoe, n_envs=2).obtain_episodes(8)["default"]
    assert own.observations["action_mask"][np.arange(len(own.actions)), own.actions].all()


def check_values(policy, *, uses_torch):
    _, infos, used_torch = act(policy, rows())
    assert used_torch == uses_torch
    expected = policy(rows())[1].detach()
    np.testing.assert_allclose(infos["value"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Identity, lambda: nn.ELU(0.3), lambda: nn.LeakyReLU(0.2)],
)
def test_plain_stacks_act_without_torch(activation):
    trunk = nn.Sequential(nn.Linear(4, 4, bias=False), activation())
    policy = ActorCriticPolicy(nn.Sequential(trunk, mlp(2)), nn.Sequential(trunk, mlp(1)))
    check_values(policy, uses_torch=False)
    assert all(weights.untyped_storage().resizable() for weights in policy.parameters())


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def reassign(critic):
    critic[0].weight.data = torch.randn(16, 4)


def reread(critic):
    critic[0].weight.data = critic[0].weight.data.view(4, 16).t()


CHANGES = {
    "new strides": (reread, False),
    "new storage": (reassign, False),
    "assigned state": (lambda c: c.load_state_dict(mlp(1).state_dict(), assign=True), False),
    "new activation": (lambda c: c.__setitem__(1, nn.ReLU()), False),
    "two activations": (lambda c: c.insert(1, nn.ReLU()), True),
    "unknown layer": (lambda c: c.insert(1, nn.LayerNorm(16)), True),
    "subclass": (lambda c: c.__setitem__(2, Doubled(16, 1)), True),
    "hook": (lambda c: c[1].register_forward_hook(lambda _, __, y: y + 1), True),
    "pre-hook": (lambda c: c.register_forward_pre_hook(lambda _, x: 2 * x[0]), True),
    "own forward": (lambda c: setattr(c[1], "forward", torch.sin), True),
    "pruned": (lambda c: prune.l1_unstructured(c[0], "weight", 0.5), True),
    "parametrized": (lambda c: parametrizations.weight_norm(c[0]), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_acting_is_followed(name):
    policy = ActorCriticPolicy(mlp(2), mlp(1))
    check_values(policy, uses_torch=False)
    change, uses_torch = CHANGES[name]
    change(policy.critic)
    check_values(policy, uses_torch=uses_torch)


def test_global_hooks_autocast_and_overrides_run_in_torch():
    class Shifted(ActorCriticPolicy):
        def forward(self, observations):
            return super().forward(observations + 1)

    check_values(Shifted(mlp(2), mlp(1)), uses_torch=True)
    policy = ActorCriticPolicy(mlp(2), mlp(1))
    with torch.autocast("cpu"):
        check_values(policy, uses_torch=True)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        check_values(policy, uses_torch=True)
    check_values(policy.double(), uses_torch=False)
    check_values(policy.bfloat16(), uses_torch=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_acts_with_its_own_weights(duplicate):
    policy = ActorCriticPolicy(mlp(2), mlp(1))
    policy.get_actions(rows())
    other = duplicate(policy)
    other.critic.load_state_dict(mlp(1).state_dict())
    check_values(other, uses_torch=False)


def test_every_tensor_is_made_on_the_weights_device():
    """torch refuses to mix its meta device with the CPU, as it does a GPU."""
    masked = {"observation": rows(), "action_mask": np.ones((50, 9), np.int8)}
    for space, observations in (PARTS, masked), (spaces.Box(-1, 1, (9,)), rows()):
        policy = ActorCriticPolicy(mlp(9).to("meta"), mlp(1).to("meta"), action_space=space)
        evaluation = policy.evaluate_actions(observations, np.stack([space.sample()] * 50))
        assert [(x.device.type, x.shape) for x in evaluation] == [("meta", (50,))] * 3
        assert policy._act_in_numpy(observations) is None


def test_integer_observations_reach_an_embedding(make_local):
    policy = ActorCriticPolicy(nn.Embedding(16, 4), nn.Embedding(16, 1))
    batch = make_local(policy, "FrozenLake-v1").obtain_episodes(3)
    table = policy.critic.weight.detach()[:, 0].numpy()
    np.testing.assert_array_equal(batch.agent_infos["value"], table[batch.observations])


def test_its_layers_can_be_recorded_and_masked(make_local):
    policy = ActorCriticPolicy(mlp(2), mlp(1))
    agent = record_activations(mask_activations(policy, {"critic.1": np.zeros(16)}), "actor.0")
    batch = make_local(agent, "CartPole-v1").obtain_episodes(2, policy.state_dict())
    np.testing.assert_allclose(batch.agent_infos["value"], policy.critic[2].bias.item())
    assert batch.agent_infos["activations/actor.0"].shape == (len(batch.rewards), 16)


def test_workers_draw_their_own_noise_and_a_seed_repeats_it(make_local, make_processes):
    policy = ActorCriticPolicy(mlp(1, n_in=3), log_std=0.0)
    local, remote = (
        make(policy, "Pendulum-v1", max_episode_length=9, **options).obtain_exact_episodes(1)
        for make, options in ((make_local, {}), (make_processes, {"start_method": "fork"}))
    )
    np.testing.assert_array_equal(local.actions, remote.actions)
    assert len(set(local.agent_infos["log_prob"].round(4))) > 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actor": len}, "must be torch modules"),
        ({"action_space": spaces.Text(2)}, "must be Discrete, MultiDiscrete"),
        ({"action_space": spaces.Discrete(2), "log_std": 0}, "log_std is for Box"),
        ({"action_space": PARTS}, r"shape \(50, 2\), but must have a row of 9 logits"),
        ({"actor": mlp(1)}, "give log_std or action_space"),
        ({"log_std": [0, 0, 0]}, r"log_std has shape \(3,\)"),
        ({"critic": mlp(2)}, "one value for each of the 50"),
        ({"actor": nn.GRU(4, 2)}, "must return one tensor, not a tuple"),
        ({"log_std": np.nan}, "returned NaN"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ActorCriticPolicy(**{"actor": mlp(2), **arguments}).get_actions(rows())
