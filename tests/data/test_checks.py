"""Envs and policies as people really write them: stored truthfully, or refused by name."""

import copy
import typing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import mpsampler as mps
from mpsampler.data.nest import take
from tests.doubles import CodedEnv, CodedPolicy, check_coded, zero_policy


class Careless(CodedEnv):
    """Shares one observation buffer and one info among all its instances."""

    buffer, info = np.zeros(5), {"t": 0, "trail": [], "array": np.zeros(1)}

    def observe(self, action):
        self.buffer[:] = super().observe(action)
        return self.buffer

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        self.info.update(info)
        return observation, self.info

    def step(self, action):
        *result, _ = super().step(action)
        self.info["t"] = self.info["array"][0] = self.t
        self.info["trail"][:] = [{"t": self.t}]
        return *result, self.info


class CarelessPolicy(CodedPolicy):
    def get_actions(self, observations):
        actions, infos = copy.deepcopy(super().get_actions(observations))
        if not hasattr(self, "out"):
            self.out = actions, infos
        self.out[0][:] = actions
        for key, values in infos.items():
            self.out[1][key][:] = values
        observations[:] = -5
        return self.out

    def observe(self, actions, rewards):
        actions[:] = rewards[:] = -5


def test_reused_and_mutated_buffers(make_local, layout):
    sampler = make_local(CarelessPolicy(), Careless, **layout)
    for _ in range(3):
        batch = sampler.obtain_samples(0, 50, None)
        check_coded(batch)
        assert (batch.env_infos["array"][:, 0] == batch.env_infos["t"]).all()
        assert [trail[0]["t"] for trail in batch.env_infos["trail"]] == list(batch.env_infos["t"])


class Scripted(gym.Env):
    """Three steps an episode; ``results`` replaces parts of what step t returns."""

    def __init__(self, space=None, action_space=None, **results):
        self.observation_space = space or spaces.Box(0, 255, (2,), np.uint8)
        self.action_space = action_space or spaces.Discrete(2)
        self.results = results

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        parts = {"obs": self.observation_space.sample(), "reward": 1.0, "info": {}}
        parts.update({key: values[self.t - 1] for key, values in self.results.items()})
        if isinstance(action, np.ndarray):
            action *= 0
        return parts["obs"], parts["reward"], self.t == 3, False, parts["info"]


def test_env_that_mutates_its_action(make_local):
    env = Scripted(action_space=spaces.Box(-9, 9, (2,)))
    batch = make_local(lambda obs: np.full((len(obs), 2), 0.5), env).obtain_samples(0, 9)
    assert batch.actions.dtype == np.float32 and (batch.actions == 0.5).all()


SPACES = [
    spaces.Box(-1, 1, (2, 3), np.float16),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(-1, 1, ()),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[3, 4], [5, 6]]),
    spaces.MultiBinary([2, 2]),
    spaces.Dict(b=spaces.Tuple([spaces.Discrete(3), spaces.Dict(c=spaces.Box(0, 1, (2,)))])),
    spaces.Tuple([spaces.Text(5), spaces.Box(0, 1, (2,))]),
    spaces.Text(8),
    spaces.Sequence(spaces.Discrete(4)),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
]


class Echo(Scripted):
    """Observes its action, and keeps its own list of them."""

    def __init__(self, space):
        super().__init__(space, space)
        self.seen = []

    def step(self, action):
        assert self.action_space.contains(np.asarray(action) if self.is_box() else action)
        self.seen.append(copy.deepcopy(action))
        self.t += 1
        return action, 1, self.t == 3, False, {}

    def is_box(self):
        return isinstance(self.action_space, spaces.Box)


def test_every_space_as_observation_and_action(make_any, layout):
    sampler = make_any(None, CodedEnv, **layout)
    for space in SPACES:
        batch = sampler.obtain_samples(
            0,
            24,
            lambda obs, s=space: [s.sample() for _ in range(layout.get("n_envs", 1))],
            Echo(space),
        )
        seen = [action for env in sampler.call("seen") for action in env]
        following = batch.next_observations
        assert len(seen) == len(batch.rewards)
        for t, action in enumerate(seen):
            assert data_equivalence(take(batch.actions, t), action, exact=True), space
            assert data_equivalence(take(following, t), action, exact=True), space
        assert len(mps.EpisodeBatch.from_list(batch.env_spec, batch.to_list()).rewards) == len(seen)


def test_rewards_of_any_scalar_kind(make_local):
    for rewards in [3, np.float32(0.5), np.array([2.5])], [True, np.int8(-1), np.array(0.1)]:
        batch = make_local(zero_policy, Scripted(reward=rewards), n_workers=1).obtain_episodes(1)
        assert batch.rewards.tolist() == [np.asarray(reward).item() for reward in rewards]


def test_infos_that_come_go_and_change(make_processes):
    infos = [
        {"grows": 0, "big": 2**60 + 1, "shape": np.zeros(2), "kind": 1, "xy": [1, 2]},
        {"grows": 0.5, "big": 0.5, "shape": np.ones(3), "kind": "one", "xy": (3, 4.5), 7: None},
        {"last": {"r": 3.0}, "huge": 10**30, "xy": [5, 6]},
    ]
    sampler = make_processes(zero_policy, [Scripted(info=infos), Scripted()])
    got = sampler.obtain_exact_episodes(1).env_infos
    for key in {key for info in infos for key in info}:
        assert got[f"_{key}"].tolist() == [key in info for info in infos] + [False] * 3
        for t, info in enumerate(infos):
            if key in info:
                value = got[key][t]
                assert np.asarray(value).tolist() == np.asarray(info[key]).tolist()
    assert (got["grows"].dtype, got["xy"].shape, got["kind"].dtype) == (float, (6, 2), object)


FINE = np.zeros(2, np.uint8)
CAMERA = spaces.Dict(camera=spaces.Box(0, 1, (4, 4, 3)))
FLOATS = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Scripted(obs=[FINE, FINE[:1]]), r"observation has shape \(1,\), but its space has \(2,\)"),
        (Scripted(obs=[FINE, 3]), r"observation has shape \(\)"),
        (Scripted(obs=[FINE, FINE[None]]), r"observation has shape \(1, 2\)"),
        (Scripted(obs=[[1.0, 2.0], [300.7, 0]]), "300.7, which would become .* uint8"),
        (Scripted(obs=[FINE, np.array([-1, 0], np.int8)]), "-1, which would become 255"),
        (Scripted(obs=[FINE, [None, 1]]), "numbers of dtype uint8 were expected"),
        (Scripted(FLOATS, obs=[np.full(2, 0.1), np.full(2, 1e300)]), "would become inf"),
        (
            Scripted(CAMERA, obs=[CAMERA.sample(), {"camera": np.zeros((4, 4))}]),
            r'\["camera"\] has',
        ),
        (Scripted(CAMERA, obs=[CAMERA.sample(), {"cam": 0}]), r"the keys \['cam'\], but"),
        (Scripted(reward=[1, np.ones(2)]), r"reward has shape \(2,\)"),
        (Scripted(reward=[1, None]), "reward is None"),
        (Scripted(reward=[1, "1.5"]), "reward is '1.5'"),
        (Scripted(info=[{}, [1]]), "info is a list"),
        (Scripted(reward=[1, np.nan]), "reward holds nan"),
        (Scripted(FLOATS, obs=[np.zeros(2), np.array([0, -np.inf])]), "observation holds -inf"),
    ],
)
def test_bad_value_names_env_step_and_field(make_local, env, message):
    envs = [[Scripted(env.observation_space), env]]
    sampler = make_local(zero_policy, envs, n_workers=1, n_envs=2, check_finite=True)
    with pytest.raises(mps.WorkerError, match=f"worker 0, env 1, episode 1, step 1.*{message}"):
        sampler.obtain_samples(0, 6)


def test_non_finite_values_pass_unless_checked(make_local):
    env = Scripted(FLOATS, obs=[np.zeros(2)] * 2 + [np.full(2, np.nan)])
    assert np.isnan(make_local(zero_policy, env).obtain_episodes(1).last_observations).all()
    with pytest.raises(mps.WorkerError, match=r"step 2.*observation holds nan"):
        make_local(zero_policy, env, check_finite=True).obtain_episodes(1)


class Returns:
    def __init__(self, result):
        self.result = result

    def get_actions(self, observations):
        return self.result


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([0], {}), r"action has shape \(1,\), but \(2,\) was expected"),
        ((0, {}), r"action has shape \(\)"),
        ((np.zeros((2, 1), int), {}), r"action has shape \(2, 1\)"),
        (([0, 0.5], {}), "env 1, .*0.5, which would become 0"),
        (np.zeros(2, int), "a pair was expected"),
        (([0, 0], {"v": 1.0}), r"agent_infos\['v'\] has shape \(\)"),
        (([0, 0], {"h": (np.zeros(2), np.zeros(2))}), "tuple of arrays"),
    ],
)
def test_bad_policy_output_is_named(make_local, result, message):
    with pytest.raises(mps.WorkerError, match=message):
        make_local(Returns(result), Scripted(), n_envs=2).obtain_samples(0, 9)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, action: (FINE, 0, False, {})}, "returned 4 values, but 5"),
        ({"reset": lambda self, seed=None: FINE}, r"\(observation, info\) was expected"),
        ({"reset": lambda self: FINE}, "must take seed="),
    ],
)
def test_old_gym_env_is_recognised(make_local, methods, message):
    with pytest.raises(mps.WorkerError, match=f"env 0.*{message}.*old gym"):
        make_local(zero_policy, type("Old", (Scripted,), methods)).obtain_samples(0, 9)


def test_a_batch_holds_the_dtypes_that_its_annotations_promise(make_local):
    batch = make_local(CodedPolicy(), CodedEnv).obtain_samples(0, 9)
    promised = {
        name: typing.get_args(typing.get_args(hint)[-1])[0]
        for name, hint in typing.get_type_hints(mps.EpisodeBatch).items()
        if typing.get_origin(hint) is np.ndarray
    }
    assert len(promised) == 10 and promised["rewards"] is np.float64
    assert {name: getattr(batch, name).dtype.type for name in promised} == promised


@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize("flag", [[False], (False, False), {"a": False}, np.zeros(2, bool), "no"])
def test_several_flags_are_an_error_and_never_true(make_local, flag, place):
    class Flags(Scripted):
        def step(self, action):
            result = list(super().step(action))
            result[place] = flag
            return result

    with pytest.raises(mps.WorkerError, match=r"ated is .* a single bool was expected"):
        make_local(zero_policy, Flags).obtain_samples(0, 1)
