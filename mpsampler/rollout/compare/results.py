"""The settings and findings of a comparison, and the CSV and npz files that hold them."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.rollout.compare import statistics
from mpsampler.rollout.compare.agent_list import AgentSpec
from mpsampler.rollout.compare.fingerprints import Fingerprint, SimilarityMap
from mpsampler.rollout.compare.groups import Run, find_groups
from mpsampler.rollout.intervals import mean_interval
from mpsampler.store.files import replacing

FINGERPRINTS_VERSION = 1

COLUMNS = (
    *("name", "env", "algorithm", "episodes", "mean_return", "ci_low", "ci_high", "mean_length"),
    *("period", "nearest", "distance", "reused", "folder", "note", "error", "group"),
)


@dataclass(frozen=True)
class Settings:
    """The arguments of ``compare_agents`` that are the same for every agent.

    Attributes:
        installation: A digest of the packages that are installed.
    """

    episodes: int
    seed: int
    explore: bool
    max_episode_length: int | None
    activations: bool
    length: int
    padding: str
    normalize: str
    video: bool
    force_rewrite: bool
    allow_pickle: bool
    installation: str


@dataclass
class Result:
    """What is known of one agent. In the end it has either a ``fingerprint`` or an ``error``."""

    spec: AgentSpec
    folder: Path
    env: str | None = None
    algorithm: str | None = None
    run: Run | None = None
    reused: bool = False
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    curve: Array | None = None
    clip: Path | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None


class Comparison(list[dict[str, Any]]):
    """The rows of ``summary.csv``, one for each agent, with None for what is unknown.

    These files lie beside ``report.html``:

    - ``summary.csv``: each agent's mean return and interval, mean length, ``period``, the
      ``nearest`` fingerprint, its ``group`` and ``folder``, and any ``note`` or ``error``.
    - ``differences.csv``: ``a`` minus ``b``, its interval, the wins, ties and losses, and the
      ``better`` one if that is clear.
    - ``groups.csv``: each group's interquartile mean (``iqm``) and interval.
    - ``fingerprints.npz``: for agent ``names[i]``, ``returns_i``, ``dimensions_i``, and
      ``magnitudes_i`` with a column for each of ``frequencies``.
    - ``grid-1.mp4`` and so on: the first 300 steps of the first episode, 16 agents to a video.
    - ``agents/<id>/episodes/``: a store of the agent's episodes.

    In the CSV files, text that a spreadsheet would run as a formula starts with an added ``'``.

    Attributes:
        differences: The rows of ``differences.csv``: one for each two agents, or groups of runs,
            of one env.
        groups: The rows of ``groups.csv``: one for each group of runs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.differences: list[dict[str, Any]] = []
        self.groups: list[dict[str, Any]] = []


def summarise(results: Sequence[Result], maps: Sequence[SimilarityMap]) -> Comparison:
    nearest = {name: similar.nearest(name) for similar in maps for name in similar.names}
    rows = Comparison()
    for result in results:
        row: dict[str, Any] = dict.fromkeys(COLUMNS)
        row.update(name=result.spec.name, env=result.env or result.spec.env_name)
        row.update(algorithm=result.algorithm, reused=result.reused, error=result.error)
        if result.fingerprint is not None:
            interval = [None if math.isnan(end) else end for end in mean_interval(result.returns)]
            row["mean_return"], row["ci_low"], row["ci_high"] = interval
            row["nearest"], row["distance"] = nearest.get(result.spec.name) or (None, None)
            row.update(
                episodes=len(result.returns),
                mean_length=float(np.mean(result.lengths)),
                period=result.fingerprint.period,
                folder="/".join(result.folder.parts[-2:]),
                note=" ".join(result.notes) or None,
            )
        rows.append(row)
    for env in dict.fromkeys(result.env for result in results if result.fingerprint):
        _add_statistics(rows, str(env), [r for r in results if r.fingerprint and r.env == env])
    return rows


def _add_statistics(rows: Comparison, env: str, results: Sequence[Result]) -> None:
    by_name = {row["name"]: row for row in rows}
    returns = {result.spec.name: np.array(result.returns) for result in results}
    groups, notes = find_groups({result.spec.name: result.run for result in results if result.run})
    for name, note in notes.items():
        by_name[name]["note"] = " ".join(filter(None, (by_name[name]["note"], note)))
    scores = {}
    for group, names in groups.items():
        scores[group] = np.array([returns[name].mean() for name in names])
        for name in names:
            by_name[name]["group"] = group
    summaries, differences = statistics.compare_groups(env, scores)
    rows.groups += summaries
    rows.differences += differences + statistics.paired_differences(env, returns)


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> None:
    # Excel needs the mark to read UTF-8. Quotes keep a semicolon from starting a cell where that
    # is the separator.
    with (
        replacing(path, or_beside=True) as draft,
        draft.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        writer.writerows([_as_cell(row[column]) for column in columns] for row in rows)


def _as_cell(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula, even inside quotes."""
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()  # an error may quote any file name
    is_formula = text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20"))
    return f"'{text}" if is_formula else text


def write_fingerprints(path: Path, results: Sequence[Result], settings: Settings) -> None:
    """Arrays are keyed by the agent's position in ``names``, as a name may hold any character."""
    done = [(result, own) for result in results if (own := result.fingerprint) is not None]
    arrays: dict[str, Any] = {
        "format_version": FINGERPRINTS_VERSION,
        "normalize": settings.normalize,
        "padding": settings.padding,
        "frequencies": np.fft.rfftfreq(settings.length),
        "names": _texts([result.spec.name for result, _ in done]),
        "periods": np.array([own.period or math.nan for _, own in done]),
    }
    for index, (result, own) in enumerate(done):
        arrays[f"dimensions_{index}"] = _texts(own.dimensions)
        arrays[f"magnitudes_{index}"] = own.magnitudes
        arrays[f"returns_{index}"] = np.array(result.returns)
    with replacing(path, or_beside=True) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _texts(texts: Sequence[str]) -> Array:
    return np.array(texts, np.str_)


def format_number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
