"""MultiprocessingVectorEnv against gymnasium's SyncVectorEnv."""

import copy
import functools
import multiprocessing
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import mpsampler as mps
from tests.doubles import CodedEnv, WideEnv
from tests.vector.doubles import SPACES, Echo, assert_same

CASES = [(name, mode) for name in ("box", "ragged") for mode in AutoresetMode] + [
    ("discrete", AutoresetMode.SAME_STEP),
    ("nested", AutoresetMode.NEXT_STEP),
    ("text", AutoresetMode.DISABLED),
]


@pytest.mark.slow
@pytest.mark.parametrize(("space", "mode"), CASES)
def test_random_calls_give_what_sync_vector_env_gives(closing, space, mode):
    n, rng = 5, np.random.default_rng(0)
    env_fns = [functools.partial(Echo, SPACES[space])] * n
    ours = closing(mps.MultiprocessingVectorEnv(env_fns, autoreset_mode=mode, n_workers=2))
    oracle, kept = SyncVectorEnv(env_fns, autoreset_mode=mode), []
    for name in "observation_space", "action_space", "single_action_space", "metadata":
        assert getattr(ours, name) == getattr(oracle, name)

    def both(method, *args, **kwargs):
        result = getattr(ours, method)(*args, **kwargs)
        expected = getattr(oracle, method)(*args, **copy.deepcopy(kwargs))
        assert_same(result, expected, method)
        kept.append((result, copy.deepcopy(expected)))
        return result

    both("reset", seed=3)
    oracle.action_space.seed(0)
    for choice in rng.random(150):
        if choice < 0.75:
            _, _, terminated, truncated, _ = both("step", oracle.action_space.sample())
            if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
                both("reset", options={"reset_mask": terminated | truncated})
        elif choice < 0.8:
            both("reset", seed=[None, 1, None, 7, 2], options={"a": 1})
        elif choice < 0.88:
            mask = np.arange(n) % 3 == rng.integers(3)
            both("reset", seed=int(rng.integers(99)), options={"reset_mask": mask, "b": 2})
        elif choice < 0.94:
            both("set_attr", "level", rng.integers(9, size=n).tolist() if choice < 0.91 else 4)
        else:
            both("call", "add", 1, b=2), both("get_attr", "level"), both("render")
    for result, expected in kept:  # later calls have changed nothing that was returned
        assert_same(result, expected)


def test_make_vec_under_gymnasiums_wrappers(closing):
    def wrap(envs):
        envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
        return wrappers.NormalizeReward(wrappers.ClipAction(envs))

    arguments = {"wrappers": [gym.wrappers.FlattenObservation], "g": 5.0, "max_episode_steps": 7}
    ours = wrap(closing(mps.make_vec("Pendulum-v1", 3, n_workers=2, **arguments)))
    oracle = wrap(gym.make_vec("Pendulum-v1", 3, "sync", **arguments))
    assert ours.spec.id == "Pendulum-v1" and ours.unwrapped.get_attr("g") == (5.0,) * 3
    assert_same(ours.reset(seed=0), oracle.reset(seed=0))
    assert ours.unwrapped.np_random_seed == (0, 1, 2)
    for actions in np.random.default_rng(0).normal(size=(20, 3, 1)):  # float64, as they are given
        result, expected = ours.step(actions), oracle.step(actions)
        for step in result, expected:
            step[4].get("episode", {}).pop("t", None)
        assert_same(result, expected)


class Reports(CodedEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], options


@pytest.fixture(scope="module")
def reporter():
    with mps.MultiprocessingVectorEnv([Reports] * 3, n_workers=2) as envs:
        yield envs


def infos_of(reporter, every):
    """What the vector env makes of an info from each env."""
    return reporter.reset(options=every)[1]


def as_gymnasium_batches(every):
    oracle, batched = SyncVectorEnv([CodedEnv] * len(every)), {}
    for env, info in enumerate(every):
        oracle._add_info(batched, info, env)
    return batched


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5], np.array([1.0, 2.5, 0.0])),
        ([1, 2.0], np.array([1, 2, 0])),
        ([True, 2], np.array([1, 2, 0])),
        ([np.float32(1), 0.1], np.array([1.0, 0.1, 0.0])),
        ([0.5, 2**60 + 1], np.array([0.5, 2**60 + 1, None], object)),
        ([1, "a"], np.array([1, "a", None], object)),
    ],
)
def test_infos_of_mixed_types_are_not_rounded(reporter, values, expected):
    expected = {"x": expected, "_x": np.array([True, True, False])}
    assert_same(infos_of(reporter, [{"x": value} for value in values] + [{}]), expected)


@pytest.mark.parametrize("envs", [[0, 1, 2], [0, 2]])
@pytest.mark.parametrize("other", ["y", "_x"])
def test_packed_numbers_are_batched_as_by_gymnasium(reporter, envs, other):
    every = [
        {"x": np.float32(env + 0.5), other: np.int8(env + 5)} if env in envs else {}
        for env in range(3)
    ]
    expected = as_gymnasium_batches(
        [dict(zip("xy", info.values(), strict=False)) for info in every]
    )
    result = infos_of(reporter, every)
    if other == "_x":  # the env's own key replaces the mask
        expected = {"x": expected["x"], "_x": expected["y"], "__x": expected["_y"]}
    assert_same(result, expected)
    assert all(array.flags.writeable for array in result.values())


DTYPES = st.sampled_from(list("?bhilBHILefd")).map(np.dtype)
VALUES_OF_ONE_KIND = st.one_of(
    st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)]),
    st.sampled_from([st.text(), st.fixed_dictionaries({"inner": st.floats(allow_nan=False)})]),
    DTYPES.map(lambda dtype: arrays(dtype, ()).map(lambda array: array[()])),
    st.builds(arrays, DTYPES, st.sampled_from([(0,), (2,), (2, 3), (5000,)])),
)


@given(st.dictionaries(st.sampled_from("abcd"), VALUES_OF_ONE_KIND), st.data())
def test_any_infos_are_batched_as_by_gymnasium(reporter, kinds, data):
    every = data.draw(st.lists(st.fixed_dictionaries({}, optional=kinds), min_size=3, max_size=3))
    result, expected = infos_of(reporter, every), as_gymnasium_batches(every)
    assert_same(result, expected)


def test_infos_past_the_room_for_layouts_and_numbers_arrive_whole(reporter):
    for count in range(300):
        every = [{f"key {count}": count}, {"huge": 2**70, "x": 0.5}, {5: 1.5}]
        result = infos_of(reporter, every)
        assert [result[f"key {count}"][0], result["huge"][1], result["x"][1], result[5][2]] == [
            count,
            2**70,
            0.5,
            1.5,
        ]


def test_misuse_is_named_and_harms_nothing(closing):
    envs = closing(mps.make_vec("CartPole-v1", 2, vector_kwargs={"autoreset_mode": "Disabled"}))
    oracle = gym.make_vec("CartPole-v1", 2, "sync")
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    assert_same(envs.reset(seed=0), oracle.reset(seed=0))
    options = {"reset_mask": np.zeros(2, bool)}
    for kind, words, call in [
        (ValueError, "3 actions for 2", lambda: envs.step([0, 0, 0])),
        (ValueError, "mark an env", lambda: envs.reset(options=options)),
        (ValueError, "1 seeds", lambda: envs.reset(seed=[1])),
        (AttributeError, "env 0.*typo", lambda: envs.get_attr("typo")),
        (mps.WorkerError, "env [01].*TypeError", lambda: envs.call("get_wrapper_attr")),
        (gym.error.NoAsyncCallError, "step_async", envs.step_wait),
    ]:
        with pytest.raises(kind, match=words):
            call()
    envs.step_async([1, 0])
    with pytest.raises(gym.error.AlreadyPendingCallError):
        envs.reset()
    assert_same(envs.step_wait(), oracle.step([1, 0]))
    with pytest.raises(AssertionError, match="autoreset is disabled"):
        for _ in range(99):
            envs.step([1, 1])
    envs.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()


def test_envs_that_do_not_fit_together_are_refused():
    def bounded(high):
        return functools.partial(Echo, gym.spaces.Box(0, high, (1,)))

    with pytest.raises(RuntimeError, match="env 1 has the action space"):
        mps.MultiprocessingVectorEnv([bounded(1), bounded(2)], n_workers=1)
    space = CodedEnv().observation_space
    with pytest.raises(RuntimeError, match="same shapes and dtypes"):
        mps.MultiprocessingVectorEnv(
            [CodedEnv, WideEnv], observation_mode=(space, space), n_workers=2
        )
    with pytest.raises(mps.WorkerError, match=r"env 2, while building.*ZeroDivisionError"):
        mps.MultiprocessingVectorEnv([CodedEnv, CodedEnv, lambda: 1 / 0], n_workers=2)


def test_two_functions_that_give_one_env_are_refused():
    env = CodedEnv()
    with pytest.raises(mps.WorkerError, match=r"env 1, .*returned the same env"):
        mps.MultiprocessingVectorEnv([lambda: gym.Wrapper(env)] * 2, n_workers=1)


def test_an_env_that_copying_would_build_anew_keeps_its_changes(closing):
    class Rebuilt(CodedEnv, gym.utils.EzPickle):
        def __init__(self):
            CodedEnv.__init__(self)
            gym.utils.EzPickle.__init__(self)

    env = Rebuilt()
    env.task = 7
    assert closing(mps.MultiprocessingVectorEnv([lambda: env])).get_attr("task") == (7,)


def test_keys_that_the_space_lacks_are_dropped_as_by_gymnasium(closing):
    def make():
        env = gym.make("CartPole-v1")
        space = gym.spaces.Dict(inner=gym.spaces.Dict(x=env.observation_space))
        return gym.wrappers.TransformObservation(env, lambda x: {"inner": {"x": x, "y": 1}}, space)

    ours, oracle = closing(mps.MultiprocessingVectorEnv([make] * 2)), SyncVectorEnv([make] * 2)
    assert_same(ours.reset(seed=0), oracle.reset(seed=0))
    assert_same(ours.step([0, 1]), oracle.step([0, 1]))


@pytest.mark.parametrize(
    "value", [np.complex64(1j), np.array([None, 1]), np.ones(2, [("a", "f4")]), np.array(["ab"])]
)
def test_infos_of_unusual_dtypes_keep_them(reporter, value):
    every = [{"x": value}] * 3
    assert_same(infos_of(reporter, every), as_gymnasium_batches(every))


def test_make_vec_rebuilds_from_either_kind_of_vector_envs_spec(closing):
    arguments = {"wrappers": [gym.wrappers.TimeAwareObservation], "g": 5.0}
    arguments["vector_kwargs"] = {"autoreset_mode": "SameStep"}
    oracle = gym.make_vec("Pendulum-v1", 3, "sync", **arguments)
    ours = closing(mps.make_vec("Pendulum-v1", 3, "sync", **arguments))
    assert ours.spec == oracle.spec
    again = closing(mps.make_vec(oracle.spec))
    assert again.autoreset_mode is AutoresetMode.SAME_STEP and again.get_attr("g") == (5.0,) * 3
    assert_same(again.reset(seed=0), oracle.reset(seed=0))


def test_make_vec_says_that_atari_is_not_preprocessed(closing):
    with pytest.warns(UserWarning, match="plain screen"):
        envs = closing(mps.make_vec("ale_py:ALE/Pong-v5"))
    assert envs.single_observation_space.shape == (210, 160, 3)


def test_an_env_in_rllibs_style_is_refused():
    class Dicts(mps.MultiAgentEnv):
        observation_space = action_space = gym.spaces.Discrete(2)

    with pytest.raises(mps.WorkerError, match=r"RLlib's style\. Give it to a sampler"):
        mps.MultiprocessingVectorEnv([Dicts])


def test_only_generators_that_workers_would_share_are_seeded(closing):
    class Draws(CodedEnv):
        def __init__(self, own, common):
            super().__init__()
            self.drawn = own.random(), common.random(), np.random.rand()

    common, lock = np.random.default_rng(0), threading.Lock()
    env_fns = [functools.partial(Draws, np.random.default_rng(i), common) for i in range(2)]
    env_fns[1] = lambda make=env_fns[1]: lock and make()  # it reaches its worker by the fork
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=2, context="fork"))
    own, shared, global_ = zip(*envs.get_attr("drawn"), strict=True)
    assert own == tuple(np.random.default_rng(i).random() for i in range(2))
    assert len(set(shared)) == len(set(global_)) == 2


class Gated(CodedEnv):
    """Steps only while a file exists."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().step(action)


def test_recv_gives_the_ready_envs_and_each_its_own_steps(closing, tmp_path):
    gate = tmp_path / "gate"
    env_fns = [*[CodedEnv] * 4, functools.partial(Gated, gate)]
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=3, batch_size=2))
    oracles = [SyncVectorEnv([CodedEnv]) for _ in env_fns]
    firsts = [oracle.reset(seed=env) for env, oracle in enumerate(oracles)]
    expected = {env: (obs, [0.0], [False], [False], info) for env, (obs, info) in enumerate(firsts)}
    envs.async_reset(seed=0)
    received = []
    for turn in range(400):
        *arrays, info = envs.recv()
        for row, env in enumerate(info["env_id"].tolist()):
            *own, own_info = expected.pop(env)
            assert all(np.array_equal(a[row], b[0]) for a, b in zip(arrays, own, strict=True))
            assert all(info[key][row] == own_info[key][0] for key in own_info)
            expected[env] = oracles[env].step([turn])
            received.append(env)
        envs.send(np.array([turn, turn]), info["env_id"])
        if turn == 60:
            assert received.count(4) <= 1  # it has been stuck since its reset
            with pytest.raises(ValueError, match="has not returned"):
                envs.send([0], info["env_id"][:1])
            gate.touch()
            assert envs.get_attr("task") == (0,) * 5
    assert received.count(4) > 1
    assert_same(envs.reset(seed=0)[0][:, 2], np.zeros(5))


def test_queued_actions_keep_their_values_and_types(closing, tmp_path):
    class Reports(Gated):
        action_space = gym.spaces.Box(0, 9, (1,))

        def step(self, action):
            return *super().step(0)[:4], {"action": repr(action)}

    gate = tmp_path / "gate"
    env_fns = [functools.partial(Reports, gate)] * 4
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1))
    envs.async_reset()
    envs.recv()
    with pytest.raises(TypeError, match="lock"):  # which leaves everything as it was
        envs.send([threading.Lock()], [0])
    given = [np.float32([[1]]), np.float64([[2]]), np.int8([[3]]), [[4.0]]]
    expected = [repr(actions[0]) for actions in given]
    for env, actions in enumerate(given):  # the worker is stuck in the first, so the others wait
        envs.send(actions, [env])
        actions[0][0] = 0
    gate.touch()
    info = envs.recv()[4]
    assert dict(zip(info["env_id"], info["action"], strict=True)) == dict(enumerate(expected))


def test_wait_can_time_out_and_be_repeated(closing, tmp_path):
    envs = closing(mps.MultiprocessingVectorEnv([functools.partial(Gated, tmp_path / "gate")]))
    envs.reset()
    envs.step_async([5])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.05)
    (tmp_path / "gate").touch()
    assert envs.step_wait()[1].tolist() == [1.005]


def test_spaces_may_differ_in_their_bounds_and_copies_can_be_saved(closing):
    def make(high):
        env = CodedEnv()
        env.observation_space = gym.spaces.Box(-1.0, high, (5,), np.float64)
        return env

    env_fns = [functools.partial(make, high) for high in (1e13, 1e14)]
    options = {"observation_mode": "different", "copy": False}
    ours = closing(mps.MultiprocessingVectorEnv(env_fns, max_concurrency=1, **options))
    oracle = SyncVectorEnv(env_fns, **options)
    assert ours.observation_space == oracle.observation_space and len(ours.worker_pids) == 1
    assert_same(first := ours.reset(seed=0), oracle.reset(seed=0))
    for _ in range(2):
        assert_same(step := ours.step([1, 2]), oracle.step([1, 2]))
    assert np.shares_memory(first[0], step[0])
