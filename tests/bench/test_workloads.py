"""Each capability's workload runs from end to end, on a tiny layout."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.bench.harness.task import Task
from mpsampler.bench.workloads.policies import numpy_mlp, torch_policy
from mpsampler.bench.workloads.sampling import Streaming
from mpsampler.bench.workloads.selection import WORKLOADS

from .doubles import LoggingEnv


def run(name, *, workers=1, steps=64, policy=None, only=None):
    workload = WORKLOADS[name].laid_out(workers, 2)
    # Importing torch in every process would take most of this suite's time.
    policy = policy or (numpy_mlp if "torch" in workload.needs else workload.task.policy)
    task = replace(workload.task, steps=steps, policy=policy)
    chosen = [each for each in workload.contenders(task) if only is None or each.name in only]
    workload = replace(workload, task=task, contenders=lambda _: chosen, needs=())
    result = workload.run(rounds=1, seconds=0.01)
    assert all(row.rates[0] > 0 for row in result.rows)
    return {row.name: row for row in result.rows}, {f.name: f.median for f in result.figures}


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
        window = runner.window(time.monotonic(), 0.02)
        assert 16 <= window.steps == 8 * window.calls <= log.stat().st_size
        assert window.seconds >= 0.02


@pytest.mark.parametrize(
    ("name", "ours", "reference"),
    [
        ("vector-env-cartpole", "MultiprocessingVectorEnv", "gymnasium SyncVectorEnv"),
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


def test_large_model_is_counted_once_in_the_parent():
    policy = partial(torch_policy, "LargeModel", width=5000)
    _, figures = run("parent-memory", steps=2, policy=policy, only=['inference="parent"'])
    (models,) = figures.values()
    assert 1 < models < 2


def test_actor_critic_policy_has_the_weights_of_the_limit():
    task = WORKLOADS["actor-critic"].task
    ours = torch_policy("actor_critic_policy", *task.spaces(), critic=False)
    weights = np.concatenate([value.numpy().ravel() for value in ours.state_dict().values()])
    assert np.array_equal(weights, task.make_policy().get_param_values())


def test_large_update_stays_off_the_queues():
    rows, figures = run("large-update")
    assert list(rows) == ["100 MB to 1 worker", "100 MB to 2 workers", "None", "None after 100 MB"]
    assert max(figures.values()) < 100_000


def test_overlap_is_set_against_the_sequential_loop():
    rows, _ = run("overlap")
    assert rows["submit"].ratio.unit == "sequential"


def test_uneven_envs_lose_no_step():
    rows, figures = run("uneven", workers=2)
    assert all("steps_dropped" in row.details for name, row in rows.items() if name != "limit")
    assert figures["taken but not returned"] == 0


def test_many_workers_are_set_against_as_many_times_one():
    rows, figures = run("many-workers", workers=3, steps=12)
    one, many, _ = rows.values()
    assert many.ratio.median == pytest.approx(many.rates[0] / (3 * one.rates[0]))
    assert {"parent's CPU", "CPU of all processes", "start-up of all workers"} < set(figures)


def test_memory_sees_the_two_batches_that_a_loop_holds():
    _, figures = run("memory", steps=512)
    assert len(figures) == 2
    assert all(batches >= 1.9 for batches in figures.values())


def test_scaling_asks_for_ten_times_the_batch():
    rows, figures = run("scaling", steps=200)
    small, large = rows["fragments"], rows["fragments, 10x batch"]
    assert large.details["batch_bytes"] == pytest.approx(10 * small.details["batch_bytes"], rel=0.2)
    assert figures["fragments: 10x the steps take"] == pytest.approx(10 / large.ratio.median)


def test_multi_agent_counts_env_steps_against_a_bare_loop():
    rows, _ = run("multi-agent", steps=8)
    assert rows["fragments"].ratio.unit == rows["whole episodes"].ratio.unit == "limit"
