"""Shares cover the request, and not much more."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mpsampler.samplers import planning

teams = st.dictionaries(st.integers(0, 9), st.integers(1, 8), min_size=1, max_size=5)
requests = st.integers(1, 50_000)


def amounts(plan):
    return [amount for share in plan.quotas.values() for amount in share.amounts]


@given(teams, requests, st.integers(1, 16))
def test_fragments_are_the_smallest_equal_multiple(team, request, multiple):
    shares = amounts(planning.plan_fragments(team, request, multiple, balanced=False))
    assert len(shares) == sum(team.values()) and len(set(shares)) == 1
    assert shares[0] % multiple == 0
    assert sum(shares) - multiple * len(shares) < request <= sum(shares)


@given(teams, requests, st.integers(1, 2000), st.booleans())
def test_whole_episodes_overshoot_little_and_take_turns(team, request, length, use_all):
    planner = planning.WholeEpisodePlanner()
    planner.learn(np.array([length]))
    used = np.zeros(sum(team.values()), int)
    for _ in used:
        plan = planner.plan_steps(team, request, None, use_all=use_all, balanced=False)
        shares = np.array(amounts(plan))
        steps = -(-shares // length) * length
        assert steps.sum() >= request and len(set(steps) - {0}) == 1
        assert shares.all() if use_all else steps.sum() < 2 * request + length
        used += shares > 0
    assert len(set(used)) == 1


def jobs_of(queues):
    distinct = {id(queue): queue for queue in queues.values()}
    return [share for queue in distinct.values() for share in queue]


@given(teams, st.integers(1, 300), st.booleans(), st.booleans())
def test_every_episode_is_in_one_job(team, count, anywhere, one_each):
    queues = planning.plan_episodes(team, count, anywhere=anywhere, one_each=one_each)
    jobs = jobs_of(queues)
    assert sorted(k for share in jobs for own in share for k in own) == list(range(count))
    assert all(len(share) <= team[worker] for worker in team for share in queues[worker])
    assert all(any(share) for share in jobs)
    assert not one_each or max(len(own) for share in jobs for own in share) == 1


@given(teams, st.lists(st.sampled_from("ab"), min_size=1, max_size=40), st.booleans())
def test_a_job_has_one_set_of_parameters(team, parameters, anywhere):
    queues = planning.plan_candidates(team, parameters, anywhere=anywhere)
    jobs = [[k for own in share for k in own] for share in jobs_of(queues)]
    assert sorted(k for job in jobs for k in job) == list(range(len(parameters)))
    assert all(len({parameters[k] for k in job}) == 1 for job in jobs)
    assert all(len(share) <= team[worker] for worker in team for share in queues[worker])


def test_episode_k_has_the_same_seed_in_any_call():
    seeds = list(planning.episode_seeds(7, 0, 100))
    assert len(set(seeds)) == 100 and list(planning.episode_seeds(7, 40, 9)) == seeds[40:49]


@given(teams, st.integers(1, 20))
def test_exact_episodes_are_spread_evenly(team, count):
    planner = planning.WholeEpisodePlanner()
    plans = [planner.plan_exact(team, count) for _ in range(8)]
    for worker in team:
        rounds = np.array([plan.quotas[worker].amounts for plan in plans])
        assert (rounds.sum(axis=1) == count).all() and np.ptp(rounds.sum(axis=0)) <= 1
