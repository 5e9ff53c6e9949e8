"""A request that cannot fit is refused before any work that grows with its size."""

import tracemalloc

import pytest

import mpsampler as mps
from tests import games
from tests.doubles import CodedEnv, CodedPolicy, check_coded

HUGE = 10**12


@pytest.fixture(autouse=True)
def _little_is_allocated():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


@pytest.mark.parametrize(
    "request_of",
    [
        lambda sampler: sampler.obtain_samples(0, HUGE, {"value": 1}),
        lambda sampler: sampler.obtain_samples(0, 10**400, {"value": 1}),
        lambda sampler: sampler.obtain_exact_episodes(HUGE, {"value": 1}),
        lambda sampler: sampler.obtain_episodes(HUGE, {"value": 1}),
        lambda sampler: sampler.obtain_episodes(HUGE, reset_seeds=range(HUGE), reset_options={}),
        lambda sampler: sampler.submit(HUGE, {"value": 1}).result(),
        lambda sampler: sampler.stream(HUGE, {"value": 1}),
    ],
)
def test_huge_request_takes_no_step_and_changes_nothing(make_local, layout, request_of):
    sampler = make_local(CodedPolicy(), CodedEnv, **layout)
    with pytest.raises(ValueError, match="max_batch_bytes"):
        request_of(sampler)
    assert not any(sampler.call("steps_taken")) and sampler.agent_version == 0
    check_coded(sampler.obtain_samples(0, 5))


def test_huge_request_of_a_game(make_local):
    with pytest.raises(ValueError, match="max_batch_bytes"):
        make_local(games.Legal(3), games.ComeAndGo).obtain_samples(0, HUGE)


def test_huge_fragment_multiple(make_local):
    arguments = {"worker_class": mps.FragmentWorker, "worker_args": {"timesteps_per_call": HUGE}}
    with pytest.raises(ValueError, match="max_batch_bytes"):
        make_local(CodedPolicy(), CodedEnv, **arguments).obtain_samples(0, 1)


@pytest.mark.parametrize("cls", [mps.LocalSampler, mps.MultiprocessingSampler])
@pytest.mark.parametrize("name", ["n_workers", "n_envs"])
def test_huge_number_of_workers_or_envs(cls, name):
    with pytest.raises(ValueError, match=f"{name}=1,000,000,000,000"):
        cls(CodedPolicy(), CodedEnv, **{name: HUGE})
