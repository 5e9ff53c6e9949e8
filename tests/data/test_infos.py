"""The size of infos, and keys that look like masks."""

import types

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.data.fields import DataError
from mpsampler.data.infos import InfoLog, block, concatenate_infos
from tests.doubles import CodedEnv, zero_policy

SIZE = 50_000
KINDS = {
    "array": lambda: np.ones(SIZE, np.uint8),
    "dict": lambda: {"inner": {"frame": np.ones(SIZE, np.uint8)}},
    "list": lambda: [np.ones(SIZE, np.uint8)],
    "ragged": lambda: (1, np.ones(SIZE, np.uint8)),
    "text": lambda: "x".ljust(SIZE),
    "bytes": lambda: bytes(SIZE),
    "object": lambda: types.SimpleNamespace(frame=bytearray(SIZE)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_value_is_measured_before_and_after_packing(kind):
    log = InfoLog()
    for step in range(1, 7):
        log.add(step, {"t": step, "x": KINDS[kind]()})
        log.add_block(step, "y", block("infos", "y", [KINDS[kind]()], 1))
        if step % 3 == 0:
            log.pack()
        assert log.nbytes == pytest.approx(2 * step * SIZE, rel=0.05)


def arrays(*infos):
    log = InfoLog()
    for position, info in enumerate(infos):
        log.add(position, info)
    return log.arrays(len(infos))


@pytest.mark.parametrize("value", [False, 7])
def test_an_underscored_key_beside_its_namesake_is_kept(value):
    both = {"x": 5, "_x": value}
    parts = [arrays(both, {}), arrays({}), arrays(both)]
    for infos in arrays(both, {}, {}, both), concatenate_infos(parts, [2, 1, 1]):
        assert {key: values.tolist() for key, values in infos.items()} == {
            "x": [5, 0, 0, 5],
            "_x": [value, 0, 0, value],
            "__x": [True, False, False, True],
        }


def test_a_key_that_needs_a_mask_of_its_own_cannot_have_such_a_neighbour():
    with pytest.raises(DataError, match="needs a mask under '_x'"):
        arrays({"x": 5}, {"_x": 7})
    with pytest.raises(DataError, match="needs a mask under '_x'"):
        concatenate_infos([arrays({"x": 5}), arrays({"_x": 7})], [1, 1])


class Reports(CodedEnv):
    """The steps in ``when`` report a value. Step 0 is a reset."""

    def __init__(self, value, when, length=100):
        super().__init__(length, length)
        self.value, self.when = value, when

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"x": self.value()} if self.t in self.when else {}


class Stepwise(mps.DefaultWorker):
    def rollout(self):
        return super().rollout()


@pytest.mark.parametrize("worker_class", [mps.DefaultWorker, mps.FragmentWorker, Stepwise])
@pytest.mark.parametrize(
    "envs",
    [
        *(Reports(value, range(1, 101)) for value in KINDS.values()),
        Reports(KINDS["array"], [100]),
        Reports(KINDS["dict"], [0], length=1),
    ],
    ids=[*KINDS, "last-step", "reset"],
)
def test_every_kind_of_info_counts_towards_the_limit(make_local, envs, worker_class):
    def collect(most):
        options = {"n_workers": 1, "worker_class": worker_class, "max_batch_bytes": most * SIZE}
        return make_local(zero_policy, envs, **options).obtain_samples(0, 100)

    with pytest.raises(mps.SamplerError, match="max_batch_bytes"):
        collect(90)
    assert collect(110).nbytes == pytest.approx(100 * SIZE, rel=0.05)


def test_a_key_that_one_worker_reports_counts_for_all_rows(make_local):
    envs = [Reports(KINDS["array"], [1], length=1), Reports(None, [])]
    sampler = make_local(zero_policy, envs, max_batch_bytes=90 * SIZE)
    with pytest.raises(mps.SamplerError, match=r"max_batch_bytes.*a row for every step"):
        sampler.obtain_exact_episodes(1)
