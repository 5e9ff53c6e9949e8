"""Replaying a worker's recipe gives the state that the whole history of updates gave."""

import pickle

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpsampler as mps
from tests.contract.test_leagues import Duel, Plays, action, league, played
from tests.doubles import CodedEnv, zero_policy
from tests.games import tictactoe


class OtherEnv(CodedEnv):
    pass


def wrap(env, task):
    wrapper = gym.Wrapper(env)
    wrapper.shortest = -task
    return wrapper


class AddsTask(mps.EnvUpdate):
    def __call__(self, old_env=None):
        old_env.unwrapped.longest += old_env.unwrapped.task
        return old_env


class Remembers:
    def __init__(self):
        self.held = {}

    def set_param_values(self, params):
        self.held = {**self.held, **params} if isinstance(params, dict) else {"all": params}

    def get_actions(self, observations):
        return zero_policy(observations), {"held": [self.held] * len(observations)}


one = st.one_of(
    st.builds(
        mps.SetTaskUpdate,
        st.sampled_from([CodedEnv, OtherEnv]),
        st.integers(1, 9),
        st.sampled_from([None, wrap]),
    ),
    st.sampled_from([lambda: CodedEnv(2, 5), AddsTask(), mps.EnvUpdate()]),
)
env_updates = one | st.lists(st.none() | one, min_size=2, max_size=2)
params = (
    st.none() | st.tuples(st.integers()) | st.dictionaries(st.sampled_from("ab"), st.integers())
)


@pytest.mark.slow
@given(st.lists(st.tuples(params, env_updates), max_size=8))
def test_copy_equals_the_original_after_any_updates(history):
    def state(sampler):
        held = sampler.obtain_samples(0, 1).agent_infos["held"][0]
        return held, [sampler.call(name) for name in ("task", "shortest", "longest", "__str__")]

    with mps.LocalSampler(
        Remembers(), mps.SetTaskUpdate(CodedEnv, 0), n_workers=1, n_envs=2
    ) as sampler:
        for agent_update, env_update in history:
            sampler.obtain_samples(0, 1, agent_update, [env_update])
        with pickle.loads(pickle.dumps(sampler)) as copy:
            assert state(copy) == state(sampler)


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.sampled_from(["player_1", "player_2"]), params), max_size=5))
def test_each_policy_of_a_map_keeps_its_partial_parameters(history):
    class Player(Remembers):
        def get_actions(self, observations):
            return observations["action_mask"].argmax(1), {"held": [self.held]}

    def state(sampler):
        batch = sampler.obtain_exact_episodes(1)
        return [own.agent_infos["held"][0] for own in batch.values()]

    agents = mps.PolicyMap({"player_1": Player(), "player_2": Player()})
    with mps.LocalSampler(agents, tictactoe, n_workers=1) as sampler:
        for update in history:
            sampler.obtain_exact_episodes(1, update)
        with pickle.loads(pickle.dumps(sampler)) as copy:
            assert state(copy) == state(sampler)


def test_change_of_type_or_wrapper_outlasts_later_tasks(make_local, closing):
    sampler = make_local(zero_policy, lambda: CodedEnv(2, 5), n_workers=1)
    for update in (OtherEnv, 1), (CodedEnv, 2, wrap), (CodedEnv, 3):
        sampler.obtain_samples(0, 1, None, mps.SetTaskUpdate(*update))
    copy = closing(pickle.loads(pickle.dumps(sampler)))
    assert [copy.call(name) for name in ("task", "shortest", "longest")] == [[3], [-2], [9]]


def test_repeated_updates_do_not_pile_up(make_local):
    sampler, sizes = make_local(Remembers(), CodedEnv, n_workers=1, n_envs=2), []
    task, other = mps.SetTaskUpdate(CodedEnv, 1), mps.SetTaskUpdate(OtherEnv, 1, wrap)
    for _ in range(3):
        for update in [task, None], [other, task], mps.EnvUpdate(), [CodedEnv, None], other, task:
            sampler.obtain_samples(0, 1, {"a": 1}, [update])
        sizes.append(len(sampler.__getstate__()["payloads"]))
    assert sizes[1] == sizes[2]


def test_undone_parameters_do_not_hide_behind_a_policy_that_is_added(make_local):
    sampler = make_local(league(old=1, new=2), Duel)
    with pytest.raises(mps.WorkerError, match="reshape"):
        sampler.obtain_exact_episodes(1, [{"old": action(7)}, {"old": action(7, size=2)}])
    sampler.add_policy("newest", Plays(3))
    assert played(sampler.obtain_exact_episodes(1)) == {"old": {1}, "newest": {3}}


def test_a_worker_that_sits_out_does_not_keep_what_was_undone(make_local):
    sampler = make_local(Remembers(), CodedEnv, n_workers=3)
    tasks = [mps.SetAttrUpdate(task=7), mps.SetAttrUpdate(task=7), mps.SetAttrUpdate(typo=7)]
    with pytest.raises(mps.WorkerError, match="typo"):
        sampler.obtain_exact_episodes(1, {"a": 7}, tasks)
    with sampler.stream(1, {"b": 1}) as stream:
        stream.update(env_update=mps.SetAttrUpdate(longest=5))
    batch = sampler.obtain_exact_episodes(1)
    assert all(held == {"b": 1} for held in batch.agent_infos["held"])
    assert sampler.call("task") == [0] * 3
