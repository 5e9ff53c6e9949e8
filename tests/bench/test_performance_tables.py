"""The script that writes the benchmark's results into the manual."""

import runpy
import shutil

from click.testing import CliRunner
from docutils.core import publish_doctree

from mpsampler.bench.harness import storage
from mpsampler.bench.harness.results import Figure, Report, Result, Row
from tests.failures.helpers import ROOT


def report(fragments):
    def row(name, rates):
        return Row(name, rates=rates, ratio=Figure.of(name, [rate / 1000 for rate in rates]))

    rows = [
        Row("limit", rates=[1000.0] * 3),
        row("fragments", fragments),
        row("gymnasium SyncVectorEnv", [400.0, 100.0, 200.0]),
        row("SB3 DummyVecEnv", [200.0, 50.0, 100.0]),
        row("Tianshou Collector", [300.0, 75.0, 150.0]),
        Row("EnvPool", not_run="it has no such env"),
    ]
    return Report({}, {}, [Result("cheetah", "", 2, 16, 8192, rows)])


def cells(text, label):
    (line,) = [line for line in text.splitlines() if line.startswith(f"{label}  ")]
    return line.removeprefix(label).split()


def test_latest_results_replace_the_tables_and_nothing_else(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in "README.rst", "docs/performance.rst":
        shutil.copy(ROOT / page, tmp_path / page)
    storage.save(report([1.0, 1.0, 1.0]), tmp_path / "old.json")
    storage.save(report([800.0, 900.0, 600.0]), tmp_path / "new.json")
    main = runpy.run_path(str(ROOT / "scripts/performance_tables.py"))["main"]
    arguments = [f"{tmp_path}/old.json", f"{tmp_path}/new.json", "--root", str(tmp_path)]
    outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)

    assert "Not measured: cartpole, pixels" in outcome.output
    page, readme = ((tmp_path / n).read_text() for n in ("docs/performance.rst", "README.rst"))
    assert cells(page, "Fragments") == ["n/a", "0.80", "n/a", "n/a"]
    # The median of each round's ratio, which is not the ratio of the medians.
    assert cells(readme, "``MultiprocessingSampler``")[1] == "3.00"
    assert readme.split("Best of the other Python samplers")[1].split()[1] == "0.75"
    assert readme.split(".. end")[1] == (ROOT / "README.rst").read_text().split(".. end")[1]
    publish_doctree(readme, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    assert (tmp_path / "docs/performance.png").exists()
