"""What the caller has changed in its envs outlives their worker, or else the caller is told."""

import itertools
import os
import pickle
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

import mpsampler as mps
from mpsampler.pool import call_log
from tests.doubles import STEP, CodedEnv, zero_policy
from tests.failures.helpers import alive, keeper_of, start_script, wait_until


class Simulator:
    """Like one in C++, it does not show its state."""

    def __reduce__(self):
        raise TypeError("cannot pickle")


class Levels(CodedEnv):
    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, opaque=False):
        super().__init__()
        self.config, self.looks = {"level": 1}, 0
        self.simulator = Simulator() if opaque else None

    def reset(self, **kwargs):
        self.place = 0
        return super().reset(**kwargs)

    def level(self):
        return self.config["level"]

    def set_level(self, level):
        self.config["level"] = level

    def next_level(self):
        self.config["level"] += 1
        return self.config["level"]

    def save(self, path):
        with open(path, "a") as file:
            file.write("x")

    def tell_simulator(self):
        pass

    def render(self):
        self.looks += 1
        return f"at {self.place}"


@pytest.fixture(params=["sampler", "vector env"])
def make(request, closing, make_processes):
    """Two envs in one worker, with a function that steps them."""

    def make(env=Levels, **options):
        if request.param == "sampler":
            sampler = make_processes(zero_policy, env, n_workers=1, n_envs=2, **options)
            return sampler, lambda: sampler.obtain_samples(0, 2)
        envs = closing(mps.MultiprocessingVectorEnv([env] * 2, n_workers=1, **options))
        envs.reset()
        return envs, lambda: envs.step(np.zeros(2, int))

    return make


def kill(envs):
    worker = psutil.Process(envs.worker_pids[0])
    worker.kill()
    wait_until(lambda: not alive([worker]))


def test_changes_are_made_again_in_order_and_reads_are_not(make, tmp_path):
    envs, step = make()
    step()
    for name, *arguments in [
        ("set_level", 1),
        ("next_level",),
        ("set_level", 5),
        ("set_level", 1),
        ("next_level",),
        ("save", tmp_path / "saved"),
        ("next_level",),
        *[("level",), ("render",)] * 20,
    ]:
        envs.call(name, *arguments)
    for _ in range(2):
        kill(envs)
        step()
        assert list(envs.call("level")) == [3, 3] and list(envs.call("looks")) == [0, 0]
    assert (tmp_path / "saved").read_text() == "xx"


@pytest.mark.parametrize("steps_first", [True, False])
def test_a_rebuilt_env_is_reset_before_a_call_reaches_it(make, steps_first):
    envs, step = make(lambda: gym.wrappers.OrderEnforcing(Levels()))
    step()
    kill(envs)
    if steps_first:
        step()
    assert list(envs.call("render")) == ["at 0"] * 2


def test_a_change_that_cannot_be_seen_is_an_error_once(make):
    envs, step = make(lambda: Levels(opaque=True))
    envs.call("level"), envs.call("set_level", 4)
    kill(envs)
    step()
    envs.call("tell_simulator")
    kill(envs)
    with pytest.raises(mps.WorkerError, match="tell_simulator may have changed"):
        step()
    step()
    assert list(envs.call("level")) == [4, 4]


def test_reading_an_attribute_that_is_none_is_no_hidden_change(make):
    envs, step = make(lambda: Levels(opaque=True))
    assert list(envs.call("render_mode")) == [None, None]
    assert list(envs.call("get_wrapper_attr", "render_mode")) == [None, None]
    kill(envs)
    step()
    assert list(envs.call("level")) == [1, 1]


def test_changes_past_the_limit_are_let_go_and_are_an_error(make, monkeypatch):
    monkeypatch.setattr(call_log, "_MOST_BYTES", 20_000)
    envs, step = make()
    for _ in range(30):
        envs.call("next_level")
    kill(envs)
    with pytest.raises(mps.WorkerError, match=r"next_level.*outgrew"):
        step()


def test_an_attribute_is_kept_once_however_often_and_in_however_many_envs_it_is_set(closing):
    envs = closing(mps.MultiprocessingVectorEnv([Levels] * 16, n_workers=2))
    for value in range(30):
        envs.set_attr("table", np.full(1 << 20, value, np.uint8))
    kept = {call.request for own in envs._workers.pool._records for call, _ in own.calls._entries}
    assert sum(payload.nbytes for payload in kept) < 1.1 * (1 << 20)
    kill(envs)
    assert [table[0] for table in envs.get_attr("table")] == [29] * 16


def test_new_envs_do_not_get_the_changes_of_those_that_they_replace(make_processes):
    sampler = make_processes(zero_policy, Levels, n_workers=1)
    sampler.call("set_level", 7)
    sampler.obtain_samples(0, 1, None, Levels)
    sampler.call("next_level")
    sampler.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=3))
    kill(sampler)
    assert sampler.call("level") == [2] and sampler.call("task") == [3]


class Slow(CodedEnv):
    def __init__(self):
        super().__init__(1, 1)

    def reset(self, **kwargs):
        time.sleep(1)
        return super().reset(**kwargs)

    def step(self, action):
        time.sleep(1)
        return super().step(action)


def test_a_step_and_its_reset_each_have_the_time_out(closing, make_processes):
    options = {"n_workers": 1, "step_timeout": 1.9}
    envs = closing(mps.MultiprocessingVectorEnv([Slow], autoreset_mode="SameStep", **options))
    envs.reset()
    envs.step_async(np.zeros(1, int))
    sampler = make_processes(zero_policy, Slow, worker_class=mps.FragmentWorker, **options)
    sampler.obtain_samples(0, 2)
    envs.step_wait(), envs.step(np.zeros(1, int))
    assert envs.restarts == sampler.restarts == 0


def test_time_for_which_the_whole_job_was_suspended_does_not_count():
    script = start_script("""
        import mpsampler as mps
        from tests.failures.test_rebuilt_envs import Slow
        envs = mps.MultiprocessingVectorEnv([Slow], step_timeout=2.5)
        envs.reset_async()
        print("started")
        envs.reset_wait()
        print(envs.restarts)
    """)
    assert script.stdout.readline() == "started\n"
    time.sleep(0.2)
    job = [parent := psutil.Process(script.pid), *parent.children(recursive=True)]
    for process in job:
        process.suspend()
    time.sleep(3)
    for process in job:
        process.resume()
        time.sleep(0.05)
    assert script.communicate() == ("0\n", "")


def test_close_from_another_thread_wakes_the_caller_and_reaps_the_workers(make, tmp_path):
    class Stuck(CodedEnv):
        def step(self, action):
            (tmp_path / "stuck").touch()
            time.sleep(600)

    def close():
        wait_until((tmp_path / "stuck").exists)
        envs.close()

    envs, step = make(Stuck)
    worker = psutil.Process(envs.worker_pids[0])
    family, thread = [worker, keeper_of(worker)], threading.Thread(target=close)
    thread.start()
    with pytest.raises(mps.SamplerError, match="is closed"):
        step()
    thread.join()
    assert not any(process.is_running() for process in family)


def test_workers_are_rebuilt_after_the_death_of_the_process_that_they_fork_from(make, monkeypatch):
    monkeypatch.setenv("SET_FOR_THIS_TEST", "1")
    envs, step = make()
    worker = psutil.Process(envs.worker_pids[0])
    os.kill(worker.parent().ppid(), signal.SIGKILL)
    wait_until(lambda: not alive([worker]))
    step(), step()
    assert envs.restarts == 1


def test_a_call_after_a_restart_leaves_the_new_episodes_alone(closing):
    envs = closing(mps.MultiprocessingVectorEnv([lambda: CodedEnv(99, 99)]))
    envs.reset()
    envs.set_attr("task", 2)
    kill(envs)
    steps = [envs.step(np.zeros(1, int))[0][0, STEP] for _ in range(4)]
    assert psutil.pid_exists(envs.worker_pids[0]) and envs.get_attr("task") == (2,)
    assert [*steps, envs.step(np.zeros(1, int))[0][0, STEP]] == [0, 0, 1, 2, 3]


class Unruly(Levels):
    def note_progress(self, steps):
        self.config["level"] = 1 + steps // 10

    def slow_next_level(self):
        time.sleep(0.3)
        self.next_level()

    def seed(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.draws = [*getattr(self, "draws", []), self.np_random.random()]
        return result

    def set_level_and_raise(self):
        self.set_level(9)
        raise KeyError


def test_a_call_that_has_long_changed_nothing_is_still_watched(make):
    envs, _ = make(Unruly)
    for steps in range(12):
        envs.call("note_progress", steps)
    kill(envs)
    assert list(envs.call("level")) == [2, 2]


def test_each_repeated_call_has_the_time_out(closing):
    envs = closing(mps.MultiprocessingVectorEnv([Unruly], step_timeout=1))
    for _ in range(6):
        envs.call("slow_next_level")
    kill(envs)
    assert envs.call("level") == (7,) and envs.restarts == 1


def test_a_repeated_seed_does_not_repeat_episodes(make):
    def draws():
        for _ in range(12):
            step()
        return set(envs.call("draws")[0])

    envs, step = make(Unruly)
    envs.call("seed", 5)
    before = draws()
    kill(envs)
    assert not before & draws()


def test_a_call_that_raised_after_a_change_is_an_error_once(make):
    envs, step = make(Unruly)
    with pytest.raises(KeyError):
        envs.call("set_level_and_raise")
    kill(envs)
    with pytest.raises(mps.WorkerError, match="set_level_and_raise may have changed"):
        step()


def test_attributes_outlast_the_limit_on_other_changes(closing, monkeypatch):
    monkeypatch.setattr(call_log, "_MOST_BYTES", 20_000)
    envs = closing(mps.MultiprocessingVectorEnv([Levels]))
    envs.set_attr("task", 7)
    for _ in range(30):
        envs.call("next_level")
    kill(envs)
    with pytest.raises(mps.WorkerError, match="outgrew"):
        envs.call("task")
    assert envs.call("task") == (7,)


def test_a_worker_that_rejoins_inference_out_of_phase_is_still_timed(make_processes, tmp_path):
    class Hangs(CodedEnv):
        """In each of two incarnations, the second half of the envs does."""

        made = itertools.count()

        def __init__(self):
            super().__init__()
            self.row = next(self.made)

        def step(self, action):
            if self.row == 1 and self.steps_taken == 2 and len(os.listdir(tmp_path)) < 2:
                (tmp_path / str(os.getpid())).touch()
                time.sleep(600)
            return super().step(action)

    options = {"n_workers": 1, "n_envs": 2, "worker_class": mps.FragmentWorker}
    sampler = make_processes(zero_policy, Hangs, inference="parent", step_timeout=1, **options)
    assert len(sampler.obtain_samples(0, 20).rewards) == 20 and sampler.restarts == 2


class Mapped(Unruly):
    def set_task(self, task):
        self.task = task

    def draw_map(self):
        self.config["level"] = self.config["level"] * 10 + self.task

    def interrupt_caller(self, pid, flag, *, raises):
        self.next_level()
        if not flag.exists():
            flag.touch()
            os.kill(pid, signal.SIGINT)
            time.sleep(0.3)
        if raises:
            raise ValueError


def test_a_repeated_call_sees_the_updates_that_it_first_saw(make_processes, closing):
    def draw_maps(sampler, *tasks):
        for task in tasks:
            sampler.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=task))
            sampler.call("draw_map")
        sampler.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=9))

    sampler = make_processes(zero_policy, Mapped, n_workers=1)
    draw_maps(sampler, 2, 3)
    kill(sampler)
    assert sampler.call("level") == [123] and sampler.call("task") == [9]
    copy = closing(pickle.loads(pickle.dumps(sampler)))
    draw_maps(copy, 4)
    kill(copy)
    assert copy.call("level") == [1234] and copy.call("task") == [9]


def test_updates_that_calls_have_seen_count_towards_the_limit(make_local, monkeypatch):
    monkeypatch.setattr(call_log, "_MOST_BYTES", 100_000)
    sampler = make_local(zero_policy, Levels, n_workers=1)
    for _ in range(20):
        sampler.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=bytes(30_000).decode()))
        sampler.call("next_level")
    with pytest.warns(UserWarning, match="will lack what the call of next_level"):
        assert len(pickle.dumps(sampler)) < 200_000


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send SIGINT")
@pytest.mark.parametrize("raises", [False, True])
def test_a_call_whose_caller_was_interrupted_is_not_forgotten(make_processes, tmp_path, raises):
    sampler = make_processes(zero_policy, Mapped, n_workers=1)
    with pytest.raises(KeyboardInterrupt):
        sampler.call("interrupt_caller", os.getpid(), tmp_path / "sent", raises=raises)
    assert sampler.call("level") == [2]
    kill(sampler)
    if raises:
        with pytest.raises(mps.WorkerError, match="raised on the way"):
            sampler.call("level")
    assert sampler.call("level") == [1 if raises else 2]


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send SIGINT")
def test_a_sampler_pickled_right_after_an_interrupted_call_has_it(
    make_processes, closing, tmp_path
):
    sampler = make_processes(zero_policy, Mapped, n_workers=1)
    with pytest.raises(KeyboardInterrupt):
        sampler.call("interrupt_caller", os.getpid(), tmp_path / "sent", raises=False)
    copy = closing(pickle.loads(pickle.dumps(sampler)))
    assert copy.call("level") == sampler.call("level") == [2]


def test_env_updates_that_an_old_format_stored_out_of_order_are_made_once(make_local, closing):
    sampler = make_local(zero_policy, Mapped, n_workers=2)
    sampler.obtain_samples(0, 1, None, [None, Mapped])
    sampler.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=1))
    state = sampler.__getstate__()
    # Versions 1 and 2 numbered all that the first worker held before the rest.
    first, *rest = state["recipes"][1]["envs"]
    state["recipes"][1]["envs"] = [(len(state["payloads"]), *first[1:]), *rest]
    state["payloads"].append(state["payloads"][first[0]])
    copy = object.__new__(type(sampler))
    copy.__setstate__(state | {"format_version": 2})
    closing(copy).call("next_level")
    copy.obtain_samples(0, 1, None, mps.SetAttrUpdate(task=2))
    assert copy.call("level") == [2, 2] and copy.call("task") == [2, 2]


def test_no_call_is_repeated_before_there_are_envs(make_local, closing):
    sampler = make_local(zero_policy, mps.SetTaskUpdate(Mapped, 1), n_workers=1)
    sampler._call(("set_level", (5,), {}), "level", sets=True)  # as a trainer sets statistics
    sampler.obtain_samples(0, 1, None, mps.SetTaskUpdate(Mapped, 2))
    copy = closing(pickle.loads(pickle.dumps(sampler)))
    assert copy.call("level") == [5] and copy.call("task") == [2]
