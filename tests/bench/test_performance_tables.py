"""The script that writes the benchmark's results into the manual."""

import re
import runpy
import shutil
from collections import defaultdict
from dataclasses import replace

import pytest
from click.testing import CliRunner
from docutils.core import publish_doctree

from mpsampler.bench.harness import storage
from mpsampler.bench.harness.results import Figure, Report, Result, Row
from mpsampler.bench.workloads.selection import WORKLOADS, select
from tests.failures.helpers import ROOT

PAGES = "README.rst", "docs/performance.rst"


def report(fragments):
    def row(name, rates):
        ratio = Figure.of(name, [rate / 1000 for rate in rates], better="higher")
        return Row(name, name != "fragments", rates, ratio)

    rows = [
        Row("limit", rates=[1000.0] * 3),
        row("fragments", fragments),
        row("gymnasium SyncVectorEnv", [400.0, 100.0, 200.0]),
        row("SB3 DummyVecEnv", [200.0, 50.0, 100.0]),
        row("Tianshou Collector", [300.0, 75.0, 150.0]),
        Row("EnvPool", peer=True, not_run="it has no such env"),
    ]
    return Report({}, {}, [Result("cheetah", "", 2, 16, 8192, rows)])


def cells(text, label):
    (line,) = [line for line in text.splitlines() if line.startswith(f"{label}  ")]
    return line.removeprefix(label).split()


@pytest.fixture
def write(tmp_path):
    """Runs the script on a copy of the checkout's pages, and returns its outcome."""
    (tmp_path / "docs").mkdir()
    (tmp_path / "tests/bench").mkdir(parents=True)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    main = runpy.run_path(str(ROOT / "scripts/performance_tables.py"))["main"]

    def run(*reports):
        paths = [tmp_path / f"{number}.json" for number in range(len(reports))]
        for each, path in zip(reports, paths, strict=True):
            storage.save(each, path)
        arguments = [*map(str, paths), "--root", str(tmp_path)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def outside_blocks(text):
    return re.sub(r"(?ms)^\.\. begin .*?^\.\. end ", "", text)


def test_latest_results_replace_the_tables_and_nothing_else(tmp_path, write):
    outcome = write(report([1.0, 1.0, 1.0]), report([800.0, 900.0, 600.0]))

    assert "Not measured: default, cartpole, pixels" in outcome.output
    readme, page = ((tmp_path / name).read_text() for name in PAGES)
    assert cells(page, "Fragments") == ["n/a", "0.80", "n/a", "n/a"]
    # The median of each round's ratio, which is not the ratio of the medians.
    assert cells(readme, "``MultiprocessingSampler``")[1] == "3.00"
    assert readme.split("Best of the other Python samplers")[1].split()[1] == "0.75"
    for name in PAGES:
        assert outside_blocks((tmp_path / name).read_text()) == outside_blocks(
            (ROOT / name).read_text()
        )
    publish_doctree(readme, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    assert (tmp_path / "docs/performance.png").exists()
    (kept,) = storage.load(tmp_path / "tests/bench/baseline.json").results
    assert kept.guarded()["fragments"].median == 0.8
    assert [row.name for row in kept.rows] == ["limit", "fragments"]


def invented(contenders, rounds, seconds):
    """In place of ``measure``: every contender is as fast as every other."""

    def row(each):
        ratio = Figure.of(each.name, [1.0], unit=each.versus) if each.versus else None
        details = defaultdict(lambda: 1.0, call_seconds=1.0)
        series = defaultdict(lambda: [1.0])
        return Row(each.name, each.peer, [1.0], ratio, details=details, series=series)

    return list(map(row, contenders))


def test_run_of_everything_fills_every_place_and_shows_every_workload(tmp_path, write, monkeypatch):
    monkeypatch.setattr("mpsampler.bench.workloads.workload.measure", invented)
    monkeypatch.setitem(WORKLOADS, "novel", replace(WORKLOADS["uneven"], name="novel"))
    workloads = select(["all"], None, 2, None, None, device="cpu")
    results = [replace(each, busy=False).run(1, peers=True) for each in workloads]
    for result in results:
        result.rows[:] = [replace(row, details=dict(row.details), series={}) for row in result.rows]

    assert write(Report({"cores": "2 usable cores"}, {}, results)).output == ""
    readme, page = ((tmp_path / name).read_text() for name in PAGES)
    lacking = [line.split("  ")[0] for line in (readme + page).splitlines() if "n/a" in line]
    # These are not measured on Pong, or only on it.
    assert [label.split(" n/a")[0].split(" 1.00")[0] for label in lacking] == [
        "Fragments, on ALE's vector env",
        "Whole episodes",
        "``stream``",
        "One step of each env a call",
        "One worker, beside one bare loop",
    ]
    assert "balanced, fragments: 1.00 times limit" in " ".join(page.split("``novel``")[1].split())
    assert "policy on cpu" in page


def test_results_without_the_main_workloads_change_nothing(tmp_path, write):
    assert "run --workload all" in write(Report({}, {}, [])).output
    assert all((tmp_path / name).read_text() == (ROOT / name).read_text() for name in PAGES)


@pytest.mark.parametrize("name", ["docs/performance.rst", "docs/benchmark.rst"])
def test_prose_quotes_no_ratio_that_could_go_stale(name):
    assert re.findall(r"\d\.\d", outside_blocks((ROOT / name).read_text())) == []
