"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.rollout.compare import charts
from mpsampler.rollout.compare.charts import Style
from mpsampler.rollout.compare.clips import CLIP_STEPS
from mpsampler.rollout.compare.fingerprints import Fingerprint, SimilarityMap
from mpsampler.rollout.compare.results import Comparison, Result, Settings, format_number
from mpsampler.rollout.compare.statistics import FEWEST_RUNS
from mpsampler.rollout.compare.verdicts import answer, interval, shown_differences
from mpsampler.store.files import replacing

_MOST_SPECTRA = 30
_MOST_DIFFERENCES = 28  # every pair of eight agents

_NORMALIZED = {
    "std": "as standard scores",
    "range": "scaled to the range 0 to 1",
    "none": "in their own units",
}

_DIFFERENCES = {
    "groups": (
        "Groups",
        f"The difference of the interquartile means. An answer takes {FEWEST_RUNS} runs in each "
        "group. For wins and losses, each run of A is set against each run of B.",
    ),
    "agents": (
        "Single agents",
        "The mean difference of the returns of episodes with the same seed. It tells these agents "
        "apart, not the ways in which they were trained: that takes several runs of each.",
    ),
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
.yes { font-weight: bold; color: #00682f } .failed { color: #b00020 }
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
    rows: Comparison,
    maps: Sequence[SimilarityMap],
    grids: Mapping[Path, Sequence[str]],
    settings: Settings,
) -> None:
    """``grids`` has the names of the agents in each video."""
    styles = {row["name"]: Style(number, row["name"]) for number, row in enumerate(rows, 1)}
    prints = {r.spec.name: r.fingerprint for r in results if r.fingerprint is not None}
    envs = {row["name"]: row["env"] for row in rows}
    headings = [_heading([envs[name] for name in similar.names]) for similar in maps]
    parts = [
        _HEAD,
        f"<p>Episodes for each agent: {settings.episodes}, the same ones for all, from seed "
        f"{settings.seed}. Exploration was {'on' if settings.explore else 'off'}.</p>",
        *_table(rows, styles),
        *_groups(rows.groups),
        *_differences(rows),
        *_returns(results, rows, styles),
        *_curves(results, rows, styles),
        *_maps(maps, headings, styles),
        *_spectra(maps, headings, prints, styles, settings),
        *_videos(grids, styles),
        "</body></html>\n",
    ]
    with replacing(path, or_beside=True) as draft:
        draft.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")


def _table(rows: Sequence[Mapping[str, Any]], styles: Mapping[str, Style]) -> Iterator[str]:
    numbers = ["Mean return", "95% interval", "Mean length", "Period"]
    yield _header(["", "Agent", "Env"], numbers, ["Most like"])
    for row in rows:
        style = styles[row["name"]]
        yield f'<tr><td class="number">{style.number} {charts.swatch(style)}</td>'
        yield f"<td>{_own(row['name'])}</td><td>{_own(row['env'] or '')}</td>"
        if row["error"]:
            yield f'<td colspan="5" class="failed">Failed: {_own(row["error"])}</td></tr>'
            continue
        numbers = [format_number(row[key]) for key in ("mean_return", "mean_length", "period")]
        for cell in numbers[0], interval(row), *numbers[1:]:
            yield f'<td class="number">{cell}</td>'
        yield f"<td>{_own(row['nearest'] or '')}</td></tr>"
    yield "</table></div>"
    noted: dict[str, list[str]] = {}
    for row in rows:
        if row["note"]:
            noted.setdefault(row["note"], []).append(_own(row["name"]))
    for note, names in noted.items():
        yield f"<p>{', '.join(names)}: {_own(note)}</p>"


def _groups(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if not groups:
        return
    yield "<h2>Groups of runs</h2><p>Each run counts with its mean return. The interquartile mean "
    yield "leaves out the best and the worst quarter of the runs. Its interval comes from "
    yield "resampling the runs, and is too narrow if there are only a few.</p>"
    yield _header(["Group", "Env"], ["Runs", "Interquartile mean", "95% interval", "Worst", "Best"])
    for row in groups:
        iqm, lowest, highest = (format_number(row[key]) for key in ("iqm", "lowest", "highest"))
        numbers = [str(row["runs"]), iqm, interval(row), lowest, highest]
        yield f"<tr>{_cells([row['group'], row['env']], numbers)}</tr>"
    yield "</table></div>"


def _differences(comparison: Comparison) -> Iterator[str]:
    shown = shown_differences(comparison, _MOST_DIFFERENCES)
    if shown:
        yield "<h2>Is A better than B?</h2><p>The answer is yes where the whole 95% interval of "
        yield "the difference lies above zero. Each row stands alone, so among many rows a yes can "
        yield "be chance. Every pair is in differences.csv.</p>"
    for kind, (title, explanation) in _DIFFERENCES.items():
        if rows := [row for row in shown if row["kind"] == kind]:
            yield f"<h3>{title}</h3><p>{explanation}</p>"
            numbers = ["A minus B", "95% interval", "Won, tied, lost"]
            yield _header(["A", "B", "Env"], numbers, ["Answer"])
            for row in rows:
                record = f"{row['wins']}, {row['ties']}, {row['losses']}"
                numbers = [format_number(row["difference"]), interval(row), record]
                yield f"<tr>{_cells([row['a'], row['b'], row['env']], numbers)}"
                yield '<td class="yes">' if row["better"] else "<td>"
                yield f"{answer(row, comparison.groups)}</td></tr>"
            yield "</table></div>"


def _curves(
    results: Sequence[Result], rows: Comparison, styles: Mapping[str, Style]
) -> Iterator[str]:
    """The runs of a group share the colour of its first."""
    by_env: dict[str, dict[str, list[Result]]] = {}
    for result, row in zip(results, rows, strict=True):
        if result.curve is not None:
            lines = by_env.setdefault(row["env"], {})
            lines.setdefault(row["group"] or row["name"], []).append(result)
    if by_env:
        yield "<h2>Learning curves</h2><p>The mean return of recent episodes during training, up "
        yield "to the checkpoint that was compared.</p>"
    for env, lines in by_env.items():
        legend, drawn = [], []
        for name, runs in lines.items():
            legend.append(styles[runs[0].spec.name]._replace(name=name))
            drawn += [(legend[-1]._replace(name=run.spec.name), run.curve) for run in runs]
        yield _heading([env]) + _legend(legend) + charts.curves_chart(*zip(*drawn, strict=True))


def _header(texts: Sequence[str], numbers: Sequence[str], last: Sequence[str] = ()) -> str:
    cells = [f"<th>{title}</th>" for title in texts]
    cells += [f'<th class="number">{title}</th>' for title in numbers]
    cells += [f"<th>{title}</th>" for title in last]
    return f'<div class="scroll"><table><tr>{"".join(cells)}</tr>'


def _cells(texts: Sequence[str], numbers: Sequence[str]) -> str:
    cells = [f"<td>{_own(text)}</td>" for text in texts]
    return "".join(cells + [f'<td class="number">{number}</td>' for number in numbers])


def _returns(
    results: Sequence[Result], rows: Sequence[Mapping[str, Any]], styles: Mapping[str, Style]
) -> Iterator[str]:
    by_env: dict[str, list[tuple[Style, Any, Any]]] = {}
    for result, row in zip(results, rows, strict=True):
        if not row["error"]:
            estimate = row["mean_return"], row["ci_low"], row["ci_high"]
            drawn = styles[row["name"]], np.array(result.returns), estimate
            by_env.setdefault(row["env"], []).append(drawn)
    if by_env:
        yield "<h2>Returns</h2><p>Dots are episodes, the diamond is their mean, and the bar is its "
        yield "95% confidence interval.</p>"
    for env, agents in by_env.items():
        yield _heading([env]) + charts.returns_chart(*zip(*agents, strict=True))


def _maps(
    maps: Sequence[SimilarityMap], headings: Sequence[str], styles: Mapping[str, Style]
) -> Iterator[str]:
    if maps:
        yield "<h2>Which agents behave alike</h2><p>Agents with similar spectra lie close "
        yield "together. Only distances mean anything; the directions do not.</p>"
    for similar, heading in zip(maps, headings, strict=True):
        yield heading
        if len(similar.names) == 1:
            yield f"<p>No other agent has the dimensions of {_own(similar.names[0])}.</p>"
            continue
        chart = charts.map_chart([styles[name] for name in similar.names], similar.places)
        yield f'<div class="map">{chart}</div>'
        yield f"<p>The map keeps {similar.shown:.0%} of the variance between these agents. "
        yield f"The two least alike are {format_number(similar.distances.max())} apart.</p>"


def _spectra(
    maps: Sequence[SimilarityMap],
    headings: Sequence[str],
    prints: Mapping[str, Fingerprint],
    styles: Mapping[str, Style],
    settings: Settings,
) -> Iterator[str]:
    if maps:
        yield "<h2>Spectra</h2><p>The FFT magnitude of each dimension over the first "
        yield f"{settings.length} steps, {_NORMALIZED[settings.normalize]}, averaged over "
        yield f"episodes. Padding of shorter episodes: {settings.padding}.</p>"
    for similar, heading in zip(maps, headings, strict=True):
        own = [styles[name] for name in similar.names]
        spectra = np.stack([prints[name].magnitudes for name in similar.names], axis=1)
        dimensions = prints[similar.names[0]].dimensions
        yield heading + _legend(own)
        if len(dimensions) > _MOST_SPECTRA:
            yield f"<p>These are the {_MOST_SPECTRA} of {len(dimensions)} dimensions in which the "
            yield "agents differ most. All are in fingerprints.npz.</p>"
        differences = spectra.var(axis=1).sum(axis=1)
        yield '<div class="spectra">'
        for index in sorted(np.argsort(-differences, kind="stable")[:_MOST_SPECTRA]):
            yield charts.spectrum_chart(dimensions[index], own, spectra[index], settings.length)
        yield "</div>"


def _videos(grids: Mapping[Path, Sequence[str]], styles: Mapping[str, Style]) -> Iterator[str]:
    if grids:
        yield f"<h2>Side by side</h2><p>The first episode, for at most {CLIP_STEPS} steps.</p>"
    for path, names in grids.items():
        data = base64.b64encode(path.read_bytes()).decode()
        yield f'<video controls loop muted autoplay src="data:video/mp4;base64,{data}"></video>'
        yield f"<p>{', '.join(f'{styles[name].number}. {_own(name)}' for name in names)}</p>"


def _legend(styles: Sequence[Style]) -> str:
    items = "".join(f"<span>{charts.swatch(style)}{_own(style.name)}</span>" for style in styles)
    return f'<p class="legend">{items}</p>'


def _heading(envs: Sequence[str]) -> str:
    return f"<h3>{', '.join(map(_own, dict.fromkeys(envs)))}</h3>"


def _own(text: str) -> str:
    """A user's text, which can neither be markup nor reverse the writing around it."""
    return f"<bdi>{escape(text)}</bdi>"
