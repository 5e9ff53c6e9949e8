"""Saving, loading, comparing and drawing reports."""

import errno
import json
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness import storage
from mpsampler.bench.harness.compare import Change
from mpsampler.bench.harness.plot import plot
from mpsampler.bench.harness.results import Figure, Report, Result, Row
from mpsampler.bench.harness.text import describe_result

from .doubles import SAMPLE


def test_report_of_format_1_still_opens():
    report = storage.load(SAMPLE)
    written = json.loads(SAMPLE.read_text())
    result = report.results[0]
    assert report.hardware == written["hardware"]
    assert (
        result.guarded()["fragments"].median == written["results"][0]["rows"][1]["ratio"]["median"]
    )
    assert "of limit" in describe_result(result)


def test_saved_report_loads_unchanged(tmp_path):
    report = storage.load(SAMPLE)
    storage.save(report, tmp_path / "copy.json")
    assert storage.load(tmp_path / "copy.json") == report


def test_failed_save_keeps_the_earlier_report_and_a_link_stays_a_link(tmp_path, monkeypatch):
    report, link = storage.load(SAMPLE), tmp_path / "link.json"
    link.symlink_to("real.json")
    storage.save(report, link)

    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(BenchError, match="No space left"):
        storage.save(report, link)
    assert link.is_symlink()
    assert storage.load(tmp_path / "real.json") == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_report_saved_on_windows_loads_unchanged(tmp_path, encoding):
    path = tmp_path / "windows.json"
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert storage.load(path) == storage.load(SAMPLE)


@pytest.mark.parametrize(
    ("median", "spread", "better", "worse"),
    [
        (0.70, 0.01, "higher", True),
        (0.70, 0.10, "higher", False),
        (0.78, 0.00, "higher", False),
        (0.95, 0.01, "higher", False),
        (0.95, 0.01, "lower", True),
        (0.70, 0.01, "lower", False),
    ],
)
def test_only_a_change_for_the_worse_beyond_the_noise_counts(median, spread, better, worse):
    def figure(value):
        return Figure("x", value, value - spread, value + spread, 9, better=better)

    assert Change("w", figure(0.80), figure(median)).worse is worse


def test_plot_draws_a_curve_for_each_contender_of_a_sweep(tmp_path, monkeypatch):
    def at(workers):
        rows = [
            Row("ours", rates=[90.0 * workers, 100.0 * workers, 500.0 * workers]),
            Row("theirs", peer=True, rates=[70.0]),
            Row("absent", peer=True, not_run="no such env"),
        ]
        return Result("workers", "", workers, 16, 1, rows)

    pictures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.suptitle", lambda self, *_, **__: pictures.append(self)
    )
    plot(Report({}, {}, [at(1), at(2), at(4)]), tmp_path / "plot.png")
    (axes,) = pictures[0].axes
    assert {c.get_label(): c.lines[0].get_xydata().tolist() for c in axes.containers} == {
        "ours": [[1, 100], [2, 200], [4, 400]],
        "theirs": [[1, 70], [2, 70], [4, 70]],
    }


@pytest.mark.parametrize("copies", [1, 5])
def test_plot_draws_bars(tmp_path, copies):
    report = storage.load(SAMPLE)
    report.results[:] = [replace(report.results[0], name=str(n)) for n in range(copies)]
    plot(report, tmp_path / "plot.png")
    red, _, blue, _ = imread(tmp_path / "plot.png").T
    assert (blue > red + 0.3).mean() > 0.02
