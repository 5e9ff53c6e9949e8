"""The workload of candidates with their own parameters."""

from dataclasses import replace

from mpsampler.bench.workloads.population import Population, population_workloads


def test_both_ways_play_every_candidate_to_its_own_length():
    task = replace(population_workloads()[0].task, workers=3, steps=100)
    expected = sum(round(100 ** (k / 255)) for k in range(256))
    for as_tasks in True, False:
        runner = Population(task, as_tasks=as_tasks)
        with runner._sampler:
            assert runner.collect() == expected


def test_workers_are_busy_for_a_share_of_the_time():
    workload = population_workloads()[0]
    workload = replace(workload, task=replace(workload.task, workers=2, steps=100))
    figures = workload.run(rounds=1, seconds=0.01).figures
    assert len(figures) == 2 and all(0 < figure.median < 1 for figure in figures)
