"""One of several envs that wait side by side raises or hangs, or the caller gives up."""

import _thread
import asyncio
import functools
import threading
from pathlib import Path

import numpy as np
import pytest

import mpsampler as mps
from tests.concurrent.doubles import AsyncScripted, Scripted
from tests.doubles import CodedPolicy, check_coded, zero_policy
from tests.failures.helpers import wait_until

ONE_WORKER = {"n_workers": 1, "n_envs": 3, "concurrent_envs": True}
TIMEOUT = 2  # a busy machine must not make a healthy step outlast it


@pytest.fixture(params=[Scripted, AsyncScripted])
def env(request):
    return request.param


def scripts(env, length=3, **needs):
    folder = Path.cwd()  # a Ray actor has another
    return [functools.partial(env, name, needs.get(name, ()), length, folder) for name in "abc"]


def once_there_is(file, function):
    def wait_and_call():
        wait_until(Path(file).exists)
        function()

    thread = threading.Thread(target=wait_and_call)
    thread.start()
    return thread


def closed():
    return sorted(path.name[0] for path in Path().glob("*-closed"))


@pytest.mark.parametrize(
    ("move", "error", "words"),
    [
        (2, KeyError("no tool"), r"env 1, episode \d, step 1, in step: KeyError: 'no tool'"),
        (0, SystemExit(3), r"env 1, episode \d, step 0, in reset: SystemExit: 3"),
    ],
)
def test_an_error_names_its_env_and_waits_for_no_other(make_local, env, move, error, words):
    envs = scripts(env, a={0: ["go"]}, b={move: error})
    sampler = make_local(CodedPolicy(), [envs], **ONE_WORKER)
    with pytest.raises(mps.WorkerError, match=words) as caught:
        sampler.obtain_episodes(3)
    assert "in pauses" in str(caught.value)
    Path("go").touch()
    check_coded(sampler.obtain_episodes(3), whole=True)


def test_a_cancellation_inside_an_env_is_its_error(make_local):
    envs = scripts(AsyncScripted, c={1: asyncio.CancelledError()})
    sampler = make_local(zero_policy, [envs], **ONE_WORKER)
    with pytest.raises(mps.WorkerError, match=r"env 2, .*in step: .*cancelled"):
        sampler.obtain_episodes(3)


def test_one_env_times_out_while_the_others_go_on(make_processes, env):
    envs = scripts(env, 10**9, b={2: ["never"]})
    options = {"step_timeout": TIMEOUT, "max_restarts": 0, **ONE_WORKER}
    sampler = make_processes(zero_policy, [envs], **options)
    words = r"worker 0, env 1, episode \d, step 1, in step: made no progress for 2 s \(step_t"
    with pytest.raises(mps.WorkerError, match=words) as caught:
        sampler.obtain_episodes(3)
    assert "in wait_for_files" in str(caught.value) and closed() == [*"abc"]


def test_a_worker_with_a_hung_env_is_rebuilt(make_processes, env, caplog):
    envs = scripts(env, b={2: ["a-closed"]})
    sampler = make_processes(CodedPolicy(), [envs], step_timeout=TIMEOUT, **ONE_WORKER)
    check_coded(sampler.obtain_episodes(3), whole=True)
    assert "Restarting: worker 0, env 1" in caplog.text


@pytest.mark.parametrize(
    ("need", "words"),
    [
        ({0: KeyError("no tool")}, "step 0, in reset: KeyError"),
        ({3: KeyError("no tool")}, "step 2, in step: KeyError"),
        ({2: ["a-closed"]}, "step 1, in step: made no progress"),
    ],
)
def test_a_skipped_episode_costs_the_others_nothing(make_processes, env, need, words):
    options = {"step_timeout": TIMEOUT if 2 in need else None, **ONE_WORKER}
    sampler = make_processes(CodedPolicy(), [scripts(env, b=need)], **options)
    batch = sampler.obtain_episodes(3, errors="skip")
    check_coded(batch, whole=True)
    assert batch.episode_indices.tolist() == [0, 2] and list(batch.failures) == [1]
    assert "env 1" in str(batch.failures[1]) and words in str(batch.failures[1])
    assert not Path("a-4").exists()  # it was not played again
    batch = sampler.obtain_episodes(3, errors="skip")
    check_coded(batch, whole=True)
    assert {0, 2} <= set(batch.episode_indices)


@pytest.mark.parametrize("inference", ["workers", "parent"])
def test_a_filter_learns_nothing_from_a_skipped_episode(make_local, env, inference):
    options = {"observation_filter": mps.MeanStdFilter(), "inference": inference, **ONE_WORKER}
    sampler = make_local(zero_policy, [scripts(env, b={3: KeyError("no tool")})], **options)
    batch = sampler.obtain_episodes(6, errors="skip", update_filter=True)
    raw, learnt = batch.observations, sampler.observation_filter  # a new filter changes no value
    assert len(batch.failures) == 1 and learnt.count == len(raw) == 15
    np.testing.assert_allclose(learnt.mean, raw.mean(0, np.float64))
    np.testing.assert_allclose(learnt.std, raw.std(0, np.float64))


@pytest.mark.parametrize("move", [0, 2])
def test_every_episode_may_be_skipped(make_local, env, move):
    envs = scripts(env, **{name: {move: KeyError(name)} for name in "abc"})
    batch = make_local(CodedPolicy(), [envs], **ONE_WORKER).obtain_episodes(3, errors="skip")
    assert sorted(batch.failures) == [0, 1, 2] and len(batch.rewards) == 0


def test_an_interrupt_does_not_wait_for_the_step(make_any, env):
    sampler = make_any(CodedPolicy(), [scripts(env, b={2: ["go"]})], **ONE_WORKER)
    thread = once_there_is("b-2", _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        sampler.obtain_episodes(3)
    thread.join()
    if env is Scripted:  # a coroutine is cancelled
        Path("go").touch()
    pids = sampler.worker_pids
    check_coded(sampler.obtain_episodes(3), whole=True)
    assert sampler.worker_pids == pids


def test_after_an_interrupt_a_thread_that_hangs_costs_its_worker(make_processes, monkeypatch):
    monkeypatch.setattr("mpsampler.pool.pool._CANCEL_SECONDS", 0.3)
    sampler = make_processes(CodedPolicy(), [scripts(Scripted, b={4: ["never"]})], **ONE_WORKER)
    sampler.obtain_episodes(3)
    thread, pids = once_there_is("b-4", _thread.interrupt_main), sampler.worker_pids
    with pytest.raises(KeyboardInterrupt):
        sampler.obtain_episodes(3)
    thread.join()
    check_coded(sampler.obtain_episodes(3), whole=True)
    assert sampler.worker_pids != pids


@pytest.mark.parametrize("kind", [mps.LocalSampler, mps.MultiprocessingSampler])
def test_close_ends_a_call_and_closes_even_an_env_that_hangs(kind, env):
    sampler = kind(zero_policy, [scripts(env, b={2: ["go"]})], **ONE_WORKER)
    thread = once_there_is("b-2", sampler.close)
    with pytest.raises(mps.SamplerError, match="closed"):
        sampler.obtain_episodes(3)
    thread.join()
    assert closed() == [*"abc"] and not Path("b-3").exists()
    Path("go").touch()


def test_a_vector_envs_error_names_its_env_and_no_stale_step_follows(closing, env):
    envs = scripts(env, 9, a={2: ValueError("no tool")})
    vector = closing(mps.MultiprocessingVectorEnv(envs, n_workers=1, concurrent_envs=True))
    vector.reset(seed=0)
    vector.step(np.full(3, 1))
    with pytest.raises(ValueError, match="env 0, in step: ValueError: no tool"):
        vector.step(np.full(3, 2))
    assert vector.step(np.full(3, 3))[3].all()
    assert vector.step(np.full(3, 4))[0][:, 2:4].tolist() == [[0, -1]] * 3
    assert vector.step(np.full(3, 5))[0][:, 2:4].tolist() == [[1, 5]] * 3


def test_a_vector_env_survives_a_hung_env(closing, env, caplog):
    envs = scripts(env, 9, c={1: ["never"]})
    options = {"n_workers": 1, "concurrent_envs": True, "step_timeout": TIMEOUT}
    vector = closing(mps.MultiprocessingVectorEnv(envs, **options))
    vector.reset(seed=0)
    *_, truncations, infos = vector.step(np.zeros(3, int))
    assert truncations.all() and infos["worker_restarted"].all()
    assert "env 2, in step: made no progress" in caplog.text
