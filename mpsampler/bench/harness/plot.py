"""A report as a picture. Needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure as Picture
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.results import Figure, Report, Result, Row
from mpsampler.bench.harness.storage import replacing
from mpsampler.bench.harness.text import describe_layout

__all__ = ["check_format", "plot"]

_OURS, _PEER, _TARGET = "#2a6fb0", "#a8a8a8", "#d1495b"
_CURVE_SLOTS = 14
"""The height of a panel of curves, in bars."""


def check_format(path: Path) -> None:
    if path.suffix.lstrip(".").lower() not in FigureCanvasBase.get_supported_filetypes():
        raise BenchError(f"cannot write {path}: name it with .png, .svg or .pdf")


def _bars(result: Result) -> list[tuple[Figure, str]]:
    ratios = [(row.ratio, _PEER if row.peer else _OURS) for row in result.rows if row.ratio]
    return ratios or [(figure, _OURS) for figure in result.figures]


def _curves(axes: Axes, sweep: list[Result]) -> None:
    """Steps a second against workers. Ours are solid, and the peers' dashed."""
    rows: dict[str, dict[int, Row]] = {}
    for result in sweep:
        for row in result.rows:
            if row.rates:
                rows.setdefault(row.name, {})[result.workers] = row
    for name, points in rows.items():
        rates = [Figure.of(name, row.rates) for row in points.values()]
        below, above = [r.median - r.low for r in rates], [r.high - r.median for r in rates]
        style = "o--" if any(row.peer for row in points.values()) else "o-"
        medians = [rate.median for rate in rates]
        axes.errorbar(list(points), medians, [below, above], fmt=style, markersize=3, label=name)
    last = sweep[-1]
    axes.set_xticks([result.workers for result in sweep])
    axes.set_xlabel(f"workers and cores, with {last.envs_per_worker} envs each", fontsize=8)
    axes.set_ylabel("steps/s", fontsize=8)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend(fontsize=7, frameon=False, handlelength=4)
    axes.set_title(f"{last.name}: {last.summary}", loc="left", fontsize=10)


def _bar_chart(axes: Axes, result: Result, slots: int) -> None:
    bars = _bars(result)
    right = 1.0
    for y, (figure, colour) in enumerate(bars):
        spread = [[figure.median - figure.low], [figure.high - figure.median]]
        axes.barh(y, figure.median, 0.7, xerr=spread, color=colour, error_kw={"linewidth": 1})
        axes.text(
            1.01, y, f"{figure.median:.2f}", va="center", transform=axes.get_yaxis_transform()
        )
        target = figure.at_least or figure.at_most
        if target:
            axes.plot([target, target], [y - 0.45, y + 0.45], color=_TARGET, linewidth=2)
        right = max(right, figure.high, target or 0)
    units = list(dict.fromkeys(figure.unit for figure, _ in bars))
    if any(row.ratio for row in result.rows):
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_xlabel(f"steps/s relative to: {' / '.join(units)}", fontsize=8)
    else:
        axes.set_xlabel(" / ".join(units), fontsize=8)
    axes.set_yticks(range(len(bars)), [figure.name for figure, _ in bars])
    axes.set(xlim=(0, 1.05 * right), ylim=(slots - 0.4, -0.6))
    axes.set_title(f"{result.name}: {describe_layout(result)}", loc="left", fontsize=10)


def plot(report: Report, path: Path) -> None:
    """One panel for each workload: median ratios, with their quartiles and targets.

    A workload that was run with several numbers of workers gets curves instead.
    """
    results = report.results
    by_name: dict[str, list[Result]] = {}
    for result in results:
        by_name.setdefault(result.name, []).append(result)
    panels = list(by_name.values())
    heights = [_CURVE_SLOTS if len(runs) > 1 else len(_bars(runs[0])) for runs in panels]
    columns = 1 if len(panels) <= 4 else 2
    slots = [max(1, *heights[start : start + columns]) for start in range(0, len(panels), columns)]
    picture = Picture(
        (7 * columns, 0.24 * sum(slots) + 0.85 * len(slots) + 0.8), layout="constrained"
    )
    grid = picture.add_gridspec(len(slots), columns, height_ratios=slots)
    for index, runs in enumerate(panels):
        line, column = divmod(index, columns)
        axes = picture.add_subplot(grid[line, column])
        axes.spines[["top", "right"]].set_visible(False)
        if len(runs) > 1:
            _curves(axes, runs)
        else:
            _bar_chart(axes, runs[0], slots[line])
    picture.suptitle(", ".join(report.hardware.values()), fontsize=9)
    handles = [
        Patch(color=_OURS, label="mpsampler"),
        Patch(color=_PEER, label="peer"),
        Line2D([], [], color="black", linewidth=1, label="quartiles"),
    ]
    if any(f.at_least or f.at_most for result in results for f, _ in _bars(result)):
        handles.append(Line2D([], [], color=_TARGET, linewidth=2, label="target"))
    if any(len(runs) == 1 for runs in panels):
        picture.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    with replacing(path) as draft:
        picture.savefig(draft, format=path.suffix.lstrip(".").lower(), dpi=110)
