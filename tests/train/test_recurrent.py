"""PPO with ``model.use_lstm``."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import train
from mpsampler.train.algorithms.on_policy import minibatches
from tests.train.doubles import Counter, Relay

LSTM = {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 3, "hidden_sizes": [8]}
FED_BACK = {**LSTM, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}


class Recall(gymnasium.Env):
    """Shows a sign once, and pays for naming it two steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.t = self.np_random.integers(2), 0
        return np.float32([2 * self.answer - 1]), {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        return np.float32([0]), float(over and action == self.answer), over, False, {}


@pytest.mark.slow
def test_learns_to_remember_and_the_checkpoint_does_too(make, make_local):
    config = {"num_envs_per_worker": 8, "lr": 0.01, "num_epochs": 4, "evaluation_interval": 8}
    trainer = make("PPO", Recall, model=LSTM, **config)
    for _ in range(8):
        result = trainer.train()
    assert result["evaluation"]["episode_reward_min"] == 1
    agent = train.load_agent(trainer.save("out"), allow_pickle=True)
    assert make_local(agent.policy, agent.env, n_envs=3).obtain_episodes(20).returns().min() == 1
    for answer in 0, 1:
        state = trainer.get_policy().get_initial_state()
        for observation in [2.0 * answer - 1], [0.0], [0.0]:
            action, state, _ = trainer.compute_action(observation, state=state)
        assert action == answer


def noisy(trainer):
    rng, weights = np.random.default_rng(0), trainer.get_weights()["default"]
    trainer.set_weights({"default": {k: rng.normal(0, 0.4, w.shape) for k, w in weights.items()}})
    return trainer


def test_the_learner_sees_what_a_step_by_step_run_sees(make):
    config = {"num_envs_per_worker": 1, "rollout_fragment_length": 8, "normalize_rewards": False}
    trainer = noisy(make("PPO", Counter, model=FED_BACK, gamma=1, gae_lambda=0, **config))
    learner, policy = trainer._learners["default"], trainer.get_policy()
    policy.reports_value = True
    for _ in range(4):  # episodes are cut by fragments, and those by max_seq_len
        batch = trainer.sample()["default"]
        values, following = [], []
        for entry in batch.split():
            if entry.start_steps[0] == 0:
                carried = None, None, None
            for observation, action, reward in zip(
                entry.observations, entry.actions, entry.rewards, strict=True
            ):
                _, state, info = policy.compute_single_action(observation, *carried)
                values.append(info["value"])
                carried = state, action, reward
            last = policy.compute_single_action(entry.last_observations[0], *carried)[2]["value"]
            following += [*values[len(following) + 1 :], last * ~entry.terminations[-1]]
        steps = learner.prepare(batch)
        np.testing.assert_allclose(steps["old_values"], values, atol=1e-5)
        np.testing.assert_allclose(steps["targets"], batch.rewards + following, atol=1e-5)
        shuffled = list(minibatches(steps, 4, np.random.default_rng(0)))
        assert sum(len(part["positions"]) for part in shuffled) == 8
        for part in shuffled:
            torch.testing.assert_close(learner.evaluate_actions(part).values, part["old_values"])


def test_each_agent_has_its_own_state(make):
    multiagent = {"policies": {"a": None, "b": None}}
    trainer = make("PPO", Relay, model=FED_BACK, multiagent=multiagent)
    for policy_id, batch in trainer.sample().items():
        learner = trainer._learners[policy_id]
        values = learner.prepare(batch)["old_values"]
        reported = learner.network.value_head(torch.tensor(batch.agent_infos["h"]))[:, 0]
        torch.testing.assert_close(values, reported)


def test_exported_model_takes_and_returns_the_state(make):
    trainer = noisy(make("PPO", "Pendulum-v1", model=LSTM))
    model = torch.export.load(trainer.export_model("model")).module()
    state, h, c = None, torch.zeros(1, 16), torch.zeros(1, 16)
    for observation in np.eye(3, dtype=np.float32):
        expected, state, _ = trainer.get_policy().compute_single_action(
            observation, state, explore=False
        )
        action, h, c = model(torch.tensor(observation[None]), h, c, torch.zeros(1, 0))
        np.testing.assert_allclose(
            np.hstack([action, h, c])[0], np.hstack([expected, *state]), 1e-4
        )


def test_mistakes_are_named(make):
    policy, observation = make("PPO", model=FED_BACK).get_policy(), np.ones(4)
    _, state, _ = policy.compute_single_action(observation)
    with pytest.raises(ValueError, match="needs prev_reward"):
        policy.compute_single_action(observation, state, prev_action=1)
    with pytest.raises(ValueError, match=r"two arrays of shape \(16,\)"):
        policy.compute_single_action(observation, state[:1])
    with pytest.raises(ValueError, match="no recurrent state"):
        make("PPO").get_policy().compute_single_action(observation, state)
    for run in "DQN", "ES":
        with pytest.raises(ValueError, match=r"'model\.use_lstm'"):
            make(run, model=LSTM)
