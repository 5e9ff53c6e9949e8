"""With inference="parent", the caller's own policy acts and the batch is the same."""

import os
import pickle
import signal

import gymnasium as gym
import pytest

import mpsampler as mps
from tests import games
from tests.contract.parent_inference.helpers import (
    Doubles,
    Hashes,
    OwnWorker,
    SumsOneAtATime,
    check_same,
)
from tests.contract.test_stream import FRAGMENTS, values_of
from tests.doubles import (
    STEP,
    CodedEnv,
    CodedPolicy,
    Sums,
    SwappableSums,
    WideEnv,
    check_coded,
    check_no_step_lost,
    check_sums,
    contents,
)


class OneAtATime(Hashes):
    get_actions = property()  # so hasattr denies it

    def get_action(self, observation):
        actions, infos = Hashes.get_actions(self, observation[None])
        return actions[0], {key: values[0] for key, values in infos.items()}


@pytest.mark.parametrize(
    ("policy", "kwargs"),
    [(Hashes, FRAGMENTS), (Hashes, {"n_envs": 3}), (SwappableSums, FRAGMENTS)],
    ids=["fragments", "whole", "recurrent"],
)
def test_same_bytes_as_in_the_workers(make_any, make_local, policy, kwargs):
    batches = check_same(make_any, make_local, policy, **kwargs)
    for batch in batches[:4]:
        check_coded(batch)
    if policy is SwappableSums:
        check_sums(batches)


@pytest.mark.parametrize("policy", [Hashes, OneAtATime, SwappableSums])
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"n_envs": 4, "max_episode_length": 3},
        {"n_envs": 2, "env": lambda: WideEnv(shortest=5, longest=5)},
        {"n_envs": 3, "worker_class": Doubles, "n_workers": 3},
        {**FRAGMENTS, "worker_args": {"timesteps_per_call": 4}, "check_finite": True},
    ],
    ids=["one env", "cut", "constant length", "subclass", "multiples"],
)
def test_same_bytes_with_every_kind_of_worker(make_local, policy, kwargs):
    check_same(make_local, make_local, policy, **kwargs)


def test_vector_env_in_the_worker(make_local):
    def env():
        return gym.vector.SyncVectorEnv([CodedEnv] * 3)

    ours, theirs = (
        make_local(SwappableSums(), env, worker_class=mps.FragmentWorker, inference=where)
        for where in ("parent", "workers")
    )
    for _ in range(3):
        assert contents(ours.obtain_samples(0, 40)) == contents(theirs.obtain_samples(0, 40))


def test_filter(make_local):
    def policy(observations):
        return (observations[:, STEP] > 0).astype(int)

    ours, theirs = (
        make_local(
            policy, CodedEnv, observation_filter=mps.MeanStdFilter(), inference=where, **FRAGMENTS
        )
        for where in ("parent", "workers")
    )
    for _ in range(3):
        assert contents(ours.obtain_samples(0, 60)) == contents(theirs.obtain_samples(0, 60))
    assert ours.observation_filter.count == 180


def test_seeded_policy_repeats_and_survives_a_kill_and_pickling(make_processes):
    one, other = (
        make_processes(CodedPolicy(), WideEnv, inference="parent", **FRAGMENTS) for _ in range(2)
    )
    before = one.obtain_samples(0, 120, {"value": 2})
    assert contents(before) == contents(other.obtain_samples(0, 120, {"value": 2}))
    future = one.submit(600)
    os.kill(one.worker_pids[1], signal.SIGKILL)
    batches = [before, future.result(), one.obtain_samples(0, 60)]
    with pickle.loads(pickle.dumps(one)) as loaded:
        batches.append(loaded.obtain_samples(0, 60))
    for batch in batches:
        check_coded(batch)
        assert values_of(batch) == (2, 1)
    check_no_step_lost(batches)
    assert one.restarts == 1


def test_what_cannot_work_is_refused_by_name(make_local, make_processes):
    def parent(agents, env=CodedEnv, **kwargs):
        return make_local(agents, env, inference="parent", **kwargs)

    with pytest.raises(ValueError, match="inference"):
        make_local(Hashes(), CodedEnv, inference="gpu")
    with pytest.raises(TypeError, match="not a list"):
        parent([Hashes(), Hashes()])
    with pytest.raises(TypeError, match="not a list"):
        parent(Hashes()).obtain_samples(0, 5, [{"value": 1}, {"value": 2}])
    with pytest.raises(TypeError, match="get_row_states and set_row_states"):
        parent(Sums())
    with pytest.raises(TypeError, match="built-in worker"):
        parent(Hashes(), worker_class=OwnWorker)
    with pytest.raises(ValueError, match="has no agent"):
        parent(None).obtain_samples(0, 5)
    with pytest.raises(mps.WorkerError, match="needs get_actions"):
        parent(SumsOneAtATime(), n_envs=2).obtain_exact_episodes(2)
    with pytest.raises(mps.WorkerError, match="copied for each agent"):
        parent(Sums(), games.tictactoe, n_workers=1).obtain_samples(0, 5)

    # A copy would lack the state of the episodes that are running.
    policy = Sums()
    sampler = make_processes(policy, CodedEnv, inference="parent", n_workers=1, **FRAGMENTS)
    first = sampler.obtain_samples(0, 6)
    for background in sampler.submit, sampler.stream:
        with pytest.raises(TypeError, match="submit and stream act with copies"):
            background(6, {"value": 1})
    check_sums([first, sampler.obtain_samples(0, 6)])
    assert policy.value == 0


@pytest.mark.parametrize("options", [{"n_envs": 1}, FRAGMENTS, {"n_envs": 4}])
def test_infos_of_single_actions_may_come_and_go(make_processes, options):
    class Sparse:
        def get_action(self, observation):
            step = int(observation[STEP])
            infos = {"sparse": 1.5} if step != 2 else {}
            return 0, infos | {"mixed": [1, 2.5, "text"][step % 3]} if step else {}

    batch = make_processes(Sparse(), CodedEnv, inference="parent", **options).obtain_samples(0, 120)
    steps, infos = batch.observations[:, STEP], batch.agent_infos
    assert infos.keys() == {"sparse", "_sparse", "mixed", "_mixed"}
    assert list(infos["_sparse"]) == [step not in (0, 2) for step in steps]
    assert list(infos["mixed"]) == [[1, 2.5, "text"][int(s) % 3] if s else None for s in steps]


def test_a_stateless_policy_for_one_env_may_have_a_reset_without_a_mask(make_local):
    class Resets(OneAtATime):
        stateless = True

        def reset(self):
            pass

    check_same(make_local, make_local, Resets, n_envs=3)
