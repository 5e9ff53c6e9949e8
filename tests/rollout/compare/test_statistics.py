import numpy as np
import pytest
from scipy import stats

from mpsampler.rollout.compare import statistics


def test_paired_differences_match_a_paired_t_test():
    rng = np.random.default_rng(0)
    luck = rng.normal(0, 100, 12)
    returns = {"low": luck, "high": luck + 1 + rng.normal(0, 0.5, 12), "same": luck}
    first, _, equal = statistics.paired_differences("env", returns)
    expected = stats.ttest_rel(returns["high"], luck).confidence_interval()
    assert (first["a"], first["b"], first["better"]) == ("high", "low", "high")
    assert (first["ci_low"], first["ci_high"]) == pytest.approx(expected, rel=1e-4)
    assert first["wins"] == (returns["high"] > luck).sum() == 12 - first["losses"]
    assert (equal["difference"], equal["ties"], equal["better"]) == (0, 12, None)


@pytest.mark.parametrize("runs", [2, 4, 7, 10])
def test_interquartile_mean_matches_a_trimmed_mean(runs):
    scores = np.random.default_rng(runs).exponential(size=runs)
    assert statistics.interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_groups_match_a_bootstrap_and_few_runs_decide_nothing():
    rng = np.random.default_rng(1)
    scores = {"b": rng.normal(0, 1, 10), "a": rng.normal(3, 1, 10), "few": rng.normal(-9, 1, 3)}
    groups, differences = statistics.compare_groups("env", scores)

    def gap(a, b, axis):
        return stats.trim_mean(a, 0.25, axis) - stats.trim_mean(b, 0.25, axis)

    result = stats.bootstrap((scores["a"], scores["b"]), gap, method="percentile", rng=rng)
    ours = differences[0]["ci_low"], differences[0]["ci_high"]
    assert ours == pytest.approx(result.confidence_interval, abs=0.08)
    assert [row["better"] for row in differences] == ["a", None, None]
    assert all(row["ci_low"] < row["iqm"] < row["ci_high"] for row in groups)
