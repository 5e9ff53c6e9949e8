"""Each learner's arithmetic against another way to get it, and a short run of each."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mpsampler as mps
from mpsampler import train
from mpsampler.train.algorithms.es import centred_ranks
from mpsampler.train.encoding import Encoder
from mpsampler.train.networks import Optimiser
from mpsampler.train.replay import Replay
from tests.train.doubles import Chain, Counter, Spaces


@pytest.mark.parametrize(
    ("run", "config", "iterations", "reward"),
    [
        ("PPO", {"lr": 1e-3, "rollout_fragment_length": 128, "minibatch_size": 128}, 12, 200),
        ("DQN", {"epsilon_timesteps": 3000}, 12, 150),
        ("ES", {}, 12, 200),
    ],
)
def test_learns_cartpole(run, config, iterations, reward):
    config = {"seed": 0, "evaluation_interval": 1, "evaluation_num_episodes": 4, **config}
    with train.get_trainer_class(run)(config, "CartPole-v1") as trainer:
        results = (trainer.train() for _ in range(iterations))
        # The training mean must rise too, as a lucky greedy policy balances the pole untrained.
        assert any(
            r["evaluation"]["episode_reward_mean"] >= reward and r["episode_reward_mean"] >= 70
            for r in results
        )


class Aim(gymnasium.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        assert action in self.action_space
        return self.goal, -abs(action + self.goal / 2).item(), True, False, {}


def test_ppo_learns_continuous_actions(make):
    trainer = make("PPO", Aim, rollout_fragment_length=128, num_epochs=4, lr=3e-3)
    for _ in range(15):
        trainer.train()
    actions = [trainer.compute_action([goal]).item() for goal in (-0.8, 0.0, 0.8)]
    assert actions == pytest.approx([0.4, 0, -0.4], abs=0.15)


def test_ppo_probabilities_are_those_of_torch_distributions(make):
    policy = make("PPO", Chain).get_policy()
    inputs = policy.encoder({"action_mask": np.int8([[1, 1, 1], [1, 0, 1]]), "place": [0, 1]})
    with torch.no_grad():
        policy.network.head.bias[:] = torch.tensor([1.0, 2.0, -1.0])
        logits = policy.network(torch.from_numpy(inputs.features))
        logits[1, 1] = -torch.inf
        oracle, chosen = torch.distributions.Categorical(logits=logits), np.array([1, 2])
        expected = oracle.log_prob(torch.from_numpy(chosen)), oracle.entropy().mean()
        torch.testing.assert_close(policy.judge(inputs, chosen, slice(None))[:2], expected)

        box = spaces.Box(-1, 1, (2,))
        policy = make("PPO", Spaces, env_config={"observations": box, "actions": box}).get_policy()
        policy.network.log_std[:] = torch.tensor([0.5, -1.0])
        observations = np.zeros((4000, 2), np.float32)
        actions, infos = policy.get_actions(observations)
        drawn = infos["unclipped_action"]
        assert (actions == drawn.clip(-1, 1)).all()
        assert drawn.std(axis=0) == pytest.approx(np.exp([0.5, -1]), rel=0.05)
        oracle = torch.distributions.Normal(torch.zeros(2), policy.network.log_std.exp())
        expected = oracle.log_prob(torch.from_numpy(drawn)).sum(1), oracle.entropy().sum()
        judged = policy.judge(policy.encoder(observations), drawn, slice(None))
        torch.testing.assert_close(judged[:2], expected)


def test_optimiser_agrees_with_torch():
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    rng = np.random.default_rng(0)
    weights = {
        name: torch.tensor(rng.normal(size=w.shape)) for name, w in ours.state_dict().items()
    }
    for network in ours, theirs:
        network.load_state_dict(weights)
    optimiser, oracle = (
        Optimiser(ours, 0.01, 1e-2),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-2),
    )
    for x in torch.tensor(rng.normal(size=(120, 3)), dtype=torch.float32):
        optimiser.minimise(ours(x).square().sum(), 2.0)
        oracle.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        oracle.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


def counter_replay(make_local, n_step, fragment, capacity, **layout):
    replay = Replay(Encoder(Counter.observation_space, filtered=False), capacity, n_step, 0.5)
    sampler = make_local(
        lambda rows: rows[:, 1].astype(int) % 2, Counter, worker_class=mps.FragmentWorker, **layout
    )
    return replay, lambda **kw: replay.add(sampler.obtain_samples(0, fragment, None, **kw))


def check_transitions(steps, n_step):
    for i, (episode, t, length) in enumerate(steps["features"].astype(int).tolist()):
        span = min(n_step, length - t)
        assert steps["actions"][i] == t % 2
        assert steps["rewards"][i] == sum(0.5**k * (t + k + 1) for k in range(span))
        assert steps["next_features"][i].tolist() == [episode, t + span, length]
        terminated = t + span == length and episode % 2 == 0
        assert steps["discounts"][i] == (0 if terminated else 0.5**span)


@pytest.mark.parametrize("fragment", [1, 2, 23])
@pytest.mark.parametrize("n_step", [1, 3, 8])
def test_n_step_is_right_across_fragment_and_episode_ends(make_local, n_step, fragment):
    replay, collect = counter_replay(make_local, n_step, 4 * fragment, 999, n_envs=2)
    for _ in range(46 // fragment):  # ten whole episodes from each of four envs
        collect()
    check_transitions(replay[:], n_step)
    counts = np.unique(replay[:]["features"], axis=0, return_counts=True)[1]
    assert counts.tolist() == [4] * 46


def test_replay_keeps_the_latest_and_never_joins_two_episodes(make_local):
    replay, collect = counter_replay(make_local, 3, 23, 5, n_workers=1)
    collect()
    assert sorted(replay[:]["features"][:, 1]) == [4, 5, 6, 7, 8]
    replay, collect = counter_replay(make_local, 3, 8, 99, n_workers=1)
    collect()
    collect(env_update=Counter)
    check_transitions(replay[:], 3)


@pytest.mark.parametrize(
    "config", [{"n_step": 1}, {"n_step": 1, "double_q": False, "dueling": False}]
)
def test_dqn_finds_the_true_values_of_legal_actions(make, config):
    config |= {"gamma": 0.5, "lr": 5e-3, "target_update_interval": 20, "updates_per_step": 0.5}
    trainer = make("DQN", Chain, timesteps_per_iteration=512, **config)
    learner = trainer.train()["learner"]["default"]
    assert (learner["updates"], learner["epsilon"]) == (256, pytest.approx(1 - 0.98 * 0.0512))
    q = trainer.get_policy().network(torch.eye(3)).detach().numpy()
    assert [*q[0], *q[1, :2]] == pytest.approx([0.5, 1.5, 5.5, 0, 1], abs=0.1)


@pytest.mark.parametrize(("double_q", "value"), [(True, 10), (False, 20)])
def test_double_q_chooses_with_one_network_and_values_with_the_other(make, double_q, value):
    trainer = make("DQN", Chain, double_q=double_q, dueling=False)
    learner = trainer._learners["default"]
    for policy, q in (trainer.get_policy(), [2, 1, 3]), (learner.target, [10, 20, 30]):
        zeros = {name: 0 * weight for name, weight in policy.get_param_values().items()}
        policy.set_param_values(zeros | {"head.bias": q})
    step = {
        "next_features": np.float32([[0, 1, 0]]),
        "next_masks": np.array([[True, True, False]]),
        "rewards": np.float32([1]),
        "discounts": np.float32([0.5]),
    }
    assert learner.targets(step).item() == 1 + 0.5 * value


def test_ties_share_a_rank():
    ranks = centred_ranks(np.array([9, 1, np.nan, 9, 5, 0]))
    np.testing.assert_array_equal(ranks, [0.375, -0.25, np.nan, 0.375, 0, -0.5])


def test_es_credits_each_worker_with_its_own_perturbation(make):
    trainer = make(
        "ES",
        Aim,
        backend="local",
        num_workers=3,
        num_envs_per_worker=8,
        population_size=16,
        model={"hidden_sizes": []},
    )
    assert [trainer.train()["episodes_this_iter"] for _ in range(30)] == [18 * 8] * 30
    assert trainer.get_weights()["default"]["w0"].item() == pytest.approx(-0.5, abs=0.12)
