"""Each capability's workload runs from end to end, on a tiny layout."""

import os
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.bench.harness.process import BenchProcess, shared_launchers
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.workloads.envs import SleepingEnv
from mpsampler.bench.workloads.policies import FixedActions, numpy_mlp, torch_policy
from mpsampler.bench.workloads.sampling import Learning, Streaming
from mpsampler.bench.workloads.selection import WORKLOADS, select
from mpsampler.bench.workloads.vector_env import Receiving, Stepping
from mpsampler.bench.workloads.workload import PARENT, VECTOR_ENV

from .doubles import LoggingEnv


@pytest.fixture(scope="module", autouse=True)
def _one_launcher():
    with shared_launchers():
        yield


def run(name, *, workers=1, envs=2, steps=64, policy=None, env=None, only=None):
    workload = WORKLOADS[name].laid_out(workers, envs)
    # Importing torch in every process would take most of this suite's time.
    policy = policy or (numpy_mlp if "torch" in workload.needs else workload.task.policy)
    task = replace(workload.task, steps=steps, policy=policy, env=env or workload.task.env)
    chosen = [each for each in workload.contenders(task) if only is None or each.name in only]
    workload = replace(workload, task=task, contenders=lambda _: chosen, needs=())
    result = workload.run(rounds=1, seconds=0.01)
    assert all(row.rates[0] > 0 for row in result.rows)
    return {row.name: row for row in result.rows}, {f.name: f.median for f in result.figures}


@pytest.mark.slow
def test_envpool_inside_workers_is_set_against_envpool_with_as_many_threads():
    workload = WORKLOADS["vector-cheetah"].laid_out(1, 2)
    task = replace(workload.task, steps=16, policy=numpy_mlp)
    reference, ours, *_ = workload.contenders(task)
    two = replace(workload, task=task, contenders=lambda task: [reference, ours], needs=())
    envpool, fragments = two.run(rounds=1, seconds=0.01).rows
    assert "pool_threads=1" in envpool.configuration
    assert (fragments.ratio.unit, fragments.ratio.at_least) == ("EnvPool (threads=1)", 1.05)


def test_stream_counts_no_step_from_outside_its_window(tmp_path):
    log = tmp_path / "log"
    task = Task(partial(LoggingEnv, log), numpy_mlp, workers=2, envs_per_worker=2, steps=8)
    runner = Streaming(task, sampler_class=mps.LocalSampler)
    for _ in range(2):
        log.write_bytes(b"")
        window = runner.window(time.perf_counter(), 0.02)
        assert 16 <= window.steps == 8 * window.calls <= log.stat().st_size
        assert window.seconds >= 0.02


@pytest.mark.parametrize(
    ("name", "ours", "reference"),
    [
        pytest.param(
            "vector-env-cartpole", VECTOR_ENV, "gymnasium SyncVectorEnv", marks=pytest.mark.slow
        ),
        ("first-ready", "recv and send", "step"),
        ("parent-overlap", 'inference="parent"', "sequential"),
    ],
)
def test_way_in_is_set_against_its_reference(name, ours, reference):
    rows, _ = run(name, workers=2, steps=8, only=(ours, reference))
    assert rows[ours].ratio.unit == reference


def test_sequential_loops_and_the_parent_wait_equally_long_for_all_actions():
    workload = WORKLOADS["parent-overlap"].laid_out(4, 2)
    sequential, parent = (each.builds[0].args[0] for each in workload.contenders(workload.task))
    step_seconds = workload.task.env.args[0]
    assert 2 * sequential.policy.args[0] == 8 * parent.policy.args[0] == 2 * step_seconds


@pytest.mark.slow
def test_large_model_is_counted_once_in_the_parent():
    policy = partial(torch_policy, "LargeModel", width=5000)
    _, figures = run("parent-memory", steps=2, policy=policy, only=['inference="parent"'])
    (models,) = figures.values()
    assert 1 < models < 2


@pytest.mark.slow
def test_actor_critic_policy_has_the_weights_of_the_limit():
    task = WORKLOADS["actor-critic"].task
    ours = torch_policy("actor_critic_policy", *task.spaces(), critic=False)
    weights = np.concatenate([value.numpy().ravel() for value in ours.state_dict().values()])
    assert np.array_equal(weights, task.make_policy().get_param_values())


@pytest.mark.slow
def test_large_update_stays_off_the_queues():
    rows, figures = run("large-update")
    assert list(rows) == ["100 MB to 1 worker", "100 MB to 2 workers", "None", "None after 100 MB"]
    assert max(figures.values()) < 100_000


def test_overlap_gives_each_loop_its_own_gain():
    rows, figures = run("overlap")
    assert figures == {name: row.series["gain"][0] for name, row in rows.items()}
    assert all(0 < gain <= 2 for gain in figures.values())


@pytest.mark.parametrize(("overlap", "gain"), [(True, 2), (False, 2 / 4)])
def test_gain_of_overlapping_is_not_swollen_by_sampling_that_is_slow_after_a_pause(
    monkeypatch, overlap, gain
):
    """A call takes 1 s, or 3 s after a pause, so that ``submit`` has 4 times the other's rate."""
    clock = SimpleNamespace(now=0.0, busy_until=0.0)

    def sample():
        clock.busy_until = clock.now + (1 if clock.now == clock.busy_until else 3)
        return SimpleNamespace(result=finish)

    def finish():
        clock.now = max(clock.now, clock.busy_until)
        return batch

    task = Task(SleepingEnv, numpy_mlp, workers=1, envs_per_worker=1, steps=1)
    runner = Learning(task, overlap=overlap)
    with runner._sampler as real:
        batch = real.obtain_samples(0, 1)
    runner._sampler = SimpleNamespace(
        submit=lambda *_: sample(), obtain_samples=lambda *_: sample().result(), stats=real.stats
    )
    fake = SimpleNamespace(
        perf_counter=lambda: clock.now,
        process_time=lambda: 0.0,
        sleep=lambda seconds: setattr(clock, "now", clock.now + seconds),
    )
    monkeypatch.setattr("mpsampler.bench.workloads.sampling.time", fake)
    monkeypatch.setattr("mpsampler.bench.harness.runner.time", fake)
    runner.prepare()
    assert runner.window(clock.now, 1000).details["gain"] == pytest.approx(gain, rel=0.01)


@pytest.mark.parametrize("runner", [Stepping, partial(Receiving, share=1 / 2)])
def test_vector_env_is_not_credited_with_its_reset_rows(tmp_path, runner):
    log = tmp_path / "log"
    loop = runner(Task(partial(LoggingEnv, log), FixedActions, workers=2, envs_per_worker=1))
    with closing(loop._envs):
        claimed = sum(loop.collect() for _ in range(200))
    # A quarter of the rows are resets. Each env may be one step into the next call.
    assert claimed == pytest.approx(log.stat().st_size, abs=2)
    assert len(set(log.read_bytes())) > 20


def test_fixed_actions_are_set_against_bare_env_loops_and_recv_against_step():
    rows, _ = run("fixed-cartpole", workers=2, steps=8)
    assert {name: row.ratio.unit for name, row in rows.items() if row.ratio} == {
        PARENT: "bare env loops",
        VECTOR_ENV: "bare env loops",
        "recv and send": VECTOR_ENV,
    }


def test_callers_cpu_is_a_multiple_of_that_for_bare_pipes():
    rows, figures = run("caller-cpu", workers=2, steps=8)
    cpu = {name: row.series["parent_cpu_per_step"][0] for name, row in rows.items()}
    assert figures == {
        f"{name}: the caller's CPU": pytest.approx(cpu[name] / cpu["bare pipes"])
        for name in (VECTOR_ENV, PARENT)
    }


def test_bare_pipes_step_every_env_once_a_call(tmp_path):
    log = tmp_path / "log"
    task = Task(partial(LoggingEnv, log), FixedActions, workers=3, envs_per_worker=2)
    (build,) = WORKLOADS["caller-cpu"].contenders(task)[0].builds
    with BenchProcess(build) as process:
        process.receive()
        process.send(lambda pipes: pipes.collect() + pipes.collect())
        assert process.receive() == log.stat().st_size == 12


@pytest.mark.slow
def test_busy_machine_is_set_against_the_faster_of_gymnasiums_two():
    rows, figures = run("busy-cartpole")
    ours, *theirs = (row.rates[0] for row in rows.values())
    assert len(theirs) == 2
    assert figures == {VECTOR_ENV: pytest.approx(ours / max(theirs))}


@pytest.mark.slow
def test_start_up_counts_the_memory_of_every_worker():
    size = 100e6

    def heavy():
        env = SleepingEnv()
        env.ballast = b"x" * int(size)
        return env

    rows, figures = run("start-up", workers=3, envs=1, env=heavy)
    one, three = (row.details for row in rows.values())
    assert size < one["bytes"] < 2 * size
    assert 3 * size < three["bytes"] < 5 * size
    assert figures["memory"] == pytest.approx(three["bytes"] / one["bytes"])
    assert figures["time to the first batch"] == pytest.approx(three["seconds"] / one["seconds"])


def test_each_point_of_a_sweep_has_as_many_cores_as_workers():
    class Confined(Runner):
        def collect(self):
            return 1

        def details(self):
            return {"cores": len(os.sched_getaffinity(0))}

    workload = replace(
        WORKLOADS["workers"], contenders=lambda _: [Contender("C", [Confined])], needs=()
    )
    results = [each.run(1, seconds=0.01) for each in workload.laid_out(3, 1).runs()]
    most = len(os.sched_getaffinity(0))
    assert [(r.workers, r.rows[0].details["cores"]) for r in results] == [
        (workers, min(workers, most)) for workers in (1, 2, 3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["device-cheetah", "device-pong"])
def test_policy_on_a_device_drives_both_ways_in_and_the_peers(name):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    (workload,) = select([name], None, None, None, None, device=device)
    peers = "gymnasium SyncVectorEnv", "TorchRL MultiSyncCollector"
    workload = replace(workload, steps_per_env=2, peers=peers).laid_out(1, 2)
    result = workload.run(1, peers=True, seconds=0.01)
    _, *others, torchrl = result.rows
    assert result.device == device
    assert [row.name for row in others if row.ratio.median > 0] == [PARENT, VECTOR_ENV, peers[0]]
    assert "not in the caller" in torchrl.not_run


@pytest.mark.slow
def test_actor_for_frames_is_the_nature_cnn_and_samples_from_its_logits():
    import torch

    actor = torch_policy("Actor", *WORKLOADS["pixels"].task.spaces(), device="cpu")
    # The published network's weights up to its 512 features, and a head for four actions.
    assert sum(each.numel() for each in actor.parameters()) == 1_684_128 + 513 * 4
    actor.net = torch.nn.Identity()
    odds = torch.tensor([0.1, 0.2, 0.3, 0.4])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        counts = actor(odds.log().expand(20_000, 4)).bincount()
    assert (counts / 20_000).tolist() == pytest.approx(odds.tolist(), abs=0.02)


@pytest.mark.slow
def test_uneven_envs_lose_no_step():
    rows, figures = run("uneven", workers=2)
    assert all("steps_dropped" in row.details for name, row in rows.items() if name != "limit")
    assert figures["taken but not returned"] == 0


@pytest.mark.slow
def test_many_workers_are_set_against_as_many_times_one():
    rows, figures = run("many-workers", workers=3, steps=12)
    one, many, _ = rows.values()
    assert many.ratio.median == pytest.approx(many.rates[0] / (3 * one.rates[0]))
    assert {"parent's CPU", "CPU of all processes", "start-up of all workers"} < set(figures)


@pytest.mark.slow
def test_memory_sees_the_two_batches_that_a_loop_holds():
    _, figures = run("memory", steps=512)
    assert len(figures) == 2
    assert all(batches >= 1.9 for batches in figures.values())


@pytest.mark.slow
def test_scaling_asks_for_ten_times_the_batch():
    rows, figures = run("scaling", steps=200)
    small, large = rows["fragments"], rows["fragments, 10x batch"]
    assert large.details["batch_bytes"] == pytest.approx(10 * small.details["batch_bytes"], rel=0.2)
    assert figures["fragments: 10x the steps take"] == pytest.approx(10 / large.ratio.median)


@pytest.mark.slow
def test_multi_agent_counts_env_steps_against_a_bare_loop():
    rows, _ = run("multi-agent", steps=8)
    assert rows["fragments"].ratio.unit == rows["whole episodes"].ratio.unit == "limit"


@pytest.mark.slow
def test_vector_envs_of_games_are_set_against_a_plain_loop():
    rows, _ = run("vector-env-spread", only=["plain loop", VECTOR_ENV, "MultiAgentVectorEnv"])
    assert rows[VECTOR_ENV].ratio.unit == rows["MultiAgentVectorEnv"].ratio.unit == "plain loop"


@pytest.mark.slow
def test_tianshous_collector_runs_on_its_vector_envs_and_on_ours():
    rows, _ = run("tianshou-cartpole", steps=8)
    assert rows[VECTOR_ENV].ratio.unit == rows["ShmemVectorEnv"].ratio.unit == "SubprocVectorEnv"
