"""The workload of envs that wait runs from end to end, on a tiny layout."""

from mpsampler.bench.workloads.waiting import waiting_workloads


def test_no_call_is_quicker_than_its_slowest_episode():
    (workload,) = waiting_workloads()
    result = workload.laid_out(1, 2).run(rounds=1, seconds=0.01)
    assert len(result.figures) == 4
    assert all(figure.median > 1 for figure in result.figures)
