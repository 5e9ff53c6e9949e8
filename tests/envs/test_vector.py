"""Vector envs inside workers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import mpsampler as mps
from tests.doubles import (
    STEP,
    CodedEnv,
    CodedPolicy,
    WideEnv,
    check_coded,
    check_no_step_lost,
    contents,
)
from tests.samplers.test_inputs import ByRow


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env", [CodedEnv, WideEnv])
def test_every_autoreset_mode_gives_true_steps(make_local, mode, env):
    def factory():
        return SyncVectorEnv([env] * 3, autoreset_mode=mode, copy=False)

    fragments = make_local(CodedPolicy(), factory, worker_class=mps.FragmentWorker)
    batches = [fragments.obtain_samples(0, n) for n in (1, 6, 6, 6, 6, 6, 200, 7)]
    for batch in batches:
        check_coded(batch)
    check_no_step_lost(batches)
    assert fragments.total_env_steps == sum(fragments.call("steps_taken"))
    if mode is not AutoresetMode.NEXT_STEP:
        assert batches[-2].time_major().rewards.shape == (34, 6)

    whole = make_local(ByRow(), factory)
    for batch in (
        whole.obtain_samples(0, 200),
        whole.obtain_exact_episodes(2),
        fragments.obtain_samples(0, 99, ByRow(), factory),
    ):
        check_coded(batch)
        assert (batch.agent_infos["count"] == batch.observations[:, STEP]).all()
        assert set(batch.env_infos) == {"t"}
    assert len(whole.obtain_exact_episodes(5).lengths) == 10


def test_vector_env_with_processes_and_nested_infos(make_processes):
    def factory():
        return AsyncVectorEnv(
            [lambda: gym.wrappers.RecordEpisodeStatistics(CodedEnv(), 1, "stats")] * 2
        )

    batch = make_processes(CodedPolicy(), factory).obtain_samples(0, 100)
    check_coded(batch, whole=True)
    ends = batch.env_infos["_stats"]
    assert [info["l"] for info in batch.env_infos["stats"][ends]] == batch.lengths.tolist()


def test_length_limit_on_vector_envs(make_local):
    def factory(mode):
        return lambda: SyncVectorEnv([CodedEnv] * 3, autoreset_mode=mode)

    sampler = make_local(CodedPolicy(), factory("Disabled"), max_episode_length=3)
    check_coded(sampler.obtain_samples(0, 100), limit=3, whole=True)
    with pytest.raises(ValueError, match="vector env does not allow"):
        sampler.obtain_episodes(3)
    with pytest.raises(mps.WorkerError, match="cannot cut the episodes"):
        make_local(CodedPolicy(), factory("NextStep"), max_episode_length=3)
    with pytest.raises(mps.WorkerError, match="n_envs is 2, but the vector env has 3"):
        make_local(CodedPolicy(), factory("NextStep"), n_envs=2)


def native_cartpole():
    return gym.make_vec("CartPole-v1", 4)


@pytest.mark.parametrize("worker_class", [mps.VecWorker, mps.FragmentWorker])
def test_native_vector_steps_obey_cartpoles_physics(make_local, worker_class):
    check_cartpoles_physics(make_local, native_cartpole, worker_class)


def check_cartpoles_physics(make_local, factory, worker_class):
    env = gym.make("CartPole-v1").unwrapped
    policy = mps.MLPPolicy(env.observation_space, env.action_space)
    batch, again = (
        make_local(policy, factory, worker_class=worker_class).obtain_samples(0, 600) for _ in "ab"
    )
    assert contents(batch) == contents(again)
    assert len(batch.rewards) >= 600 and set(batch.rewards) == {1}
    following = batch.next_observations
    for t, observation in enumerate(batch.observations):
        env.reset()
        env.state = observation.astype(float)
        expected, _, terminated, _, _ = env.step(batch.actions[t])
        np.testing.assert_allclose(following[t], expected, atol=1e-5)
        assert batch.terminations[t] == terminated
    firsts = np.array([entry.observations[0] for entry in batch.split()])
    assert np.abs(firsts).max() <= 0.05 and len(np.unique(firsts, axis=0)) == len(firsts)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_wrappers_infos_stay_with_the_last_step(make_local, mode):
    def factory():
        env = SyncVectorEnv([CodedEnv] * 3, autoreset_mode=mode)
        return gym.wrappers.vector.RecordEpisodeStatistics(env, stats_key="stats")

    sampler = make_local(CodedPolicy(), factory)
    batch = sampler.obtain_samples(0, 100, None, mps.SetTaskUpdate(CodedEnv, 4))
    check_coded(batch, whole=True)
    assert [info["l"] for info in batch.env_infos["stats"][batch.env_infos["_stats"]]] == list(
        batch.lengths
    )
    assert sampler.call("task") == [4] * 6 and "stats" not in batch.episode_infos_by_episode


def test_vector_env_whose_spec_understates_its_limit_is_not_cut(make_local):
    def factory():
        env = SyncVectorEnv([lambda: CodedEnv(9, 9)])
        env.spec = gym.envs.registration.EnvSpec("Coded-v0", max_episode_steps=3)
        return env

    with pytest.raises(mps.WorkerError, match="cannot cut the episodes"):
        make_local(CodedPolicy(), factory, max_episode_length=5).obtain_samples(0, 9)


class ReusesItsArray(CodedEnv):
    def observe(self, action):
        kept = vars(self).setdefault("kept", np.zeros(5))
        kept[:] = super().observe(action)
        return kept


@pytest.mark.slow
def test_same_step_mode_with_envs_that_reuse_their_array(make_local, caplog):
    def collect(cls, env):
        sampler = make_local(
            CodedPolicy(),
            lambda: cls([env] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
            n_workers=1,
        )
        return sampler.obtain_exact_episodes(6)

    check_coded(collect(SyncVectorEnv, ReusesItsArray))
    check_coded(collect(AsyncVectorEnv, CodedEnv))
    assert not caplog.records
    collect(AsyncVectorEnv, ReusesItsArray)
    assert caplog.text.count("reuse their observation arrays") == 1


def test_set_task_on_a_vector_env_checks_the_type(make_local):
    sampler = make_local(CodedPolicy(), lambda: SyncVectorEnv([CodedEnv] * 2), n_workers=1)
    sampler.obtain_exact_episodes(2, None, mps.SetTaskUpdate(CodedEnv, 3))
    with pytest.raises(mps.WorkerError, match="into ReusesItsArray"):
        sampler.obtain_exact_episodes(2, None, mps.SetTaskUpdate(ReusesItsArray, 4))
    assert sampler.call("task") == [3, 3]


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_async_vector_env_is_rebuilt_after_an_error(make_processes):
    class RaisesOnTask(CodedEnv):
        def step(self, action):
            assert not self.task, "as asked"
            return super().step(action)

    sampler = make_processes(CodedPolicy(), lambda: AsyncVectorEnv([RaisesOnTask] * 2), n_workers=1)
    sampler.call("set_task", 1)
    with pytest.raises(mps.WorkerError, match="as asked"):
        sampler.obtain_exact_episodes(2)
    with pytest.raises(mps.WorkerError, match="set_task may have changed"):
        sampler.obtain_exact_episodes(2)
    check_coded(sampler.obtain_exact_episodes(2))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [lambda env: env, VectorWrapper])
def test_an_update_reaches_the_users_own_sub_envs(make_local, mode, wrapper):
    class Lengthen(mps.EnvUpdate):
        def __call__(self, vector):
            for env in vector.unwrapped.envs:
                env.shortest = env.longest = 12
            return vector

    sampler = make_local(
        CodedPolicy(), lambda: wrapper(SyncVectorEnv([ReusesItsArray] * 2, autoreset_mode=mode))
    )
    sampler.obtain_samples(0, 30)
    batch = sampler.obtain_samples(0, 100, None, Lengthen())
    check_coded(batch, whole=True)
    assert set(batch.lengths) == {12}


class ResetsAtOnce(VectorWrapper):
    """Turns a vector env that does not reset itself into one in SAME_STEP mode."""

    def __init__(self, env):
        super().__init__(env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if (done := terminated | truncated).any():
            first, more = self.env.reset(options={"reset_mask": done})
            going = {"t": info["t"], "_t": ~done, "final_obs": observations, "final_info": info}
            observations, info = first, {**going, **more}
        return observations, rewards, terminated, truncated, info

    def describe(self):
        return "the wrapper's"


class ReturnsTensors(VectorWrapper):
    def step(self, actions):
        *arrays, info = self.env.step(actions)
        return *map(torch.tensor, arrays), {key: torch.tensor(info[key]) for key in info}


@pytest.mark.parametrize(
    ("wrapper", "mode"),
    [
        (ResetsAtOnce, "Disabled"),
        (gym.wrappers.vector.DictInfoToList, "SameStep"),
        (ReturnsTensors, "NextStep"),
    ],
)
def test_a_wrappers_own_contract_is_followed(make_local, wrapper, mode):
    def factory():
        return wrapper(SyncVectorEnv([CodedEnv] * 3, autoreset_mode=mode))

    sampler = make_local(CodedPolicy(), factory, worker_class=mps.FragmentWorker)
    batches = [sampler.obtain_samples(0, 100) for _ in range(2)]
    for batch in batches:
        check_coded(batch)
    check_no_step_lost(batches)
    assert sampler.total_env_steps == sum(sampler.call("steps_taken"))
    if wrapper is ResetsAtOnce:
        assert sampler.call("describe") == ["the wrapper's"] * 2


@pytest.mark.parametrize("flags", [{"a": False}, [[False], [False]], [False] * 3, "no"])
def test_a_vector_envs_flags_must_be_one_bool_for_each_env(make_local, flags):
    class Flags(VectorWrapper):
        def step(self, actions):
            observations, rewards, _, truncated, info = self.env.step(actions)
            return observations, rewards, flags, truncated, info

    sampler = make_local(CodedPolicy(), lambda: Flags(SyncVectorEnv([CodedEnv] * 2)))
    with pytest.raises(mps.WorkerError, match=r"terminated (is|has 3 values)"):
        sampler.obtain_samples(0, 9)
