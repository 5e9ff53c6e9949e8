"""Code written for plain SB3 runs on our classes, and sees, logs and learns the same."""

import copy
import os
import signal
import threading
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import wrappers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.nn.utils import parametrizations, prune

from mpsampler import WorkerError
from mpsampler.integrations import sb3 as ours
from mpsampler.integrations.sb3.monitor import monitor_for_factory
from mpsampler.integrations.sb3.networks import structure
from mpsampler.integrations.sb3.packed_infos import pack, unpack
from mpsampler.integrations.sb3.worker import EPISODE_END, AutoresetEnv
from tests.integrations.sb3.sb3_doubles import SMALL, Walk, Watcher, assert_same_run, plain_env

# A forked worker need not import torch again.
pytestmark = pytest.mark.usefixtures("forked_workers")

OPTIONS = {
    "PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
    "A2C": {},
    "SAC": {"buffer_size": 100, "batch_size": 4, "learning_starts": 16},
    "TD3": {"buffer_size": 100, "batch_size": 4, "learning_starts": 16},
    "DQN": {"buffer_size": 100, "batch_size": 4, "learning_starts": 16},
}


def build(library, name, env, **options):
    options = {"seed": 0, "policy_kwargs": dict(SMALL), **OPTIONS[name], **options}
    return getattr(library, name)("MlpPolicy", env, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_any_vec_env_gives_plain_sb3_s_run(name):
    def train(library, watcher):
        source = "CartPole-v1" if name == "DQN" else Walk
        env = VecNormalize(VecFrameStack(make_vec_env(source, 2), 2))
        return build(library, name, env).learn(64, watcher)

    watchers = Watcher(), Watcher()
    assert_same_run(train(ours, watchers[0]), train(sb3, watchers[1]), *watchers)


def test_the_workers_envs_can_be_wrapped_and_given_back(walks):
    def train(library, env, watcher):
        model = build(library, "A2C", env)
        model.set_env(VecNormalize(model.get_env()))
        return model.learn(60, watcher)

    watchers = Watcher(), Watcher()
    model = train(ours, walks.vec, watchers[0])
    assert_same_run(model, train(sb3, plain_env(walks), watchers[1]), *watchers)
    model.set_env(walks.vec)
    assert model.learn(20).num_timesteps == 20


def test_env_that_cannot_be_copied_stays_in_this_process(tmp_path):
    env = Monitor(Walk(), str(tmp_path))
    model = build(ours, "A2C", env).learn(30)
    logged = [episode["r"] for episode in model.ep_info_buffer]
    assert logged and load_results(str(tmp_path))["r"].tolist() == logged


def test_an_env_object_is_the_one_that_trains():
    def train(library):
        env, watcher = wrappers.TransformReward(Walk(), float), Watcher()
        model = build(library, "A2C", env).learn(10, watcher)
        env.func = lambda reward: 9.0
        return model.learn(10, watcher), watcher

    (model, watcher), (plain, plain_watcher) = train(ours), train(sb3)
    assert_same_run(model, plain, watcher, plain_watcher)
    assert watcher.column("rewards")[-1] == 9


def test_a_change_to_an_env_object_that_workers_have_copied_is_refused():
    env = gymnasium.make("CartPole-v1")
    with build(ours, "A2C", env, n_workers=2) as model:
        assert env.spec and env.action_space.sample() in (0, 1)  # reading changes nothing
        model.learn(10)
        env.unwrapped.gravity = 1.6
        with pytest.raises(ValueError, match=r"has been changed.*set_attr"):
            model.learn(10)
        model.set_env(env)
        assert model.learn(10).get_env().get_attr("gravity") == [1.6, 1.6]


def test_a_change_inside_an_attribute_of_the_policy_reaches_the_workers():
    class Fixed(ActorCriticPolicy):
        def forward(self, observations):
            actions, values, log_probs = super().forward(observations)
            return torch.full_like(actions, self.settings["action"]), values, log_probs

    with ours.A2C(Fixed, "CartPole-v1") as model:
        model.policy.settings = {}
        for action in 0, 1:
            model.policy.settings["action"] = action
            assert (model.learn(5).rollout_buffer.actions == action).all()
        unchanged = structure(model.policy)
        assert structure(model.learn(10).policy) == unchanged


def test_force_reset_false_continues_an_env_and_restarts_new_ones():
    env = Monitor(gymnasium.make("Pendulum-v1"))
    build(sb3, "A2C", env, n_steps=2).learn(2).save("model")
    ours.A2C.load("model", env, force_reset=False).learn(2, reset_num_timesteps=False)
    assert len(env.rewards) == 4
    with ours.A2C.load("model", "Pendulum-v1", force_reset=False, n_workers=2) as model:
        assert model.learn(4, reset_num_timesteps=False).rollout_buffer.episode_starts[0].all()


def test_what_needs_one_env_gets_one_by_default():
    plain = build(sb3, "TD3", Walk(), train_freq=(1, "episode")).learn(8)
    plain.save("model")
    plain.save_replay_buffer("buffer")
    with ours.TD3.load("model", Walk) as model:
        model.load_replay_buffer("buffer")
        assert model.learn(1).replay_buffer.size() > plain.replay_buffer.size()
    with build(ours, "TD3", Walk, train_freq=(1, "episode")) as model:
        assert model.learn(1).n_envs == 1


@pytest.mark.parametrize("name", ["SAC", "DQN", "PPO"])
def test_the_default_takes_as_many_gradient_steps_as_sb3(name):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    plain = build(sb3, name, env).learn(40)
    with build(ours, name, env) as model:
        model.learn(40)
    assert (model._n_updates, model.num_timesteps) == (plain._n_updates, plain.num_timesteps)


def test_env_made_from_an_id_renders():
    with build(ours, "A2C", "CartPole-v1", n_workers=1) as model:
        env = model.get_env()
        env.reset()
        assert env.render().shape == (400, 600, 3) and env.metadata["render_fps"] == 50


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda seen: seen[None], "shape"), (lambda seen: seen + 0.5, "int32")]
)
def test_an_observation_that_a_dummy_vec_env_would_alter_is_an_error(change, cause):
    def make():
        space = gymnasium.spaces.Box(-9, 9, (3,), np.int32)
        return wrappers.TransformObservation(Walk(), change, space)

    with build(ours, "A2C", make, n_workers=1) as model, pytest.raises(WorkerError, match=cause):
        model.learn(1)


def test_envs_with_their_own_generators_do_not_share_noise():
    def make():
        generator = np.random.default_rng()
        return wrappers.TransformReward(Walk(), lambda _: generator.random())

    watcher = Watcher()
    with build(ours, "A2C", make, n_workers=2, n_envs=2) as model:
        model.learn(20, watcher).learn(20, watcher)
    assert len(np.unique(watcher.column("rewards"))) == 40


def odd_info(step):
    info = {"cell": (1, 2), "items": [3, 4], "hit": True, "_hit": False, 7: None}
    info |= {"mixed": [1, 1.5, np.float32(2), np.int8(3)][step % 4], "zero_d": np.array(2.0)}
    return {**info, "nested": OrderedDict(a={"b": b"\0"}), "function": lambda: step}


class OddInfos(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return *self.env.step(action)[:4], odd_info(self.steps)


def test_infos_keep_their_keys_and_types():
    watcher = Watcher()
    with build(ours, "A2C", lambda: OddInfos(Walk()), n_workers=1, n_envs=2) as model:
        model.learn(20, watcher)
    assert watcher.column("dones").any()
    for step, seen in enumerate(watcher.steps, 1):
        for info in seen["infos"]:
            expected = odd_info(step)
            assert info["function"]() == expected.pop("function")()
            assert repr({key: info[key] for key in expected}) == repr(expected)


@pytest.mark.parametrize("last", [0.1, -(2**63), 2**63, np.float16(0.1), np.float32("inf"), None])
def test_infos_of_numbers_come_back_exactly(last):
    numbers = [
        True,
        np.False_,
        3,
        np.int32(-4),
        np.uint8(5),
        np.float32(0.1),
        np.float64(0.1),
        last,
    ]
    info = {f"key {index}": value for index, value in enumerate(numbers)}
    assert repr(unpack(pack(info))) == repr(info)


def scaled(env):
    return wrappers.TransformReward(env, lambda reward: reward / 100)


def test_logged_returns_are_a_factory_s_inner_ones_and_an_instance_s_outer_ones():
    for source, scale in (
        (lambda: scaled(gymnasium.make("CartPole-v1")), 1),
        (
            scaled(gymnasium.make("CartPole-v1")),
            0.01,
        ),
    ):
        with build(ours, "A2C", source, n_workers=1, n_steps=100) as model:
            episodes = model.learn(100).ep_info_buffer
        assert episodes
        assert [e["r"] for e in episodes] == pytest.approx([scale * e["l"] for e in episodes])


def logged_episodes(env, steps):
    row = AutoresetEnv(monitor_for_factory(env), 0, beat=lambda: None)
    row.start_episode(0)
    ends = (row.step(1)[4].get(EPISODE_END) for _ in range(steps))
    episodes = [unpack(end)[0].get("episode") for end in ends if end]
    logged = [(episode["r"], episode["l"]) for episode in episodes if episode]
    assert logged == list(zip(row.env.episode_returns, row.env.episode_lengths, strict=True))
    return logged


def test_episodes_that_a_wrapper_cuts_short_are_logged():
    env = wrappers.TimeLimit(scaled(gymnasium.make("CartPole-v1")), 3)
    assert logged_episodes(wrappers.RecordEpisodeStatistics(env), 7) == [(3, 3), (3, 3)]


class LosesLives(gymnasium.Wrapper):
    """Ends an episode at every third step, as Atari's wrapper does when a life is lost."""

    over = True

    def step(self, action):
        self.last, reward, self.over, _, info = self.env.step(action)
        return self.last, reward / 2, self.over or self.env._elapsed_steps % 3 == 0, False, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.over else (self.last, {})


def test_whole_games_are_logged_as_under_make_vec_env():
    plain = make_vec_env("CartPole-v1", seed=0)
    plain.reset()
    infos = [plain.step(np.ones(1, int))[3][0] for _ in range(30)]
    expected = [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info]
    assert len(expected) > 1
    assert logged_episodes(LosesLives(gymnasium.make("CartPole-v1")), 30) == expected


class Tempered(sb3.ppo.MlpPolicy):
    temperature = 1.0

    def forward(self, observations, deterministic=False):
        actions, values, log_probs = super().forward(observations, deterministic)
        return actions, values * self.temperature, log_probs


class ChecksValues(BaseCallback):
    """Compares what the workers computed with what the model's own policy does."""

    def _on_step(self):
        with torch.no_grad():
            _, expected, _ = self.model.policy(self.locals["obs_tensor"])
        torch.testing.assert_close(self.locals["values"], expected)
        return True


CHANGES = {
    "pruned": lambda policy: prune.l1_unstructured(policy.value_net, "weight", 0.5),
    "activation": lambda policy: policy.mlp_extractor.value_net.__setitem__(1, torch.nn.ReLU()),
    "hook": lambda policy: policy.value_net.register_forward_hook(lambda _, __, value: value + 1),
    "attribute": lambda policy: setattr(policy, "temperature", 3.0),
    "array": lambda policy: setattr(policy, "temperature", torch.tensor(3.0)),
    "parametrized": lambda policy: parametrizations.weight_norm(policy.value_net),
    "unpicklable": lambda policy: setattr(policy.value_net, "lock", threading.Lock()),
}


@pytest.mark.filterwarnings("ignore:The workers only step the envs")
@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_policy_reach_the_actions(walks, change):
    model = ours.A2C(Tempered, walks.vec, seed=0, policy_kwargs=copy.deepcopy(SMALL)).learn(20)
    CHANGES[change](model.policy)
    check = ChecksValues()
    model.learn(60, check, reset_num_timesteps=False)
    assert check.n_calls == 15


def test_a_rebuilt_worker_keeps_what_was_set():
    with build(ours, "A2C", "CartPole-v1") as model:
        model.get_env().set_attr("gravity", 1.6)
        os.kill(model.get_env().sampler.worker_pids[0], signal.SIGKILL)
        assert model.learn(10).get_env().get_attr("gravity") == [1.6]
