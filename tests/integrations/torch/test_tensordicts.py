"""to_tensordict, against TorchRL's own env, estimator, loss and replay buffer."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymWrapper, InitTracker, StepCounter
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import mpsampler as mps
from mpsampler.integrations.torch import ActorCriticPolicy, to_tensordict
from tests import games


@pytest.fixture
def policy():
    torch.manual_seed(0)
    return ActorCriticPolicy(nn.Linear(4, 2), nn.Linear(4, 1))


@pytest.fixture
def batch(make_local, policy):
    """Has entries that terminate, time out, are cut, and continue an earlier one."""
    options = {"n_envs": 3, "worker_class": mps.FragmentWorker, "max_episode_length": 25}
    sampler = make_local(policy, "CartPole-v1", **options)
    batch = [sampler.obtain_samples(0, 240) for _ in range(2)][1]
    assert batch.terminations.any() and batch.truncations.any() and batch.start_steps.any()
    assert (batch.terminations | batch.truncations).sum() < len(batch.lengths)
    return batch


def test_an_episode_equals_torchrl_s_own_rollout(make_local):
    def make():
        env = gymnasium.make("CartPole-v1")
        env.reset = lambda reset=env.reset, **_: reset(seed=0)
        return env

    sampler = make_local(lambda rows: np.ones(len(rows), int), make, n_workers=1)
    ours = to_tensordict(sampler.obtain_episodes(1))
    env = GymWrapper(make(), categorical_action_encoding=True)
    env = env.append_transform(StepCounter()).append_transform(InitTracker())
    theirs = env.rollout(500, TensorDictModule(lambda: torch.tensor(1), [], ["action"]))
    for key, expected in theirs.exclude(("next", "is_init")).items(True, True):
        torch.testing.assert_close(ours[key], expected, msg=str(key))


@pytest.mark.parametrize("options", [{}, {"shifted": True}, {"vectorized": False}])
def test_gae_stops_at_every_kind_of_boundary(policy, batch, options):
    data, critic = to_tensordict(batch), ValueOperator(policy.critic)
    if options.get("shifted"):
        options = {**options, "shifted_budget": len(batch.lengths)}
    GAE(gamma=0.9, lmbda=0.8, value_network=critic, **options)(data)
    last_values = policy.predict_values(batch.last_observations).detach()
    expected = batch.advantages(batch.agent_infos["value"], last_values, 0.9, 0.8)
    np.testing.assert_allclose(data["advantage"][:, 0], expected, atol=1e-4)


def test_ppo_loss_starts_from_a_ratio_of_one(policy, batch):
    logits = TensorDictModule(policy.actor, ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    data, critic = to_tensordict(batch), ValueOperator(policy.critic)
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data)
    losses = ClipPPOLoss(actor, critic)(data)
    torch.testing.assert_close(losses["loss_objective"], -data["advantage"].mean())
    assert abs(losses["kl_approx"]) < 1e-6


def test_slices_of_a_replay_buffer_stay_within_an_episode(batch):
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(999), sampler=sampler)
    buffer.extend(to_tensordict(batch))
    slices = buffer.sample(600).reshape(-1, 3)
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])


def test_dict_observations_and_agents(make_local):
    batches = make_local(games.Legal(9), games.tictactoe).obtain_episodes(2)
    with pytest.raises(TypeError, match=r"batch\[policy_id\]"):
        to_tensordict(batches)
    own = batches["default"]
    data = to_tensordict(own)
    np.testing.assert_array_equal(data["action_mask"], own.observations["action_mask"])
    np.testing.assert_array_equal(data["next", "observation"], own.next_observations["observation"])
    ids, counts = data["collector", "traj_ids"].unique_consecutive(return_counts=True)
    assert counts.tolist() == own.lengths.tolist() and len(ids.unique()) == len(ids)


def test_an_agents_trajectory_keeps_its_id_across_batches_and_no_other_has_it(make_local):
    options = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    sampler, owners = make_local(games.Legal(5), games.simple_spread, **options), set()
    for _ in range(7):  # three episodes of three agents
        own = sampler.obtain_samples(0, 3)["default"]
        ids = to_tensordict(own)["collector", "traj_ids"][own.lengths.cumsum() - 1]
        owners |= set(zip(ids.tolist(), own.episode_ids, own.agent_ids, strict=True))
    assert len(owners) == len({owner[0] for owner in owners}) == 9


def test_infos_have_the_same_keys_and_dtypes_in_every_batch(batch):
    n, blanks = len(batch.rewards), {"cost": 0.0, "lives": -1}
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(3 * n))
    sparse = {"lives": np.full(n, 3.0), "_lives": np.arange(n) == 1, "cost": np.full(n, 0.5)}
    for batch.env_infos in {"cost": np.zeros(n, int)}, {}, sparse:
        buffer.extend(to_tensordict(batch, env_infos=blanks))
        if batch.env_infos:
            listed = to_tensordict(batch, env_infos=["cost"])
            assert listed["next", "info", "cost"].dtype == torch.float32
    infos = buffer[:]["next", "info"]
    assert infos["cost"].tolist() == [0] * 2 * n + [0.5] * n and infos["lives"].dtype == torch.int64
    assert infos["lives"].tolist() == [-1] * (2 * n + 1) + [3] + [-1] * (n - 2)
    with pytest.raises(ValueError, match=r"holds 0\.5, which would become 0"):
        to_tensordict(batch, env_infos={"cost": 0})


def test_infos_text_and_names_that_are_taken(batch):
    n = len(batch.rewards)
    batch.env_infos = {"speed": np.arange(n, dtype=float), "name": np.full(n, "x", object)}
    data = to_tensordict(batch, env_infos=["speed", "name"])
    assert torch.equal(data["next", "info", "speed"], torch.arange(n, dtype=torch.float32))
    assert data[3]["next", "info", "name"] == "x"
    data["observation"].zero_()
    assert batch.observations.any()
    with pytest.raises(KeyError, match="no env_infos"):
        to_tensordict(batch, env_infos="sped")
    batch.agent_infos["action"] = batch.actions
    with pytest.raises(ValueError, match=r"already uses \['action'\]"):
        to_tensordict(batch)
