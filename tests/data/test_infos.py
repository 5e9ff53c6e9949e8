"""The size of infos, and keys that look like masks."""

import itertools
import types

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.data.fields import DataError
from mpsampler.data.infos import InfoLog, block, concatenate_infos, mask_of
from mpsampler.store.episodes import info_rows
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


def test_an_underscored_key_beside_its_namesake_is_kept():
    both = {"x": 5, "_x": 7}
    parts = [arrays(both, {}), arrays({}), arrays(both)]
    for infos in arrays(both, {}, {}, both), concatenate_infos(parts, [2, 1, 1]):
        assert {key: values.tolist() for key, values in infos.items()} == {
            "x": [5, 0, 0, 5],
            "_x": [7, 0, 0, 7],
            "__x": [True, False, False, True],
        }


def test_flags_with_an_underscore_hide_nothing_however_the_steps_are_divided():
    kinds = [{}, {"x": 5}, {"x": 5, "_x": False}, {"x": 5, "_x": True}, {"_x": False}]
    for steps, cut in itertools.product(itertools.product(kinds, repeat=3), (0, 1, 2)):
        try:
            parts = [arrays(*steps[:cut]), arrays(*steps[cut:])]
            infos = concatenate_infos(parts, [cut, 3 - cut]) if cut else parts[1]
        except DataError:
            assert not all("x" in step for step in steps) and any("_x" in step for step in steps)
            continue
        rows = info_rows(infos, 3)
        assert [row.get("x") for row in rows] == [step.get("x") for step in steps], (steps, cut)
        if any(step.get("_x") is False for step in steps):
            assert rows == list(steps), (steps, cut)


def test_an_env_may_report_the_mask_itself():
    infos = arrays({"x": 5, "_x": True}, {})
    assert mask_of(infos, "x").tolist() == [True, False] and len(infos) == 2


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
