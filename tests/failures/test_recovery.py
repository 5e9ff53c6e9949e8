"""Workers that die or hang, with real processes and real signals."""

import functools
import os
import signal
import threading

import psutil
import pytest

import mpsampler as mps
from mpsampler.pool import pool as worker_pool
from mpsampler.pool import watchdog
from tests.doubles import TAG, CodedEnv, CodedPolicy, WideEnv, check_coded, check_no_step_lost
from tests.failures.helpers import Cued, alive, cue, keeper_of, wait_until
from tests.systems import CRASHED, KILLED, WINDOWS

FRAGMENTS = {"n_envs": 2, "worker_class": mps.FragmentWorker}


@pytest.fixture
def cued(tmp_path):
    """Envs for a healthy worker 0 and a worker 1 that has a mishap on cue."""
    return lambda *args: [WideEnv, functools.partial(Cued, tmp_path, *args)]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records]


def of_worker(batch, worker):
    return mps.EpisodeBatch.concatenate(*(e for e in batch.split() if e.worker_ids[0] == worker))


@pytest.mark.parametrize(
    ("mishap", "named"),
    [
        ("kill", KILLED),
        ("term", "was killed by SIGTERM"),
        ("segfault", CRASHED),
        ("exit", "exited with code 7"),
        ("fork", "was killed by SIGKILL"),
    ],
)
def test_death_mid_write_is_redone(make_processes, cued, tmp_path, caplog, mishap, named):
    sampler = make_processes(CodedPolicy(), cued(mishap), **FRAGMENTS)
    before = sampler.obtain_samples(0, 40, {"value": 5})
    pids = sampler.worker_pids
    cue(tmp_path)
    after = sampler.obtain_samples(0, 80, None)
    check_coded(after)
    assert len(after.rewards) == 80 and set(after.agent_infos["value"]) == {5}
    assert sampler.restarts == 1
    assert sampler.worker_pids[0] == pids[0] and sampler.worker_pids[1] != pids[1]
    [warning] = warnings(caplog)
    assert f"worker 1 {named}" in warning
    assert ("in obey" in warning) == (mishap == "segfault")
    check_no_step_lost([before, after])
    old, new = of_worker(before, 1), of_worker(after, 1)
    assert not set(old.observations[:, TAG]) & set(new.observations[:, TAG])
    assert not set(old.episode_ids) & set(new.episode_ids)


@pytest.mark.parametrize("start_method", ["exec", "fork"])
def test_death_between_calls_restores_agent_and_envs(make_processes, layout, caplog, start_method):
    class Lengthen(mps.EnvUpdate):
        def __call__(self, old_env=None):
            old_env.shortest = old_env.longest = old_env.longest + 1
            return old_env

    sampler = make_processes(CodedPolicy(), "CartPole-v1", start_method=start_method, **layout)
    sampler.obtain_samples(0, 9, CodedPolicy(1), CodedEnv)
    sampler.obtain_samples(0, 9, [{"value": 2}, {"value": 3}], Lengthen())
    for task in 4, 5:
        sampler.obtain_samples(0, 9, [{"value": 6}, None], mps.SetTaskUpdate(CodedEnv, task))
    sampler.call("task")
    for pid in sampler.worker_pids:
        os.kill(pid, signal.SIGKILL)
    batch = sampler.obtain_exact_episodes(1, None)
    check_coded(batch, whole=True)
    assert batch.agent_infos["value"].tolist() == [6] * 10 + [3] * 10
    assert set(batch.episode_infos["task"]) == {5} and set(batch.policy_versions) == {4}
    assert sampler.restarts == 2
    assert len(warnings(caplog)) == 2


@pytest.mark.parametrize("shortest", [1, 9], ids=["varied episodes", "equal episodes"])
def test_death_while_holding_staged_steps(make_processes, monkeypatch, shortest):
    sampler = make_processes(CodedPolicy(), lambda: WideEnv(shortest=shortest), n_envs=2)
    send, victims = worker_pool.WorkerPool.follow_up, [1]

    def kill_before_place(self, worker, job, *rest):
        if worker in victims:
            os.kill(sampler.worker_pids[victims.pop()], signal.SIGKILL)
        send(self, worker, job, *rest)

    monkeypatch.setattr(worker_pool.WorkerPool, "follow_up", kill_before_place)
    batch = sampler.obtain_samples(0, 400, None)
    check_coded(batch, whole=True)
    assert len(batch.rewards) >= 400 and sampler.restarts == 1


def test_death_under_a_balanced_quota(make_processes, cued, tmp_path):
    sampler = make_processes(CodedPolicy(), cued("kill"), quota="balanced", **FRAGMENTS)
    cue(tmp_path)
    while not sampler.restarts:
        batch = sampler.obtain_samples(0, 400, None)
        check_coded(batch)
        assert len(batch.rewards) >= 400


def test_killed_keeper_takes_its_worker_along(make_processes, caplog):
    sampler = make_processes(CodedPolicy(), CodedEnv, n_workers=1)
    worker = psutil.Process(sampler.worker_pids[0])
    keeper = keeper_of(worker)
    keeper.kill()
    wait_until(lambda: not alive([keeper]))
    for _ in range(2):
        check_coded(sampler.obtain_samples(0, 50, None))
    wait_until(lambda: not alive([worker]))
    assert sampler.restarts == 1 and "lost its keeper" in warnings(caplog)[0]


def test_too_many_deaths_in_a_row_raise(make_processes, cued, tmp_path):
    sampler = make_processes(CodedPolicy(), cued("kill"), max_restarts=1, **FRAGMENTS)
    for _ in range(2):
        cue(tmp_path)
        sampler.obtain_samples(0, 40, None)
    cue(tmp_path, 2)
    with pytest.raises(mps.WorkerError, match=rf"worker 1 {KILLED}.*max_restarts=1"):
        sampler.obtain_samples(0, 40, None)
    check_coded(sampler.obtain_samples(0, 40, None))


@pytest.mark.parametrize(
    ("mishap", "where"), [("gil", "step"), ("sleep", "reset"), ("sleep", "construction")]
)
def test_step_timeout_replaces_a_stuck_worker(
    make_processes, cued, tmp_path, caplog, mishap, where
):
    cue(tmp_path)
    sampler = make_processes(CodedPolicy(), cued(mishap, where), step_timeout=1.5)
    check_coded(sampler.obtain_exact_episodes(9, None), whole=True)
    [warning] = warnings(caplog)
    assert "worker 1 made no progress for 1.5 s" in warning
    assert ("in obey" in warning) != (WINDOWS and mishap == "gil")
    assert sampler.restarts == 1


def test_step_timeout_is_per_step_not_per_call(make_processes):
    class Slow(CodedEnv):
        def step(self, action):
            threading.Event().wait(0.1)
            return super().step(action)

    sampler = make_processes(
        CodedPolicy(), Slow, n_workers=1, n_envs=20, worker_class=mps.FragmentWorker, step_timeout=1
    )
    sampler.obtain_samples(0, 20, None)
    assert sampler.restarts == 0


@pytest.mark.parametrize("mishap", ["gil", "sleep"])
def test_stall_without_a_timeout_logs_one_stack(
    make_processes, cued, tmp_path, caplog, monkeypatch, mishap
):
    sampler = make_processes(CodedPolicy(), cued(mishap), **FRAGMENTS)
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.5)
    cue(tmp_path)
    future = sampler.submit(40, None)
    wait_until(lambda: caplog.records)
    with pytest.raises(TimeoutError):
        future.result(timeout=1.2)
    [warning] = warnings(caplog)
    assert "Worker 1 made no progress" in warning and "in obey" in warning
    os.kill(sampler.worker_pids[1], signal.SIGKILL)
    check_coded(future.result())


def test_error_does_not_wait_for_a_stuck_neighbour(make_processes, tmp_path, monkeypatch):
    class Fails(WideEnv):
        def step(self, action):
            if not (tmp_path / "failed").exists():
                wait_until(lambda: not (tmp_path / "cue0").exists())
                (tmp_path / "failed").touch()
                raise KeyError("boom")
            return super().step(action)

    monkeypatch.setattr(worker_pool, "_CANCEL_SECONDS", 0.5)
    sampler = make_processes(CodedPolicy(), [Fails, lambda: Cued(tmp_path, "sleep")], **FRAGMENTS)
    cue(tmp_path)
    with pytest.raises(mps.WorkerError, match="boom"):
        sampler.obtain_samples(0, 40, None)
    check_coded(sampler.obtain_samples(0, 40, None))
    assert sampler.restarts == 1


def test_second_thread_is_refused_and_close_ends_the_call(make_processes, cued, tmp_path):
    sampler, errors = make_processes(CodedPolicy(), cued("sleep"), **FRAGMENTS), []

    def call():
        with pytest.raises(mps.SamplerError, match="closed") as caught:
            sampler.obtain_samples(0, 40, None)
        errors.append(caught.value)

    cue(tmp_path)
    thread = threading.Thread(target=call)
    thread.start()
    wait_until(lambda: not (tmp_path / "cue0").exists())
    with pytest.raises(mps.SamplerError, match="Another thread"):
        sampler.obtain_samples(0, 40, None)
    sampler.close()
    thread.join()
    assert len(errors) == 1 and sampler.restarts == 0
    assert len(list(tmp_path.glob("closed-*"))) == 2  # although one was in the middle of a step


class Layers(CodedPolicy):
    """Takes parameters that name only some of its layers' weights."""

    def __init__(self):
        super().__init__()
        self.layers = {"first": {"w": 0, "b": 0}, "second": {"w": 0, "b": 0}}

    def set_param_values(self, params):
        for name, weights in params.items():
            self.layers[name].update(weights)
        digits = [digit for layer in self.layers.values() for digit in layer.values()]
        self.value = int("".join(map(str, digits)))


def test_rebuilt_worker_holds_every_part_of_nested_parameters(make_processes):
    sampler = make_processes(Layers(), CodedEnv, **FRAGMENTS)
    for params in (
        {"first": {"w": 9, "b": 2}, "second": {"w": 9, "b": 4}},
        {"first": {"w": 8}},
        {"second": {"w": 3}},
        {"first": {"w": 1}},
    ):
        sampler.obtain_samples(0, 4, params)
    with pytest.raises(mps.WorkerError, match="KeyError"):
        sampler.obtain_samples(0, 4, {"second": {"b": 7}, "third": {"w": 7}})
    os.kill(sampler.worker_pids[1], signal.SIGKILL)
    assert sampler.obtain_samples(0, 4).agent_infos["value"].tolist() == [1234] * 4


def test_rebuilt_worker_with_other_spaces_is_an_error(make_processes, tmp_path):
    edited = tmp_path / "edited"
    sampler = make_processes(
        CodedPolicy(), lambda: WideEnv() if edited.exists() else CodedEnv(), n_workers=1
    )
    edited.touch()
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(mps.WorkerError, match=r"rebuilt envs have .*4096.* had .*5"):
            sampler.obtain_samples(0, 9)
    edited.unlink()
    check_coded(sampler.obtain_samples(0, 9), whole=True)


def test_step_timeout_covers_a_worker_that_froze_between_calls(make_processes, caplog):
    sampler = make_processes(CodedPolicy(), CodedEnv, n_workers=1, step_timeout=1)
    sampler.obtain_samples(0, 9)
    psutil.Process(sampler.worker_pids[0]).suspend()
    check_coded(sampler.obtain_samples(0, 9, {"value": 1}))
    [warning] = warnings(caplog)
    assert "made no progress for 1 s" in warning
