"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.common.files import replacing
from mpsampler.rollout.compare import charts
from mpsampler.rollout.compare.charts import Mark
from mpsampler.rollout.compare.clips import CLIP_STEPS
from mpsampler.rollout.compare.fingerprints import Family, Fingerprint
from mpsampler.rollout.compare.results import Result, Settings, format_number

_MOST_SPECTRA = 30

_NORMALIZED = {
    "std": "as standard scores",
    "range": "scaled to the range 0 to 1",
    "none": "in their own units",
}

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; media-src data:; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Comparison of agents</title><link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 960px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin: 1.6em 0 .3em } h3 { margin: 1em 0 .2em; font-size: 1em }
p { margin: .3em 0 .8em; color: #555 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; min-width: 760px; font-size: 14px }
th, td { padding: .35em .6em; border-bottom: 1px solid #ddd; text-align: left }
th { overflow-wrap: normal } td { min-width: 7.5em } td.number { min-width: 0 }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.failed { color: #b00020 }
.chart { width: 100%; display: block } .chart text { font-size: 12px; fill: #333 }
.grid { stroke: #e2e2e2 } .map .chart { border: 1px solid #ddd }
polyline { fill: none; stroke-width: 1.3 } polyline:hover { stroke-width: 3.5 }
.swatch { width: 28px; height: 8px; stroke-width: 3; margin-right: .4em }
.legend > span { display: inline-block; margin-right: 1.2em }
.spectra { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font: 13px ui-monospace, monospace; text-align: center }
video { max-width: 100% }
</style></head><body><h1>Comparison of agents</h1>"""


def write_report(
    path: Path,
    results: Sequence[Result],
    rows: Sequence[Mapping[str, Any]],
    families: Sequence[Family],
    grids: Mapping[Path, Sequence[str]],
    settings: Settings,
) -> None:
    """``grids`` has the names of the agents in each video."""
    marks = {row["name"]: Mark(number, row["name"]) for number, row in enumerate(rows, 1)}
    prints = {r.entry.name: r.fingerprint for r in results if r.fingerprint is not None}
    envs = {row["name"]: row["env"] for row in rows}
    headings = [_heading([envs[name] for name in family.names]) for family in families]
    parts = [
        _HEAD,
        f"<p>Episodes for each agent: {settings.episodes}, the same ones for all, from seed "
        f"{settings.seed}. Exploration was {'on' if settings.explore else 'off'}.</p>",
        *_table(rows, marks),
        *_returns(results, rows, marks),
        *_maps(families, headings, marks),
        *_spectra(families, headings, prints, marks, settings),
        *_videos(grids, marks),
        "</body></html>\n",
    ]
    with replacing(path) as draft:
        draft.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")


def _table(rows: Sequence[Mapping[str, Any]], marks: Mapping[str, Mark]) -> Iterator[str]:
    yield '<div class="scroll"><table><tr><th></th><th>Agent</th><th>Env</th>'
    for title in "Mean return", "95% interval", "Mean length", "Period":
        yield f'<th class="number">{title}</th>'
    yield "<th>Most like</th></tr>"
    for row in rows:
        mark = marks[row["name"]]
        yield f'<tr><td class="number">{mark.number} {charts.swatch(mark)}</td>'
        yield f"<td>{_own(row['name'])}</td><td>{_own(row['env'] or '')}</td>"
        if row["error"]:
            yield f'<td colspan="5" class="failed">Failed: {_own(row["error"])}</td></tr>'
            continue
        ends = [format_number(row[key]) for key in ("ci_low", "ci_high") if row[key] is not None]
        numbers = [format_number(row[key]) for key in ("mean_return", "mean_length", "period")]
        for cell in numbers[0], " to ".join(ends) or "none", *numbers[1:]:
            yield f'<td class="number">{cell}</td>'
        yield f"<td>{_own(row['nearest'] or '')}</td></tr>"
    yield "</table></div>"
    noted: dict[str, list[str]] = {}
    for row in rows:
        if row["note"]:
            noted.setdefault(row["note"], []).append(_own(row["name"]))
    for note, names in noted.items():
        yield f"<p>{', '.join(names)}: {_own(note)}</p>"


def _returns(
    results: Sequence[Result], rows: Sequence[Mapping[str, Any]], marks: Mapping[str, Mark]
) -> Iterator[str]:
    by_env: dict[str, list[tuple[Mark, Any, Any]]] = {}
    for result, row in zip(results, rows, strict=True):
        if not row["error"]:
            interval = row["mean_return"], row["ci_low"], row["ci_high"]
            drawn = marks[row["name"]], np.array(result.returns), interval
            by_env.setdefault(row["env"], []).append(drawn)
    if by_env:
        yield "<h2>Returns</h2><p>Dots are episodes, the diamond is their mean, and the bar is its "
        yield "95% confidence interval.</p>"
    for env, agents in by_env.items():
        yield _heading([env]) + charts.returns_chart(*zip(*agents, strict=True))


def _maps(
    families: Sequence[Family], headings: Sequence[str], marks: Mapping[str, Mark]
) -> Iterator[str]:
    if families:
        yield "<h2>Which agents behave alike</h2><p>Agents with similar spectra lie close "
        yield "together. Only distances mean anything; the directions do not.</p>"
    for family, heading in zip(families, headings, strict=True):
        yield heading
        if len(family.names) == 1:
            yield f"<p>No other agent has the dimensions of {_own(family.names[0])}.</p>"
            continue
        chart = charts.map_chart([marks[name] for name in family.names], family.places)
        yield f'<div class="map">{chart}</div>'
        yield f"<p>The map keeps {family.shown:.0%} of the variance between these agents. "
        yield f"The two least alike are {format_number(family.distances.max())} apart.</p>"


def _spectra(
    families: Sequence[Family],
    headings: Sequence[str],
    prints: Mapping[str, Fingerprint],
    marks: Mapping[str, Mark],
    settings: Settings,
) -> Iterator[str]:
    if families:
        yield "<h2>Spectra</h2><p>The FFT magnitude of each dimension over the first "
        yield f"{settings.length} steps, {_NORMALIZED[settings.normalize]}, averaged over "
        yield "episodes.</p>"
    for family, heading in zip(families, headings, strict=True):
        own = [marks[name] for name in family.names]
        spectra = np.stack([prints[name].magnitudes for name in family.names], axis=1)
        dimensions = prints[family.names[0]].dimensions
        yield heading + _legend(own)
        if len(dimensions) > _MOST_SPECTRA:
            yield f"<p>These are the {_MOST_SPECTRA} of {len(dimensions)} dimensions in which the "
            yield "agents differ most. All are in fingerprints.npz.</p>"
        differences = spectra.var(axis=1).sum(axis=1)
        yield '<div class="spectra">'
        for index in sorted(np.argsort(-differences, kind="stable")[:_MOST_SPECTRA]):
            yield charts.spectrum_chart(dimensions[index], own, spectra[index], settings.length)
        yield "</div>"


def _videos(grids: Mapping[Path, Sequence[str]], marks: Mapping[str, Mark]) -> Iterator[str]:
    if grids:
        yield f"<h2>Side by side</h2><p>The first episode, for at most {CLIP_STEPS} steps.</p>"
    for path, names in grids.items():
        data = base64.b64encode(path.read_bytes()).decode()
        yield f'<video controls loop muted autoplay src="data:video/mp4;base64,{data}"></video>'
        yield f"<p>{', '.join(f'{marks[name].number}. {_own(name)}' for name in names)}</p>"


def _legend(marks: Sequence[Mark]) -> str:
    items = "".join(f"<span>{charts.swatch(mark)}{_own(mark.name)}</span>" for mark in marks)
    return f'<p class="legend">{items}</p>'


def _heading(envs: Sequence[str]) -> str:
    return f"<h3>{', '.join(map(_own, dict.fromkeys(envs)))}</h3>"


def _own(text: str) -> str:
    """A user's text, which can neither be markup nor reverse the writing around it."""
    return f"<bdi>{escape(text)}</bdi>"
