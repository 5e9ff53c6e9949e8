"""The methods of the trainers' policies, and policies of version 1."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import train
from mpsampler.train.saving import checkpoints
from tests.train.doubles import Spaces, flat_weights

SAMPLES = Path(__file__).parent / "samples"
TINY = {"hidden_sizes": [2]}


def grey():
    """The env of the samples. Version 1 gave it no convolutions, and did not scale its actions."""
    observations = spaces.Box(0, 255, (16, 16), np.uint8)
    return Spaces({"observations": observations, "actions": spaces.Box(-1, 4, (2,))})


@pytest.fixture
def recorded():
    """Observations, and the greedy actions that version 1 took for them."""
    with np.load(SAMPLES / "actions_v1_grey.npz") as arrays:
        return dict(arrays)


def act(policy, observations):
    return [policy.compute_single_action(row, explore=False)[0] for row in observations]


@pytest.mark.parametrize("run", ["PPO", "ES"])
def test_version_1_acts_as_it_did_also_after_another_save(make, run, recorded):
    path, trainer = SAMPLES / f"checkpoint_v1_grey_{run}", make(run, grey, model=TINY)
    trainer.restore(path)
    agents = (
        train.load_agent(path, env=grey),
        train.load_agent(trainer.save("out"), allow_pickle=True),
    )
    for policy in trainer.get_policy(), *(agent.policy for agent in agents):
        np.testing.assert_allclose(act(policy, recorded["observations"]), recorded[run], atol=1e-6)
    before = flat_weights(trainer)
    assert trainer.train()["training_iteration"] == 2 and (flat_weights(trainer) != before).any()


def test_a_pickled_policy_of_version_1_acts_as_it_did(recorded):
    policy = pickle.loads((SAMPLES / "policy_v1_grey_PPO.pkl").read_bytes())
    np.testing.assert_allclose(act(policy, recorded["observations"]), recorded["PPO"], atol=1e-6)


def test_a_failed_restore_of_version_1_changes_nothing(make, recorded):
    trainer, twin = (make("PPO", grey, model={"hidden_sizes": [3]}) for _ in "ab")
    trainer.train(), twin.train()
    with pytest.raises(ValueError, match="does not fit"):
        trainer.restore(SAMPLES / "checkpoint_v1_grey_PPO")
    trainer.train(), twin.train()
    assert (flat_weights(trainer) == flat_weights(twin)).all()


@pytest.mark.parametrize(("run", "epsilon"), [("PPO", 1e-5), ("DQN", 1e-8)])
def test_the_optimiser_of_version_1_goes_on_from_its_moments(make, run, epsilon):
    path = SAMPLES / f"checkpoint_v1_{run}"
    trainer = make(run, model={"hidden_sizes": [4]}, observation_filter="MeanStdFilter")
    trainer.restore(path)
    learner = trainer._learners["default"]
    before = torch.nn.utils.parameters_to_vector(learner.network.parameters()).detach().numpy()
    learner.optimiser.minimise(sum(w.sum() for w in learner.network.parameters()) / 8, 0.1, None)
    after = torch.nn.utils.parameters_to_vector(learner.network.parameters()).detach().numpy()

    saved = checkpoints.read(path)[1]["learner"]["optimisers"]["default"]
    mean = (0.9 * saved["mean"] + 0.1 / 8) / (1 - 0.9 ** (saved["steps"] + 1))
    square = (0.999 * saved["square"] + 0.001 / 64) / (1 - 0.999 ** (saved["steps"] + 1))
    np.testing.assert_allclose(after, before - 0.1 * mean / (square**0.5 + epsilon), atol=1e-5)


def test_state_carries_a_policy_and_is_checked(make, run):
    source, target = make(run), make(run, seed=1)
    target.get_policy().set_state(pickle.loads(pickle.dumps(source.get_policy().get_state())))
    assert (flat_weights(source) == flat_weights(target)).all()
    with pytest.raises(ValueError, match="The state has activation elu"):
        target.get_policy().set_state(
            make(run, model={"activation": "elu"}).get_policy().get_state()
        )
    with pytest.raises(ValueError, match="use set_weights"):
        target.get_policy().set_state(source.get_policy().get_weights())


def test_single_action_comes_with_state_and_info(make, run):
    policy = make(run).get_policy()
    observation = gymnasium.make("CartPole-v1").reset(seed=0)[0]
    assert policy.compute_single_action(observation, [], explore=False)[1:] == ([], {})
    assert {policy.compute_single_action(observation)[0] for _ in range(40)} == {0, 1}


@pytest.mark.parametrize("run", ["PPO", "ES"])
def test_export_gives_scores_and_then_numbers_in_the_envs_units(make, run):
    actions = spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.Discrete(3)])
    env_config = {"observations": spaces.Box(-1, 1, (2,)), "actions": actions}
    policy = make(run, Spaces, env_config=env_config, model={"hidden_sizes": []}).get_policy()
    rng = np.random.default_rng(0)
    policy.set_weights({k: rng.normal(0, 0.3, w.shape) for k, w in policy.get_weights().items()})
    x, path = rng.standard_normal((20, 2), np.float32), policy.export_model("model")
    if run == "PPO":
        outputs = torch.export.load(path).module()(torch.from_numpy(x)).numpy()
    else:
        with np.load(path) as model:
            outputs = x @ model["w0"] + model["b0"]
            outputs[:, 3:] = outputs[:, 3:].clip(model["low"], model["high"])
    numbers, choices = zip(*act(policy, x), strict=True)
    np.testing.assert_allclose(outputs[:, 3:], numbers, atol=1e-4)
    assert outputs[:, :3].argmax(1).tolist() == list(choices)
