"""In the background, copies of the caller's policy act in the parent."""

import gc
import threading
import weakref
from typing import ClassVar

import numpy as np
import pytest

import mpsampler as mps
from tests.contract.parent_inference.helpers import (
    Hashes,
)
from tests.contract.test_stream import FRAGMENTS, read, values_of
from tests.doubles import (
    CodedEnv,
    CodedPolicy,
    SwappableSums,
    check_no_step_lost,
    check_sums,
)


class Counted(SwappableSums):
    copies: ClassVar = weakref.WeakSet()

    def reset(self, do_resets):
        Counted.copies.add(self)
        super().reset(do_resets)


def test_background_batches_have_one_version_and_old_copies_are_freed(make_any):
    policy = Counted()
    sampler = make_any(policy, CodedEnv, inference="parent", **FRAGMENTS)
    futures = []
    for policy.value in range(3):
        futures.append(sampler.submit(30))
    batches = [future.result() for future in futures]
    assert [values_of(batch)[0] for batch in batches] == [0, 1, 2]
    with sampler.stream(30, {"value": 1}) as stream:
        streamed = []
        for version in range(2, 10):
            streamed.append(next(stream))
            stream.update({"value": version})
        while values_of(streamed[-1]) != (9, 9):
            streamed.append(next(stream))
        streamed += stream.drain()
    assert all(value == version for value, version in map(values_of, streamed))
    gc.collect()
    assert len(set(Counted.copies) - {policy}) <= 1
    batches += [*streamed, sampler.obtain_samples(0, 30)]
    check_no_step_lost(batches)
    check_sums(batches)
    Counted.copies.clear()


def test_background_copies_do_not_repeat_their_noise(make_processes):
    sampler = make_processes(CodedPolicy(), CodedEnv, inference="parent", n_workers=1, **FRAGMENTS)
    assert len({sampler.submit(30).result().actions.tobytes() for _ in range(3)}) == 3


def _in_parent(policy):
    return mps.MultiprocessingSampler(
        policy, "Pendulum-v1", n_workers=1, worker_class=mps.FragmentWorker, inference="parent"
    )


WEIGHTS = np.zeros(1)


def reads_weights(observations):
    return np.full((len(observations), 1), WEIGHTS[0])


class HoldsAFunction:
    def __init__(self, weights):
        self.act = lambda n: np.full((n, 1), weights[0])

    def get_actions(self, observations):
        return self.act(len(observations)), {}


@pytest.mark.parametrize("policy", [reads_weights, HoldsAFunction(WEIGHTS)])
def test_a_function_in_the_background_acts_with_the_weights_of_its_request(policy):
    with _in_parent(policy) as sampler:
        futures = []
        for WEIGHTS[0] in 0.25, 0.5, 1.0:
            futures.append(sampler.submit(100))
        WEIGHTS[0] = 0.0
        assert [set(future.result().actions[:, 0]) for future in futures] == [{0.25}, {0.5}, {1.0}]


def test_a_function_that_cannot_be_copied_is_refused_in_the_background():
    lock = threading.Lock()
    with _in_parent(lambda rows: lock and 0 * rows[..., :1]) as sampler:
        with pytest.raises(TypeError, match=r"lock.*Use obtain_samples"):
            sampler.submit(8)
        assert len(sampler.obtain_samples(0, 8).rewards) == 8


def test_a_module_that_keeps_its_last_output_acts_in_the_background():
    import torch  # workers import this module, and some must stay without it

    module = torch.nn.Linear(3, 1)
    module.last = module(torch.ones(1, 3))
    with _in_parent(module) as sampler:
        batch = sampler.submit(8).result()
    expected = module(torch.tensor(batch.observations)).detach()
    np.testing.assert_allclose(batch.actions, expected, atol=1e-6)


def test_a_refused_background_request_leaves_the_weights(make_processes):
    class Reports(Hashes):
        def get_param_values(self):
            return {"value": self.value}

    sampler = make_processes(Reports(1), CodedEnv, inference="parent", **FRAGMENTS)
    for background in sampler.stream, sampler.submit:
        with pytest.raises(ValueError, match="max_batch_bytes"):
            background(10**13, {"value": 2})
        assert values_of(sampler.obtain_samples(0, 6)) == (1, 0)


def test_a_local_stream_repeats(make_local):
    def actions():
        policy = lambda rows: np.random.randint(99, size=len(rows))  # noqa: E731
        sampler = make_local(policy, CodedEnv, inference="parent", **FRAGMENTS)
        with sampler.stream(6) as stream:
            return [batch.actions.tolist() for batch in read(stream, 4)]

    assert actions() == actions()


class ReadsAGlobal:
    def get_actions(self, observations):
        return MODELS[0](MODELS[0].weight.new_tensor(observations)), {}


MODELS = []


def test_a_model_that_a_copy_would_share_is_refused_in_the_background():
    import torch

    MODELS.append(torch.nn.Linear(3, 1))
    try:
        with _in_parent(ReadsAGlobal()) as sampler, pytest.raises(TypeError, match="global var"):
            sampler.submit(8)
    finally:
        MODELS.clear()
