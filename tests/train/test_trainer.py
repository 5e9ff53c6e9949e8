"""What every trainer does."""

import math
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.train.doubles import Chain, Counter, Spaces, comparable, flat_weights

NESTED = spaces.Dict(
    {
        "action_mask": spaces.Box(1, 1, (3,), np.int8),
        "kind": spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3])]),
        "pixels": spaces.Box(0, 255, (2, 2), np.uint8),
        "place": spaces.Box(50, 60, (2,), np.float64),
    }
)


def test_counters_and_statistics_span_fragments(make):
    episodes, results = [], []
    callbacks = {
        "on_episode_end": lambda info: episodes.append(info["episode"]),
        "on_train_result": lambda info: results.append(info["result"]),
    }
    trainer = make(
        "PPO", Counter, rollout_fragment_length=5, num_envs_per_worker=1, callbacks=callbacks
    )
    assert [trainer.train() for _ in range(5)] == results
    assert [result["episodes_total"] for result in results] == [2, 3, 4, 4, 6]
    lengths = [1, 2, 7, 4, 9, 1]
    rewards = [n * (n + 1) / 2 for n in lengths]
    assert [(e["length"], e["reward"]) for e in episodes] == list(
        zip(lengths, rewards, strict=True)
    )
    expected = {
        "training_iteration": 5,
        "timesteps_total": 25,
        "timesteps_this_iter": 5,
        "episode_reward_mean": np.mean(rewards),
        "episode_reward_min": 1,
        "episode_reward_max": 45,
        "episode_len_mean": 4,
        "policy_reward_mean": {"default": np.mean(rewards)},
    }
    assert {key: results[-1][key] for key in expected} == expected and trainer.iteration == 5


def test_horizon_and_complete_episodes(make):
    config = {"rollout_fragment_length": 10, "num_envs_per_worker": 1, "horizon": 4}
    result = make("PPO", batch_mode="complete_episodes", **config).train()
    assert (result["timesteps_total"], result["episode_len_mean"]) == (12, 4)


def test_seed_decides_the_results_and_the_callers_state_is_untouched(make, run):
    def outcome(seed, **config):
        trainer = make(run, seed=seed, observation_filter="MeanStdFilter", **config)
        results = [trainer.train() for _ in range(2)]
        assert ["evaluation" in result for result in results] == [False, bool(config)]
        results[1].pop("evaluation", None)
        return list(map(comparable, results)), flat_weights(trainer).tolist()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    first, again, other = outcome(1), outcome(1, evaluation_interval=2), outcome(2)
    assert first == again and first[0] != other[0] and first[1] != other[1]
    assert states() == before


@pytest.mark.parametrize(("run", "config"), [("ES", {}), ("DQN", {"overlap_sampling": True})])
def test_processes_give_what_the_local_backend_gives(make, run, config):
    config = {**config, "num_workers": 2 if run == "ES" else 1}
    local, processes = (
        make(run, backend=backend, observation_filter="MeanStdFilter", **config)
        for backend in ("local", "multiprocessing")
    )
    assert comparable(local.train()) == comparable(processes.train())
    assert (flat_weights(local) == flat_weights(processes)).all()
    processes.stop()
    with pytest.raises(RuntimeError, match="stopped"):
        processes.train()


def test_evaluation_is_the_greedy_policy_in_a_plain_loop(make, run):
    trainer = make(run, Chain, evaluation_interval=1)
    evaluation, env = trainer.train()["evaluation"], Chain()
    observation = env.reset()[0]
    observation, first, *_ = env.step(trainer.compute_action(observation))
    total = first + env.step(trainer.compute_action(observation))[1]
    assert evaluation["episode_reward_min"] == evaluation["episode_reward_max"] == total
    assert {trainer.compute_action(observation, explore=True) for _ in range(40)} == {0, 1}


def test_weights_are_copies_and_are_checked(make, run):
    source, target = make(run), make(run, seed=1)
    weights = source.get_weights()
    target.set_weights(weights)
    for array in weights["default"].values():
        array += 1
    assert (flat_weights(source) == flat_weights(target)).all() and flat_weights(source).any()
    with pytest.raises(ValueError, match="but in this model it is"):
        target.set_weights(make(run, model={"hidden_sizes": [3]}).get_weights())
    with pytest.raises(ValueError, match=r"has shape \(1,\), not \(4,\)"):
        target.compute_action([0.0])


@pytest.mark.parametrize("shape", [(36, 36, 3), (3, 36, 36)])
@pytest.mark.parametrize("run", ["PPO", "DQN"])
def test_images_get_convolutions_that_learn(make, run, shape):
    small = {"buffer_size": 99, "minibatch_size": 4, "timesteps_per_iteration": 1}
    env_config = {"observations": spaces.Box(0, 255, shape, np.uint8)}
    trainer = make(run, Spaces, env_config=env_config, **(small if run == "DQN" else {}))
    first = next(m for m in trainer.get_policy().network.modules() if type(m) is torch.nn.Conv2d)
    before = first.weight.clone()
    trainer.train()
    assert first.in_channels == 3 and not torch.equal(before, first.weight)


def test_own_module_is_copied_and_trained(make):
    module = torch.nn.Linear(4, 5)
    before = module.weight.clone()
    trainer = make("PPO", model={"custom_model": module})
    trainer.train()
    assert torch.equal(module.weight, before)
    assert not torch.equal(trainer.get_policy().network.body.weight, before)
    model = {
        "custom_model": lambda shape, width: torch.nn.Linear(shape[0], width),
        "custom_model_config": {"width": 7},
    }
    assert make("DQN", model=model).get_weights()["default"]["head.weight"].shape == (2, 7)


def act_from_npz(path, x):
    model = np.load(path)
    x = ((x[:, model["columns"]] - model["shift"]) / model["scale"]).clip(
        -model["limit"], model["limit"]
    )
    return np.tanh(x @ model["w0"] + model["b0"]) @ model["w1"] + model["b1"]


@pytest.mark.parametrize(
    ("run", "observation_filter"),
    [("ES", "NoFilter"), ("ES", "MeanStdFilter"), ("DQN", "MeanStdFilter"), ("PPO", "NoFilter")],
)
def test_exported_model_acts_as_the_trainer_does(make, run, observation_filter):
    env_config = {"observations": NESTED}
    if run == "PPO":
        env_config = {"observations": spaces.Box(-9, 9, (2, 2)), "actions": spaces.Box(-1, 2, (2,))}
    trainer = make(run, Spaces, env_config=env_config, observation_filter=observation_filter)
    trainer.train()
    rng, weights = np.random.default_rng(0), trainer.get_weights()["default"]
    noisy = {name: rng.normal(size=w.shape) * (w.ndim == 2) for name, w in weights.items()}
    trainer.set_weights({"default": noisy})
    space = env_config["observations"]
    space.seed(0)
    observations = [space.sample() for _ in range(60)]
    x = np.float32([spaces.flatten(space, observation) for observation in observations])
    path = trainer.export_model("model")
    if run == "ES":
        outputs = act_from_npz(path, x)
    else:
        outputs = torch.export.load(path).module()(torch.from_numpy(x)).numpy()
    expected = np.array([trainer.compute_action(observation) for observation in observations])
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(
        outputs if run == "PPO" else outputs.argmax(1) - 1, expected, atol=1e-3
    )
    with pytest.raises(FileExistsError):
        trainer.export_model("model")


def test_reward_that_is_nan_stops_training_before_it_reaches_the_weights(make, run):
    class Broken(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, math.nan, *rest

    trainer = make(run, Broken)
    with pytest.raises(FloatingPointError, match="NaN"):
        trainer.train()
    assert np.isfinite(flat_weights(trainer)).all()


@pytest.mark.parametrize("persistent", [False, True])
def test_failing_mock(make, persistent):
    trainer, restored = (make("MockFailing", fail_at=2, persistent_error=persistent) for _ in "ab")
    trainer.train()
    restored.restore(trainer.save("out"))
    with pytest.raises(RuntimeError, match="iteration 2"):
        trainer.train()
    for again in trainer, restored:
        if persistent:
            with pytest.raises(RuntimeError, match="iteration 2"):
                again.train()
        else:
            assert again.train()["training_iteration"] == 2


def test_mock_curves(make):
    saturating = make("MockSaturating", height=5, width=2)
    rewards = [saturating.train()["episode_reward_mean"] for _ in range(30)]
    assert rewards == sorted(rewards) and rewards[1::28] == pytest.approx([3.80797, 5])
    follower = make("MockParameter", reward_per_iteration=-3)
    assert [follower.train()["episode_reward_mean"] for _ in range(2)] == [-3, -6]
