import time

import gymnasium
import numpy as np
from gymnasium import spaces

from mpsampler.train.algorithms.dqn import QLearner
from tests.train.doubles import Counter

SMALL = {
    "learning_starts": 0,
    "minibatch_size": 8,
    "rollout_fragment_length": 10,
    "updates_per_step": 0.1,
}


def test_each_worker_explores_with_the_papers_epsilon(make):
    config = {"num_envs_per_worker": 50, "learning_starts": 10_000, "timesteps_per_iteration": 9000}
    trainer = make("APEX", Counter, backend="local", num_workers=8, **SMALL | config)
    weights = trainer.get_weights()
    weights["default"]["head.bias"][:] = 1000, 0
    trainer.set_weights(weights)
    learner, chosen = trainer._learners["default"], {}
    learner.add = lambda batch, _: chosen.setdefault(batch.worker_ids[0], []).extend(batch.actions)
    trainer.train()
    epsilons = 0.4 ** (1 + np.arange(8))
    np.testing.assert_allclose(trainer._epsilons(), epsilons, rtol=1e-6)
    # Half of the random actions are not the greedy one.
    np.testing.assert_allclose([2 * np.mean(chosen[i]) for i in range(8)], epsilons, atol=0.05)


def test_replay_gets_every_step_as_the_env_gave_it(make):
    config = {"n_step": 1, "observation_filter": "MeanStdFilter", "timesteps_per_iteration": 50}
    trainer = make("APEX", Counter, backend="local", **SMALL | config)
    result = [trainer.train() for _ in range(2)][-1]
    steps = trainer._learners["default"].replay.transitions()
    assert len(steps.rewards) == result["timesteps_total"]
    np.testing.assert_allclose(steps.observations[:, 1] + 1, steps.rewards, atol=1e-3)
    np.testing.assert_allclose(steps.next_observations[:, 1], steps.rewards, atol=1e-3)


class Tally(gymnasium.Env):
    """Adds a byte to a file at each step."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, path):
        self.path = path

    def reset(self, **_):
        return 0, {}

    def step(self, action):
        with self.path.open("ab") as file:
            file.write(b".")
        return 0, 0.0, False, False, {}


def test_workers_sample_during_an_update(make, tmp_path, monkeypatch):
    path, update = tmp_path / "steps", QLearner.update

    def update_after_500_steps(learner, rng):
        while path.stat().st_size < 500:
            time.sleep(0.01)
        return update(learner, rng)

    monkeypatch.setattr(QLearner, "update", update_after_500_steps)
    config = {"env_config": {"path": path}, "num_workers": 1, "timesteps_per_iteration": 100}
    result = make("APEX", Tally, **SMALL | config).train()
    assert result["timesteps_total"] == path.stat().st_size >= 500
    assert 1 <= result["learner"]["default"]["updates"] <= 10


def test_rllibs_training_intensity_sets_the_updates(make):
    config = make("APEX", train_batch_size=512, training_intensity=8).config
    assert (config["minibatch_size"], config["updates_per_step"]) == (512, 1 / 64)
