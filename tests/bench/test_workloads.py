"""Each capability's workload runs from end to end, on a tiny layout."""

from dataclasses import replace

import pytest

from mpsampler.bench.policies import numpy_mlp
from mpsampler.bench.selection import WORKLOADS


def run(name, *, workers=1, steps=64):
    workload = WORKLOADS[name].laid_out(workers, 2)
    # Importing torch in every process would take most of this suite's time.
    policy = numpy_mlp if "torch" in workload.needs else workload.task.policy
    task = replace(workload.task, steps=steps, policy=policy)
    result = replace(workload, task=task).run(rounds=1, seconds=0.01)
    assert all(row.rates[0] > 0 for row in result.rows)
    return {row.name: row for row in result.rows}, {f.name: f.median for f in result.figures}


def test_envpool_inside_workers_is_set_against_envpool_with_as_many_threads():
    workload = WORKLOADS["vector-cheetah"].laid_out(1, 2)
    task = replace(workload.task, steps=16, policy=numpy_mlp)
    reference, ours, *_ = workload.contenders(task)
    two = replace(workload, task=task, contenders=lambda task: [reference, ours])
    envpool, fragments = two.run(rounds=1, seconds=0.01).rows
    assert "pool_threads=1" in envpool.configuration
    assert (fragments.ratio.unit, fragments.ratio.at_least) == ("EnvPool (threads=1)", 1.05)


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
