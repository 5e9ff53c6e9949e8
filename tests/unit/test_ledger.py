"""Replaying a worker's recipe gives the state that the whole history of updates gave."""

import pickle

from hypothesis import given
from hypothesis import strategies as st

import mpsampler as mps
from tests.doubles import CodedEnv, zero_policy


class AddsTask(mps.EnvUpdate):
    def __call__(self, old_env=None):
        old_env.longest += old_env.task
        return old_env


class Remembers:
    def __init__(self):
        self.held = {}

    def set_param_values(self, params):
        self.held = {**self.held, **params} if isinstance(params, dict) else {"all": params}

    def get_actions(self, observations):
        return zero_policy(observations), {"held": [self.held] * len(observations)}


one = st.one_of(
    st.integers(1, 9).map(lambda task: mps.SetTaskUpdate(CodedEnv, task)),
    st.sampled_from([CodedEnv, AddsTask(), mps.EnvUpdate()]),
)
env_updates = one | st.lists(st.none() | one, min_size=2, max_size=2)
params = (
    st.none() | st.tuples(st.integers()) | st.dictionaries(st.sampled_from("ab"), st.integers())
)


@given(st.lists(st.tuples(params, env_updates), max_size=8))
def test_copy_equals_the_original_after_any_updates(history):
    def state(sampler):
        held = sampler.obtain_samples(0, 1).agent_infos["held"][0]
        return held, sampler.call("task"), sampler.call("longest")

    with mps.LocalSampler(
        Remembers(), mps.SetTaskUpdate(CodedEnv, 0), n_workers=1, n_envs=2
    ) as sampler:
        for agent_update, env_update in history:
            sampler.obtain_samples(0, 1, agent_update, [env_update])
        with pickle.loads(pickle.dumps(sampler)) as copy:
            assert state(copy) == state(sampler)


def test_repeated_updates_do_not_pile_up(make_local):
    sampler, sizes = make_local(Remembers(), CodedEnv, n_workers=1, n_envs=2), []
    task = mps.SetTaskUpdate(CodedEnv, 1)
    for _ in range(3):
        for update in [task, None], [None, task], mps.EnvUpdate(), [CodedEnv, None], task:
            sampler.obtain_samples(0, 1, {"a": 1}, [update])
        sizes.append(len(sampler.__getstate__()["payloads"]))
    assert sizes[1] == sizes[2]
