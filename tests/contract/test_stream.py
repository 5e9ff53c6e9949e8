"""Streams, on every sampler."""

import itertools
import pickle
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.samplers.call_queue import CallQueue
from tests import games
from tests.contract.test_errors import Raises, healthy
from tests.contract.test_multi_agent import FRAGMENTS as GAME_FRAGMENTS
from tests.contract.test_multi_agent import GAMES, WHOLE
from tests.doubles import (
    STEP,
    CodedEnv,
    CodedPolicy,
    SwappableSums,
    WideEnv,
    check_coded,
    check_no_step_lost,
    check_sums,
)
from tests.failures.helpers import interrupt_main_thread, wait_until

FRAGMENTS = {"n_envs": 3, "worker_class": mps.FragmentWorker}


def read(stream, count):
    return list(itertools.islice(stream, count))


def read_until(stream, condition):
    batches = []
    while not condition(batches):
        batches.append(next(stream))
    return batches


def worker_of(batch):
    [worker] = set(batch.worker_ids.tolist())
    return worker


def values_of(batch):
    """The parameter that acted, and the version that the batch claims."""
    [value], [version] = set(batch.agent_infos["value"]), set(batch.policy_versions)
    return value, version


@pytest.mark.parametrize("kwargs", [FRAGMENTS, {"n_envs": 3}], ids=["fragments", "whole"])
def test_every_step_is_true_and_none_is_lost_from_call_to_stream_to_call(make_any, kwargs):
    sampler, whole = make_any(CodedPolicy(), WideEnv, **kwargs), kwargs is not FRAGMENTS
    batches = [sampler.obtain_samples(0, 12)]
    for size in 5, 60:  # the larger ones travel in shared memory
        with sampler.stream(size, {"value": sampler.agent_version + 1}) as stream:
            own = []
            while len(own) < 8 or {worker_of(batch) for batch in own} != {0, 1}:
                own.append(next(stream))
                sent = {"value": sampler.agent_version + 1}
                stream.update(sent)
                sent["value"] = -1
            rest = stream.drain()
            assert type(rest) is list and list(stream) == stream.drain() == []
        assert all(len(batch.rewards) >= size for batch in own + rest)
        for worker in 0, 1:
            seen = [values_of(batch) for batch in own + rest if worker_of(batch) == worker]
            assert seen == sorted(seen) and all(value == version for value, version in seen)
        batches += [*own, *rest, sampler.obtain_samples(0, 12)]
        assert values_of(batches[-1]) == (sampler.agent_version,) * 2
    for batch in batches:
        check_coded(batch, whole=whole)
    check_no_step_lost(batches)
    assert sampler.total_env_steps == sum(len(batch.rewards) for batch in batches)


def test_max_pending_bounds_the_steps_and_the_age_of_a_batch(make_any, sampler_class):
    sampler = make_any(CodedPolicy(), CodedEnv, **FRAGMENTS)
    ahead = 0 if sampler_class is mps.LocalSampler else 3
    with sampler.stream(6, max_pending=3) as stream:
        wait_until(lambda: stream.pending == 2 * ahead)
        stream.update({"value": 7})
        assert len(stream.drain()) == 2 * ahead
    assert sampler.call("steps_taken") == [2 * ahead] * 6

    with sampler.stream(6, max_pending=3) as stream:
        wait_until(lambda: stream.pending == 2 * ahead)
        stream.update({"value": 8})
        stream.update({"value": 9})
        batches = read_until(stream, lambda b: len({worker_of(x) for x in b[2 * ahead :]}) == 2)
    expected = [(7, 1)] * (2 * ahead) + [(9, 3)] * (len(batches) - 2 * ahead)
    assert list(map(values_of, batches)) == expected


def test_other_calls_are_refused_and_leaving_abandons_the_episodes(make_any):
    sampler = make_any(CodedPolicy(), lambda: CodedEnv(999, 999), **FRAGMENTS)
    with sampler.stream(6) as stream:
        read(stream, 3)
        for call in (
            lambda: sampler.obtain_samples(0, 6, {"value": 1}),
            lambda: sampler.obtain_episodes(1),
            lambda: sampler.obtain_exact_episodes(1),
            lambda: sampler.submit(6),
            lambda: sampler.stream(6),
            lambda: sampler.call("task"),
            lambda: setattr(sampler, "reset_options", {}),
            lambda: pickle.dumps(sampler),
        ):
            with pytest.raises(mps.SamplerError, match="A stream is open"):
                call()
        check_coded(next(stream))
    assert list(stream) == [] and (sampler.total_env_steps, sampler.agent_version) == (24, 0)
    with pytest.raises(mps.SamplerError, match="stream has ended"):
        stream.update({"value": 1})
    assert not sampler.obtain_samples(0, 6).start_steps.any()

    next(sampler.stream(6))  # and dropped
    assert not sampler.obtain_samples(0, 6).start_steps.any()
    stream = sampler.stream(6)
    sampler.close()
    stream.close()
    assert list(stream) == []


def test_errors_reach_the_reader_once_and_the_sampler_goes_on(make_any, tmp_path):
    switch = tmp_path / "switch"
    sampler = make_any(CodedPolicy(), [healthy, lambda: Raises(switch)], **FRAGMENTS)
    with sampler.stream(6, {"value": 1}) as stream:
        batches = read(stream, 4)
        switch.touch()
        with pytest.raises(mps.WorkerError, match=r"worker 1, env [012], .*in step: .*boom"):
            batches.extend(stream)
        assert list(stream) == stream.drain() == []
    check_no_step_lost(batches)
    assert sampler.total_env_steps == 6 * len(batches)
    switch.unlink()
    batch = sampler.obtain_samples(0, 12)
    check_coded(batch)
    assert values_of(batch) == (1, 1) and not batch.start_steps.any()

    # A bad update is undone, and the good one just before it is not.
    with sampler.stream(6) as stream, pytest.raises(mps.WorkerError, match="KeyError"):
        stream.update({"value": 2})
        stream.update({"typo": 3})
        list(stream)
    assert values_of(sampler.obtain_samples(0, 12)) == (2, 2) and sampler.restarts == 0


@pytest.mark.parametrize("ending", ["drain", "close"])
def test_bad_update_that_no_worker_tried_fails_only_the_next_call(make_local, ending):
    sampler = make_local(CodedPolicy(), CodedEnv, **FRAGMENTS)
    stream = sampler.stream(6, {"value": 1})
    next(stream)
    stream.update({"typo": 2})
    getattr(stream, ending)()
    with pytest.raises(mps.WorkerError, match="KeyError"):
        sampler.obtain_samples(0, 6)
    assert values_of(sampler.obtain_samples(0, 6)) == (1, 1)


def test_worker_that_keeps_raising_is_retired_and_the_stream_goes_on(make_local, tmp_path):
    envs = [lambda: Raises(tmp_path), healthy]
    sampler = make_local(CodedPolicy(), envs, on_error="restart", max_restarts=1)
    with sampler.stream(5) as stream:
        batches = read(stream, 4) + stream.drain()
    assert list(map(worker_of, batches)) == [1] * 4
    check_no_step_lost([*batches, sampler.obtain_samples(0, 5)])
    with pytest.raises(mps.WorkerError, match="worker 0 is retired"):
        sampler.obtain_exact_episodes(1)


def test_recurrent_state_follows_its_episode(make_any):
    sampler = make_any(SwappableSums(), CodedEnv, **FRAGMENTS)
    with sampler.stream(6) as stream:
        batches = []
        for value in range(12):
            batches.append(next(stream))
            stream.update({"value": value})
        batches += stream.drain()
    check_sums([*batches, sampler.obtain_samples(0, 12)])
    for batch in batches:
        assert (batch.initial_states["state"][:, 0] == batch.start_steps).all()


@pytest.mark.parametrize(
    ("game", "kwargs"), [("come and go", GAME_FRAGMENTS), ("tic-tac-toe", WHOLE)]
)
def test_games_agree_with_a_plain_loop(make_any, game, kwargs):
    env, agents = GAMES[game]
    sampler = make_any(agents(), games.keeping_seeds(env), **kwargs)
    with sampler.stream(14) as stream:
        batches = read(stream, 6) + stream.drain()
    assert all(batch.env_steps >= 14 for batch in batches)
    assert games.replay(env, batches, sampler.call(seeds_of)) == sampler.total_env_steps


def seeds_of(env):
    return vars(env).get("seeds")


class ReportsRaw(WideEnv):
    def step(self, action):
        before = self.observe(0)[STEP]
        *result, info = super().step(action)
        return *result, {**info, "raw": before}


@pytest.mark.parametrize("kwargs", [FRAGMENTS, {"n_envs": 3}], ids=["fragments", "whole"])
def test_filter_learns_from_what_is_read_and_is_known_for_each_batch(make_any, kwargs):
    sampler = make_any(CodedPolicy(), ReportsRaw, observation_filter=mps.MeanStdFilter(), **kwargs)
    raw = []

    def check(batch):
        raw.extend(batch.env_infos["raw"])
        unfiltered = np.outer(batch.env_infos["raw"], np.ones(4096))
        expected = stream.observation_filter_of(batch)(unfiltered)
        assert np.allclose(batch.observations[:, STEP], expected[:, STEP])

    with sampler.stream(90, max_pending=8) as stream:
        for _ in range(12):
            check(first := next(stream))
        for batch in stream.drain():
            check(batch)
        with pytest.raises(ValueError, match="returned last"):
            stream.observation_filter_of(first)
    assert sampler.observation_filter.count == len(raw) == sampler.total_env_steps
    assert sampler.observation_filter.mean[STEP] == pytest.approx(np.mean(raw))


def test_local_workers_take_turns_and_repeat(make_local):
    def run():
        with make_local(CodedPolicy(), CodedEnv, n_workers=3, **FRAGMENTS).stream(6) as stream:
            return read(stream, 9)

    first, second = run(), run()
    assert list(map(worker_of, first)) == [0, 1, 2] * 3
    assert [b.actions.tolist() for b in first] == [b.actions.tolist() for b in second]


def test_slow_reader_starves_no_worker(make_processes):
    sampler = make_processes(CodedPolicy(), CodedEnv, n_workers=3, **FRAGMENTS)
    with sampler.stream(6, max_pending=1) as stream:
        counts = Counter()
        for _ in range(12):
            wait_until(lambda: stream.pending == 3)
            counts[worker_of(next(stream))] += 1
    assert counts == {0: 4, 1: 4, 2: 4}


def test_ctrl_c_while_waiting_for_a_batch(make_any):
    sampler = make_any(CodedPolicy(), lambda: CodedEnv(10**9, 10**9))
    timer = threading.Timer(0.2, interrupt_main_thread)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), sampler.stream(5, {"value": 1}) as stream:
            timer.start()
            next(stream)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    batch = sampler.obtain_samples(0, 20, None, CodedEnv)
    check_coded(batch, whole=True)
    assert values_of(batch) == (1, 1) and sampler.total_env_steps == len(batch.rewards)


def test_interrupt_while_opening_leaves_no_stream_open(make_local, monkeypatch):
    def interrupted(*args, **kwargs):
        open_stream(*args, **kwargs)
        raise KeyboardInterrupt

    sampler, open_stream = make_local(CodedPolicy(), CodedEnv), CallQueue.open_stream
    monkeypatch.setattr(CallQueue, "open_stream", interrupted)
    try:
        sampler.stream(5)
    except KeyboardInterrupt:  # while the traceback keeps every frame alive
        check_coded(sampler.obtain_samples(0, 5))
    assert sampler.total_env_steps >= 5


def test_bad_arguments_open_nothing(make_local):
    sampler = make_local(CodedPolicy(), CodedEnv, **FRAGMENTS)
    with pytest.raises(ValueError, match="max_pending"):
        sampler.stream(6, max_pending=0)
    with pytest.raises(ValueError, match="max_batch_bytes"):
        sampler.stream(10**15, {"value": 1})
    with sampler.stream(6) as stream:
        with pytest.raises(ValueError, match="one item for each of the 2 workers"):
            stream.update([{"value": 1}])
        assert values_of(next(stream)) == (0, 0)


def test_closing_the_sampler_is_an_error_for_the_reader_of_a_paused_stream(make_any):
    sampler = make_any(CodedPolicy(), CodedEnv, **FRAGMENTS)
    with sampler.stream(6, max_pending=1) as stream:
        next(stream)
        wait_until(lambda: stream.pending == 2 or isinstance(sampler, mps.LocalSampler))
        sampler.close()
        with pytest.raises(mps.SamplerError, match="closed"):
            stream.drain()


@pytest.mark.parametrize("update", [({"typo": 1}, None), (None, mps.SetAttrUpdate(typo=1))])
def test_an_untried_bad_update_is_not_pickled(make_local, update):
    sampler = make_local(CodedPolicy(), CodedEnv)
    with sampler.stream(4, {"value": 5}) as stream:
        read(stream, 2)
        stream.update(*update)
    with pytest.raises(mps.WorkerError, match=r"undone|before any update"):
        pickle.dumps(sampler)
    with pickle.loads(pickle.dumps(sampler)) as loaded:
        assert values_of(loaded.obtain_samples(0, 4)) == (5, 1)
