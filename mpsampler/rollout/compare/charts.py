"""The report's charts, as inline SVG. They need no plotting library, and their text stays text."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from mpsampler.data.nest import Array

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b"),
    *("#56b4e9", "#332288", "#882255", "#666666", "#7a9a01"),
)
_DASHES = ("none", "6 3", "2 2", "8 2 2 2")
_WIDTH = 920
_MOST_POINTS = 160  # in one line of a spectrum


class Style(NamedTuple):
    """How one agent is drawn in every chart. ``number`` is its place in the list, from 1."""

    number: int
    name: str

    @property
    def colour(self) -> str:
        return _COLOURS[(self.number - 1) % len(_COLOURS)]

    @property
    def stroke(self) -> str:
        dashes = _DASHES[(self.number - 1) // len(_COLOURS) % len(_DASHES)]
        return f'stroke="{self.colour}" stroke-dasharray="{dashes}"'

    @property
    def title(self) -> str:
        return f"<title>{escape(self.name)}</title>"

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= 26 else f"{self.name[:15]}…{self.name[-10:]}"


def swatch(style: Style) -> str:
    return f'<svg class="swatch" viewBox="0 0 28 8"><path d="M0 4H28" {style.stroke}/></svg>'


def returns_chart(
    styles: Sequence[Style],
    returns: Sequence[Array],
    intervals: Sequence[tuple[float, float | None, float | None]],
) -> str:
    """A row for each agent: its episodes as dots, their mean, and the mean's interval."""
    ends = [end for interval in intervals for end in interval if end is not None]
    low, high = _padded(np.concatenate([*returns, ends]))
    x, bottom = _scale(low, high, 230, _WIDTH - 30), 26 * len(styles) + 10
    parts = [
        f'<path class="grid" d="M{x(tick):.1f} 0V{bottom}"/>'
        + _text(x(tick), bottom + 16, f"{tick:,.10g}", "middle")
        for tick in _ticks(low, high, 7)
    ]
    for row, (style, own, (mean, lower, upper)) in enumerate(
        zip(styles, returns, intervals, strict=True)
    ):
        y = 18 + 26 * row
        parts += [f'<g fill="{style.colour}">', style.title, _text(220, y + 4, style.label, "end")]
        spots = sorted({round(x(value)) for value in own.tolist()})
        parts += [f'<circle cx="{spot}" cy="{y}" r="3" opacity=".3"/>' for spot in spots]
        if lower is not None and upper is not None:
            path = f"M{x(lower):.1f} {y - 5}v10v-5H{x(upper):.1f}v-5v10"
            parts.append(f'<path d="{path}" stroke="{style.colour}" stroke-width="2" fill="none"/>')
        parts.append(f'<path d="M{x(mean):.1f} {y - 7}l7 7l-7 7l-7 -7z"/></g>')
    return _svg(_WIDTH, bottom + 24, "Returns", parts)


def spectrum_chart(title: str, styles: Sequence[Style], spectra: Array, length: int) -> str:
    """One dimension's magnitudes, a line for each agent, on a logarithmic axis of periods."""
    spectra = spectra[:, 1:]
    bins = spectra.shape[1]
    top = float(spectra.max()) * 1.05 or 1.0
    x, y = _scale(0, math.log(bins), 46, 290), _scale(0, top, 140, 8)
    parts = [
        f'<path class="grid" d="M46 {y(tick):.1f}H290"/>'
        + _text(41, y(tick) + 4, f"{tick:.3g}", "end")
        for tick in _ticks(0, top, 4)
    ]
    doublings = length.bit_length() - 1
    for period in (2**power for power in range(1, doublings + 1, -(-doublings // 8))):
        parts.append(_text(x(math.log(length / period)), 156, str(period), "middle"))
    parts.append(_text(168, 172, "period in steps", "middle"))
    starts = np.unique(np.geomspace(1, bins, _MOST_POINTS).round().astype(int))
    for style, heights in zip(
        styles, np.maximum.reduceat(spectra, starts - 1, axis=1), strict=True
    ):
        pairs = zip(np.log(starts).tolist(), heights.tolist(), strict=True)
        points = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in pairs)
        parts.append(f'<polyline points="{points}" {style.stroke}>{style.title}</polyline>')
    caption = f"<figcaption>{escape(title)}</figcaption>"
    return f"<figure>{caption}{_svg(300, 178, title, parts)}</figure>"


def curves_chart(styles: Sequence[Style], curves: Sequence[Array]) -> str:
    """Mean training return against env steps, a line for each run."""
    points = np.concatenate(curves)
    (low, high), last = _padded(points[:, 1]), float(points[:, 0].max()) or 1.0
    x, y = _scale(0, last, 70, _WIDTH - 40), _scale(low, high, 270, 10)
    parts = [
        f'<path class="grid" d="M70 {y(tick):.1f}H{_WIDTH - 40}"/>'
        + _text(64, y(tick) + 4, f"{tick:,.10g}", "end")
        for tick in _ticks(low, high, 6)
    ]
    parts += [_text(x(tick), 288, f"{tick:,.10g}", "middle") for tick in _ticks(0, last, 7)]
    parts.append(_text(_WIDTH / 2, 306, "env steps", "middle"))
    for style, curve in zip(styles, curves, strict=True):
        means = [own.mean(axis=0) for own in np.array_split(curve, min(len(curve), 400))]
        line = " ".join(f"{x(steps):.1f},{y(value):.1f}" for steps, value in means)
        parts.append(f'<polyline points="{line}" {style.stroke}>{style.title}</polyline>')
        end = f'cx="{x(means[-1][0]):.1f}" cy="{y(means[-1][1]):.1f}"'
        parts.append(f'<circle {end} r="3" fill="{style.colour}">{style.title}</circle>')
    return _svg(_WIDTH, 312, "Learning curves", parts)


def map_chart(styles: Sequence[Style], places: Array) -> str:
    """Agents as points, with one scale for both axes so that distances can be read."""
    spans = np.ptp(places, axis=0)
    shrink = float((spans / (_WIDTH - 300, 340)).max()) or 1.0
    height = int(spans[1] / shrink) + 100
    points = (places - places.min(axis=0) - spans / 2) / shrink + (_WIDTH / 2 - 80, height / 2)
    parts, dots = [], []
    taken = [(x - 8, x + 4, y) for x, y in points.tolist()]
    for style, (x, y) in zip(styles, points.tolist(), strict=True):
        # With many agents, names would bury the points; the table gives each number's name.
        label = style.label if len(styles) <= 20 else str(style.number)
        left, right = x + 12, x + 12 + 7 * len(label)
        rows = [y + 15 * shift for shift in (0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5)]
        free = (
            row
            for row in rows
            if 8 < row < height - 8
            and all(abs(row - at) > 13 or right < start or end < left for start, end, at in taken)
        )
        row = next(free, y)
        taken.append((left, right, row))
        parts.append(f'<path d="M{x:.1f} {y:.1f}L{left - 2:.1f} {row:.1f}" {style.stroke}/>')
        parts.append(_text(left, row + 4, label, "start"))
        dots.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="6" fill="{style.colour}" opacity=".8">'
            f"{style.title}</circle>"
        )
    return _svg(_WIDTH, height, "Map of behaviour", parts + dots)


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return (
        f'<svg class="chart" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(label)}">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _padded(values: Array) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = max((high - low) * 0.04, abs(high) * 1e-6) if high > low else abs(high) * 0.1 or 1.0
    return low - margin, high + margin


def _ticks(low: float, high: float, most: int) -> list[float]:
    least = (high - low) / most
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
