"""Exceptions in user code, on every sampler."""

import logging
import os
import threading
from pathlib import Path

import pytest

import mpsampler as mps
from mpsampler.samplers.gathering import Gathering
from tests.doubles import (
    CodedEnv,
    CodedPolicy,
    SwappableSums,
    check_coded,
    check_no_step_lost,
    check_sums,
)


class UnpicklableError(Exception):
    def __init__(self, a, b):
        super().__init__("boom")
        self.lock = threading.Lock()


class Raises(CodedEnv):
    """Raises in ``where`` while the file ``switch`` exists, and removes it if ``once``."""

    def __init__(self, switch, where="step", once=False):
        super().__init__(5, 5)
        self.switch, self.where, self.once = Path(switch), where, once
        self.fail("construction")

    def fail(self, where):
        if where == self.where and self.switch.exists():
            if self.once:
                self.switch.unlink()
            raise UnpicklableError(1, 2)

    def reset(self, **kwargs):
        self.fail("reset")
        return super().reset(**kwargs)

    def step(self, action):
        if self.t == 2:
            self.fail("step")
        return super().step(action)


@pytest.fixture
def switch(tmp_path):
    return tmp_path / "switch"


def healthy():
    return CodedEnv(5, 5)


@pytest.mark.parametrize(("where", "step"), [("step", 2), ("reset", 0)])
def test_exception_names_its_place_and_the_next_call_works(make_any, switch, where, step):
    envs = [healthy, [healthy, lambda: Raises(switch, where)]]
    sampler = make_any(CodedPolicy(), envs, n_envs=2, worker_class=mps.FragmentWorker)
    switch.touch()
    place = f"worker 1, env 1, episode 3, step {step}, in {where}: .*boom"
    with pytest.raises(mps.WorkerError, match=place) as caught:
        sampler.obtain_samples(0, 32, {"value": 4})
    assert caught.value.worker == 1
    assert "raise UnpicklableError(1, 2)" in caught.value.remote_traceback
    switch.unlink()
    batch = sampler.obtain_samples(0, 32, None)
    check_coded(batch)
    assert not batch.start_steps.any()  # no episode goes on across the lost steps
    assert set(batch.agent_infos["value"]) == {4}
    assert (sampler.restarts, sampler.total_env_steps) == (0, 32)


def test_exception_in_construction_is_raised_by_the_constructor(make_any, switch):
    switch.touch()
    with pytest.raises(mps.WorkerError, match=r"worker 1, env 0, while building .*boom"):
        make_any(CodedPolicy(), [healthy, lambda: Raises(switch, "construction")])


def test_failed_update_is_undone_in_every_worker(make_any, switch):
    sampler = make_any(CodedPolicy(), CodedEnv)
    sampler.obtain_samples(0, 10, {"value": 1}, mps.SetTaskUpdate(CodedEnv, 1))
    switch.touch()
    broken = [mps.SetTaskUpdate(CodedEnv, 2), lambda: Raises(switch, "construction")]
    with pytest.raises(mps.WorkerError, match="worker 1, while taking the parameters: KeyError"):
        sampler.obtain_samples(0, 10, [{"value": 2}, {"typo": 2}])
    with pytest.raises(mps.WorkerError, match="boom"):
        sampler.obtain_samples(0, 10, {"value": 3}, broken)
    with pytest.raises(ValueError, match="same shapes and dtypes"):
        sampler.obtain_samples(0, 10, {"value": 4}, [None, "CartPole-v1"])
    batch = sampler.obtain_exact_episodes(2, None)
    check_coded(batch)
    assert set(batch.agent_infos["value"]) == set(batch.episode_infos["task"]) == {1}
    assert set(batch.policy_versions) == {sampler.agent_version} == {1}


def test_policy_that_raises_or_exits(make_any):
    sampler = make_any(lambda obs: 1 / 0, CodedEnv, n_workers=1)
    with pytest.raises(mps.WorkerError, match="env 0, episode 0, step 0, in the policy: Zero"):
        sampler.obtain_samples(0, 10, None)
    with pytest.raises(mps.WorkerError, match="SystemExit: 3"):
        sampler.submit(10, lambda obs: os.sys.exit(3)).result()
    with pytest.raises(mps.WorkerError, match="no attribute 'missing'"):
        sampler.call("missing")
    check_coded(sampler.obtain_samples(0, 10, CodedPolicy()))


def test_on_error_restart_rebuilds_the_worker(make_any, switch, caplog):
    envs = [healthy, lambda: Raises(switch, once=True)]
    sampler = make_any(CodedPolicy(), envs, on_error="restart", max_restarts=1)
    for restarts in 1, 2:  # a success in between starts the count again
        switch.touch()
        batch = sampler.obtain_exact_episodes(3, {"value": restarts})
        check_coded(batch, whole=True)
        assert set(batch.agent_infos["value"]) == {restarts}
        assert (len(batch.lengths), sampler.restarts) == (6, restarts)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "boom" in caplog.records[0].getMessage()


def test_worker_that_keeps_failing_is_retired_and_covered(make_sampler, switch, caplog):
    envs = [lambda: Raises(switch), healthy]
    sampler = make_sampler(CodedPolicy(), envs, on_error="restart", max_restarts=0)
    switch.touch()
    batches = [sampler.obtain_samples(0, 140, None) for _ in range(2)]
    for batch in batches:
        check_coded(batch)
        assert len(batch.rewards) >= 140 and set(batch.worker_ids) == {1}
    check_no_step_lost(batches)
    assert ["Retiring" in record.getMessage() for record in caplog.records] == [True]
    assert sampler.worker_pids[0] is None
    with pytest.raises(mps.WorkerError, match="worker 0 is retired"):
        sampler.obtain_exact_episodes(1, None)
    assert len(sampler.obtain_episodes(5, None).lengths) == 5


def test_exact_calls_and_bad_updates_raise_and_retire_nobody(make_local, switch):
    envs = [lambda: Raises(switch), healthy]
    sampler = make_local(CodedPolicy(), envs, on_error="restart", max_restarts=1)
    switch.touch()
    for call in sampler.obtain_exact_episodes, sampler.obtain_episodes:
        with pytest.raises(mps.WorkerError, match="Failure 2 in a row"):
            call(4, None)
    switch.unlink()
    with pytest.raises(mps.WorkerError, match="KeyError"):
        sampler.obtain_samples(0, 10, {"typo": 1})
    assert sampler.obtain_exact_episodes(1, None).worker_ids.tolist() == [0, 1]


def test_endless_episode_stops_at_max_batch_bytes(make_any):
    sampler = make_any(
        CodedPolicy(), lambda: CodedEnv(10**9, 10**9), max_batch_bytes=10**6, on_error="restart"
    )
    with pytest.raises(mps.WorkerError, match=r"max_batch_bytes.*FragmentWorker"):
        sampler.obtain_samples(0, 10, None)
    assert sampler.restarts == 0
    check_coded(sampler.obtain_samples(0, 10, None, CodedEnv))


def test_idle_worker_also_abandons_the_episodes_of_a_failed_call(make_local):
    sampler = make_local(CodedPolicy(), lambda: CodedEnv(99, 99), worker_class=mps.FragmentWorker)
    sampler.obtain_samples(0, 10, None)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Gathering, "batch", lambda self: 1 / 0)  # fails once both have stepped
        sampler.obtain_samples(0, 10, None)
    sampler.obtain_episodes(1, None)  # worker 1 has no share in this
    assert sampler.obtain_samples(0, 10, None).start_steps.tolist() == [0, 0]


def test_bad_update_does_not_undo_an_interrupted_good_one(make_local):
    class Interrupts(CodedPolicy):
        def get_actions(self, observations):
            if not hasattr(self, "interrupted"):
                raise KeyboardInterrupt
            return super().get_actions(observations)

    sampler = make_local(CodedPolicy(), CodedEnv, n_workers=1)
    with pytest.raises(KeyboardInterrupt):
        sampler.obtain_samples(0, 9, Interrupts(), mps.SetTaskUpdate(CodedEnv, 1))
    with pytest.raises(mps.WorkerError, match="KeyError"):
        sampler.obtain_samples(0, 9, {"typo": 1})
    assert sampler.agent_version == 1 and sampler.call("task") == [1]


def test_episode_does_not_go_on_without_the_state_of_an_undone_policy(make_local):
    sampler = make_local(SwappableSums(), lambda: CodedEnv(99, 99), worker_class=mps.FragmentWorker)
    first = sampler.obtain_samples(0, 10)
    with pytest.raises(ValueError, match="max_batch_bytes"):  # it reaches no worker
        sampler.obtain_samples(0, 10**15, {"value": 1})
    second = sampler.obtain_samples(0, 10)
    with pytest.raises(ValueError, match="same shapes and dtypes"):
        sampler.obtain_samples(0, 10, {"value": 1}, [None, "CartPole-v1"])
    check_sums([first, second, sampler.obtain_samples(0, 10)])
    assert second.start_steps.tolist() == [5, 5]
