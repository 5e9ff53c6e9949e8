import io
import os
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import mpsampler as mps
from mpsampler.integrations.sb3 import from_sb3
from mpsampler.integrations.sb3.saved_files import _build, _calls_in
from tests.integrations.sb3.sb3_doubles import GoalWalk, Walk

OFF_POLICY = {"buffer_size": 10}


def sample(policy, env, steps=40, update=None):
    options = {"n_workers": 2, "n_envs": 2, "worker_class": mps.FragmentWorker, "seed": 0}
    with mps.LocalSampler(policy, env, **options) as sampler:
        return sampler.obtain_samples(0, steps, update)


def assert_acts_as(model, batch, prepare=lambda observations: observations):
    expected, _ = model.predict(prepare(batch.observations), deterministic=True)
    np.testing.assert_allclose(batch.actions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cls", "env", "options"),
    [
        (sb3.PPO, "CartPole-v1", {}),
        (sb3.A2C, Walk, {"use_sde": True}),
        (sb3.A2C, GoalWalk, {}),
        (sb3.A2C, Walk, {"policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": [8]}}),
        (sb3.SAC, Walk, {"use_sde": True, **OFF_POLICY}),
        (sb3.TD3, Walk, OFF_POLICY),
        (sb3.DQN, "FrozenLake-v1", OFF_POLICY),
    ],
)
def test_policy_acts_as_the_model_predicts(tmp_path, cls, env, options):
    kind = "MultiInputPolicy" if env is GoalWalk else "MlpPolicy"
    model = cls(kind, make_vec_env(env), seed=0, **options)
    if cls is sb3.A2C:  # training leaves tensors in the policy that cannot simply be copied
        model.learn(5)
    model.save(tmp_path / "model")
    for source in model, tmp_path / "model":
        assert_acts_as(model, sample(from_sb3(source), env))


def test_policy_is_a_copy_that_takes_parameters():
    first, second = (sb3.TD3("MlpPolicy", Walk(), seed=seed, **OFF_POLICY) for seed in (0, 1))
    policy = from_sb3(first)
    assert_acts_as(second, sample(policy, Walk, update=second.policy.state_dict()))
    policy.set_param_values(from_sb3(second).get_param_values())
    assert_acts_as(second, sample(policy, Walk))
    assert not torch.equal(first.actor.mu[0].weight, second.actor.mu[0].weight)


def test_loading_leaves_the_random_state_alone():
    def state():
        return pickle.dumps((np.random.get_state(), torch.get_rng_state().numpy()))

    file = io.BytesIO()
    sb3.PPO("MlpPolicy", "CartPole-v1", seed=0).save(file)
    torch.manual_seed(1)
    np.random.seed(1)
    before = state()
    from_sb3(file)
    assert state() == before


def test_exploring_dqn_keeps_its_exploration_rate():
    model = sb3.DQN("MlpPolicy", "CartPole-v1", seed=0, **OFF_POLICY)
    model.exploration_rate = 0.5
    batch = sample(from_sb3(model, deterministic=False), "CartPole-v1", 800)
    greedy, _ = model.predict(batch.observations, deterministic=True)
    assert np.mean(batch.actions != greedy) == pytest.approx(0.25, abs=0.06)


def test_exploring_gsde_gives_every_row_and_step_its_own_noise():
    model = sb3.SAC("MlpPolicy", Walk(), use_sde=True, seed=0, **OFF_POLICY)
    policy = from_sb3(model, deterministic=False)
    actions = np.array([policy.get_actions(np.ones((3, 3)))[0] for _ in range(2)])
    assert len(np.unique(actions)) == actions.size


@pytest.mark.parametrize(
    ("env", "kind", "options"),
    [
        (Walk, "MlpPolicy", {"clip_obs": 1.5}),
        (Walk, "MlpPolicy", {"norm_obs": False}),
        (GoalWalk, "MultiInputPolicy", {"norm_obs_keys": ["achieved_goal"]}),
    ],
)
def test_observations_are_normalised_as_in_training(env, kind, options):
    normalised = VecNormalize(make_vec_env(env), **options)
    model = sb3.A2C(kind, normalised, seed=0).learn(10)
    model.save("model")
    normalised.save("statistics.pkl")
    for policy in from_sb3(model), from_sb3("model", vec_normalize="statistics.pkl"):
        assert_acts_as(model, sample(policy, env), normalised.normalize_obs)
    with pytest.raises(ValueError, match="trained in a VecNormalize"):
        from_sb3("model")


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(100, 101, np.float32), (-np.inf, np.inf, float)]
)
def test_an_off_policy_file_shows_that_it_needs_its_statistics(low, high, dtype):
    def env():
        space = gymnasium.spaces.Box(low, high, (3,), dtype)
        far = gymnasium.wrappers.TransformObservation
        return far(Walk(), lambda seen: (100.5 + np.sin(seen) / 2).astype(dtype), space)

    sb3.SAC("MlpPolicy", env(), **OFF_POLICY).learn(3).save("raw")
    sb3.SAC("MlpPolicy", VecNormalize(make_vec_env(env)), **OFF_POLICY).learn(3).save("scaled")
    with pytest.raises(ValueError, match="trained in a VecNormalize"):
        from_sb3("scaled")
    for name, given in ("raw", None), ("scaled", False):
        assert_acts_as(sb3.SAC.load(name), sample(from_sb3(name, vec_normalize=given), env))


class Marker:
    def __reduce__(self):
        return os.makedirs, ("ran", 0o777, True)


def test_a_file_runs_its_own_code_only_if_allowed():
    class Extractor(FlattenExtractor):
        def __init__(self, space, marker=None):
            super().__init__(space)

    model = sb3.A2C("MlpPolicy", Walk(), policy_kwargs={"features_extractor_class": Extractor})
    model.save("own")
    model.policy_kwargs["features_extractor_kwargs"] = {"marker": Marker()}
    model.save("marked")
    model.policy_kwargs, model.note = {}, Marker()
    model.save("plain")
    Path("statistics.pkl").write_bytes(pickle.dumps(Marker()))
    from_sb3("plain")
    for name, statistics in ("own", None), ("marked", None), ("plain", "statistics.pkl"):
        with pytest.raises(ValueError, match="allow_pickle=True"):
            from_sb3(name, vec_normalize=statistics)
    assert not Path("ran").exists()
    assert_acts_as(model, sample(from_sb3("marked", allow_pickle=True), Walk))
    assert Path("ran").exists()


@pytest.mark.parametrize("protocol", [4, 5])
def test_spaces_and_arrays_are_read_as_pickle_reads_them(protocol):
    spaces = gymnasium.spaces
    parts = {
        "box": spaces.Box(np.float32([[0, 1], [2, 3]]).T, 9, seed=0),
        "image": spaces.Box(0, 255, (2, 2, 3), np.uint8),
        "one": spaces.Discrete(3, start=-1),
        "many": spaces.MultiDiscrete([2, 5]),
        "bits": spaces.MultiBinary(3),
    }
    array = np.arange(24, dtype=">f4").reshape(2, 3, 4).transpose(1, 2, 0)
    space, read = _build(_calls_in(pickle.dumps((spaces.Dict(parts), array), protocol)))
    assert space == spaces.Dict(parts)
    assert space.sample() in spaces.Dict(parts)
    np.testing.assert_array_equal(read, array)
    for other in np.array([None]), torch.load, torch.nn.Linear(1, 1):
        with pytest.raises(ValueError, match="allow_pickle"):
            _build(_calls_in(pickle.dumps(other, protocol)))


def test_what_is_not_a_plain_model_is_refused():
    class Recurrent(ActorCriticPolicy):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    model = sb3.A2C(Recurrent, "CartPole-v1")
    with pytest.raises(TypeError, match="Recurrent overrides predict"):
        from_sb3(model)
    with pytest.raises(TypeError, match="SB3 model or its saved file"):
        from_sb3(model.policy)
    model.save("partial", exclude=["policy_class"])
    with pytest.raises(ValueError, match="whole SB3 model"):
        from_sb3("partial")
    with pytest.raises(FileNotFoundError):
        from_sb3("absent")
