"""Minibatches, padding and the time-major layouts, against plain loops."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpsampler as mps
from mpsampler.data.batch import in_env_order
from mpsampler.data.nest import take
from tests import games
from tests.data.test_batch import GOOD, SPEC, paths

FIELDS = (
    *("observations", "next_observations", "actions", "rewards", "terminations", "truncations"),
    *("step_types", "env_infos", "agent_infos"),
)


def check_fields(steps, batch):
    rows = steps.indices[steps.valids]
    assert sorted(rows) == sorted(set(rows))
    for name in FIELDS:
        expected = take(getattr(batch, name), rows)
        np.testing.assert_equal(take(getattr(steps, name), steps.valids), expected)
    ages = np.concatenate([np.arange(n) for n in batch.lengths])
    ages += np.repeat(batch.start_steps, batch.lengths)
    assert (steps.is_first[steps.valids] == (ages[rows] == 0)).all()
    assert not steps.is_first[~steps.valids].any() and not steps.rewards[~steps.valids].any()


@given(paths(), st.integers(1, 30))
def test_minibatches_hold_every_step_once(paths, size):
    batch = mps.EpisodeBatch.from_list(SPEC, paths)
    minibatches = list(batch.minibatches(size, seed=1))
    for steps in minibatches:
        check_fields(steps, batch)
    order = np.concatenate([steps.indices for steps in minibatches]).tolist()
    assert sorted(order) == list(range(len(batch.rewards)))
    assert len(order) < 10 or order != sorted(order)
    assert all(len(steps.rewards) == size for steps in minibatches[:-1])
    assert next(batch.minibatches(size, seed=1)).indices.tolist() == order[:size]


@given(paths())
def test_padded_has_a_row_for_each_entry(paths):
    batch = mps.EpisodeBatch.from_list(SPEC, paths)
    longest = max(batch.lengths)
    for length, steps in (longest, batch.padded()), (25, batch.padded(25)):
        check_fields(steps, batch)
        for row, path in zip(steps.rewards, paths, strict=True):
            assert row.tolist() == [*path["rewards"], *[0] * (length - len(path["rewards"]))]
        assert not steps.next_observations["a"][~steps.valids].any()


def test_padded_cuts_nothing_off():
    with pytest.raises(ValueError, match="longest entry has 2 steps"):
        mps.EpisodeBatch.from_list(SPEC, [GOOD]).padded(1)


def test_final_states_follow_their_entries():
    def fragment(start):
        states = {"initial_states": {"h": [start]}, "final_states": {"h": [start + 2]}}
        return {**GOOD, "dones": [0, 0], "start_step": start, "episode_id": 0, **states}

    batch = mps.EpisodeBatch.from_list(SPEC, [fragment(0), fragment(2)])
    rebuilt = mps.EpisodeBatch.from_list(SPEC, batch.to_list())
    assert rebuilt.final_states["h"].tolist() == [2, 4]
    for whole in in_env_order(batch), batch.time_major():
        np.testing.assert_equal((whole.initial_states, whole.final_states), ({"h": 0}, {"h": 4}))


def cartpole(make_local, limit):
    options = {"n_envs": 2, "worker_class": mps.FragmentWorker, "max_episode_length": limit}
    sampler = make_local(lambda rows: (rows[:, 0] > 0) * 1, "CartPole-v1", **options)
    return [sampler.obtain_samples(0, 100) for _ in range(2)][1]


@pytest.mark.parametrize("limit", [9, 500])
def test_time_major_advantages_are_those_of_a_vector_envs_loop(make_local, limit):
    batch = cartpole(make_local, limit)
    steps = batch.time_major()
    check_fields(steps, batch)
    assert steps.terminations.any() and steps.truncations[:-1].any() == (limit == 9)
    values, following = steps.observations[..., 1], steps.next_observations[..., 1]
    expected = np.zeros((26, 4))
    for t in reversed(range(25)):
        error = steps.rewards[t] + 0.9 * following[t] * ~steps.terminations[t] - values[t]
        going_on = ~(steps.terminations[t] | steps.truncations[t])
        expected[t] = error + 0.9 * 0.8 * going_on * expected[t + 1]
    enough = [following, batch.last_observations[:, 1], steps.last_observations[:, 1]]
    if limit == 9:
        with pytest.raises(ValueError, match="values of next_observations"):
            batch.advantages(values, enough.pop(), 0.9, 0.8)
    for last_values in enough:
        found = batch.advantages(values, last_values, 0.9, 0.8)
        np.testing.assert_allclose(found, expected[:-1], atol=1e-6)


class Ants(games.ComeAndGo):
    """Its state is its time, and the agents that are about to act."""

    def state(self):
        return {"t": self.t, "ants": [agent for agent in self.agents if agent[0] == "ant"]}


def test_agents_that_come_and_go_stand_at_their_times(make_local):
    agents = mps.PolicyMap({"ant": games.Legal(3), "bee": games.Legal(5)}, lambda agent: agent[0])
    options = {"worker_class": mps.FragmentWorker, "worker_args": {"record_state": Ants.state}}
    sampler = make_local(agents, Ants, n_envs=2, **options)
    ants = [("ant", t) for t in range(12)]
    for _ in range(4):
        batch = sampler.obtain_samples(0, 4 * 15)
        steps = batch.time_major(ants)
        check_fields(steps, batch["ant"])
        assert steps.rewards.shape == (15, 4, 12)
        assert steps.valids.sum() == len(batch["ant"].rewards)
        for t, env in np.ndindex(15, 4):
            acting = [ants[column] for column in np.flatnonzero(steps.valids[t, env])]
            assert not acting or acting == steps.states[t, env]["ants"]
            if acting and t and (before := steps.states[t - 1, env]):
                assert steps.states[t, env]["t"] in (0, before["t"] + 1)
    with pytest.raises(ValueError, match="agents that are alike"):
        batch.time_major()


def test_agents_of_several_policies_stand_side_by_side(make_local):
    agents = mps.PolicyMap(dict.fromkeys((False, True), games.Legal(5)), lambda a: a == "agent_1")
    recording = {"record_state": lambda env: env.state()}
    options = {"worker_class": mps.FragmentWorker, "worker_args": recording}
    batch = make_local(agents, games.simple_spread, n_envs=2, **options).obtain_samples(0, 40)
    steps = batch.time_major()
    assert steps.agent_ids == ["agent_0", "agent_1", "agent_2"] and steps.valids.all()
    # This env's state is its agents' observations, one after another.
    np.testing.assert_array_equal(steps.observations.reshape(10, 4, -1), steps.states)
    returns = steps.advantages(np.zeros((10, 4, 3)), np.zeros((10, 4, 3)), 1, 1)
    np.testing.assert_allclose(returns[0], steps.rewards[:7].sum(0))


def test_a_turn_based_game_has_no_time_major_layout(make_local):
    batch = make_local(games.Legal(9), games.tictactoe, n_workers=1).obtain_episodes(1)
    with pytest.raises(ValueError, match="needs a parallel env"):
        batch.time_major()


def test_joined_fragments_are_not_said_to_have_taken_turns(make_local):
    options = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    sampler = make_local(games.Legal(5), games.simple_spread, **options)
    batch = mps.MultiAgentBatch.concatenate(*(sampler.obtain_samples(0, 2) for _ in range(2)))
    with pytest.raises(ValueError, match="in one piece"):
        batch.time_major()
