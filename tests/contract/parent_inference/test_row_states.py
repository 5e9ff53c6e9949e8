"""One policy in the parent keeps the state of every worker's rows."""

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.ipc.waiting import ORDERED
from tests.contract.parent_inference.helpers import Hashes, SumsOneAtATime, check_same
from tests.contract.test_stream import FRAGMENTS
from tests.doubles import (
    STEP,
    CodedEnv,
    Sums,
    SwappableSums,
    check_sums,
    contents,
)


def test_state_that_cannot_be_swapped_works_with_one_worker(make_local):
    check_sums(check_same(make_local, make_local, Sums, n_workers=1, **FRAGMENTS))


def test_row_states_take_no_messages_and_may_change_their_form(make_processes, make_local):
    class Fickle(SwappableSums):
        def get_row_states(self):
            state = self.state.astype(object) if self.value == 2 else self.state
            return {"state": state} | ({"twice": 2 * state} if self.value == 1 else {})

        def set_row_states(self, states):
            self.state = np.array(states["state"].tolist(), float)

    def calls(make):
        env = lambda: CodedEnv(9, 30)  # noqa: E731
        sampler = make(Fickle(), env, n_workers=4, inference="parent", **FRAGMENTS)
        return [sampler.obtain_samples(0, 600, {"value": value}) for value in (0, 1, 1, 2, 0, 0)]

    # Episodes end at different ticks, so at some only a part of a group has a step to observe.
    ours, by_letter = calls(make_processes), calls(make_local)
    assert list(map(contents, ours)) == list(map(contents, by_letter))
    check_sums(ours)

    def messages(ticks):
        sampler.obtain_samples(0, 6 * ticks)
        return sampler.stats.messages

    sampler = make_processes(Fickle(), lambda: CodedEnv(999, 999), inference="parent", **FRAGMENTS)
    assert messages(5) > 0 and messages(100) - messages(10) == (0 if ORDERED else 4 * 90)


def test_policy_with_row_states_that_acts_for_one_env_at_a_time(make_processes, make_local):
    class Single(SumsOneAtATime):
        def get_action(self, observation):
            actions, infos = Sums.get_actions(self, observation[None])
            return actions[0], {key: values[0] for key, values in infos.items()}

    options = {"n_workers": 4, "n_envs": 1, "worker_class": mps.FragmentWorker}
    ours = make_processes(Single(), CodedEnv, inference="parent", **options).obtain_samples(0, 120)
    expected = make_local(Single(), CodedEnv, **options).obtain_samples(0, 120)
    assert contents(ours) == contents(expected)


def test_a_call_that_ends_before_the_first_reset_leaves_the_rows_to_be_made(make_processes):
    class FailsOnce(SwappableSums):
        def reset(self, do_resets):
            if errors:
                raise errors.pop()
            super().reset(do_resets)

    errors = [RuntimeError("out of memory")]
    options = {"inference": "parent", "concurrent_envs": True, **FRAGMENTS}
    sampler = make_processes(FailsOnce(), CodedEnv, **options)
    with pytest.raises(mps.WorkerError, match="out of memory"):
        sampler.obtain_samples(0, 30)
    check_sums([sampler.obtain_samples(0, 30) for _ in range(2)])


class Scrambles:
    """For one env in each worker. Its state has another form once it has acted or observed."""

    def __init__(self, change):
        self.change = change

    def reset(self, do_resets):
        self.states = {"h": np.zeros((1, 1), float if self.change == "dtype" else int)}

    def observe(self, actions, rewards):
        if self.change == "observe":
            self.states["extra"] = actions

    def get_actions(self, observations):
        h = self.states["h"].astype(int) * 6364136223846793005 + 1442695040888963407
        actions = (h.sum(1) + self.states.get("extra", 0)) % 1000
        self.states = {"h": np.c_[h, actions] if self.change == "shape" else h}
        if self.change == "keys":
            self.states["extra"] = actions
        return actions, {}

    def get_row_states(self):
        return self.states

    def set_row_states(self, states):
        self.states = dict(states)


@pytest.mark.parametrize("change", ["dtype", "shape", "keys", "observe"])
def test_workers_whose_states_differ_in_form_keep_their_own(make_processes, make_local, change):
    def calls(make, **kwargs):
        options = {"n_workers": 4, "n_envs": 1, "worker_class": mps.FragmentWorker}
        sampler = make(Scrambles(change), CodedEnv, **options, **kwargs)
        return [contents(sampler.obtain_samples(0, 100)) for _ in range(2)]

    assert calls(make_processes, inference="parent") == calls(make_local)


def test_a_calls_last_step_is_observed_under_its_own_parameters(make_local):
    class Weighs(Sums):
        def observe(self, actions, rewards):
            super().observe(actions, rewards + self.value)

    check_same(make_local, make_local, Weighs, n_workers=1, **FRAGMENTS)


def test_row_states_without_reset_or_observe_keep_their_rows(make_local):
    class Counts(Hashes):
        count = np.zeros(3, int)

        def get_actions(self, observations):
            self.count = np.where(observations[:, STEP] == 0, 0, self.count + 1)
            return self.count, {}

        def get_row_states(self):
            return {"count": self.count}

    class Swaps(Counts):
        def set_row_states(self, states):
            self.count = states["count"]

    for policy, n_workers in (Counts, 1), (Swaps, 2):
        check_same(make_local, make_local, policy, n_workers=n_workers, n_envs=3)
    with pytest.raises(TypeError, match="get_row_states and set_row_states"):
        make_local(Counts(), CodedEnv, inference="parent")
