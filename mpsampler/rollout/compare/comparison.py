"""A comparison from start to end."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mpsampler.common.errors import one_line
from mpsampler.common.files import PathLike
from mpsampler.data.arguments import one_of, optional_limit, whole_number
from mpsampler.ipc.resources import usable_cpus
from mpsampler.rollout.compare import folders
from mpsampler.rollout.compare.charts import Mark
from mpsampler.rollout.compare.clips import CLIPS_PER_GRID, write_grid
from mpsampler.rollout.compare.fingerprints import families_of
from mpsampler.rollout.compare.listing import read_listing
from mpsampler.rollout.compare.pool import Pool
from mpsampler.rollout.compare.report import write_report
from mpsampler.rollout.compare.results import (
    Result,
    Settings,
    summarise,
    write_csv,
    write_fingerprints,
)
from mpsampler.rollout.compare.schedule import run_trials
from mpsampler.rollout.compare.spectra import NORMALIZATIONS
from mpsampler.rollout.compare.trials import Trial

_log = logging.getLogger("mpsampler")


def compare_agents(
    agents: PathLike | Sequence[Mapping[str, Any]],
    out: PathLike,
    *,
    episodes: int = 10,
    seed: int = 0,
    workers: int | None = None,
    explore: bool = False,
    max_episode_length: int | None = None,
    length: int = 256,
    normalize: Literal["std", "range", "none"] = "std",
    activations: bool = False,
    video: bool = True,
    force_rewrite: bool = False,
) -> list[dict[str, Any]]:
    """Run agents on the same episodes, and write a report, a CSV and fingerprints to ``out``.

    Loading an agent may unpickle it or import its code, so list only agents that you trust.

    Args:
        agents: A YAML or JSON file, or the list that it would hold: a ``name`` and a ``path`` for
            each agent, and optionally ``env_name`` and ``run_name``.
        out: A folder. Episodes that an earlier comparison finished there are reused, unless the
            agent or a setting that affects them has changed.
        episodes: How many each agent runs. Episode k is seeded from ``(seed, k)``.
        workers: The number of processes; by default one for each CPU. It changes no result.
        explore: Whether agents sample actions as in training, instead of taking the best.
        max_episode_length: Episodes are truncated here, unless the agent or env does so sooner.
        length: Episodes are cut or padded to this many steps for their fingerprints.
        normalize: How each dimension of each episode is scaled before its FFT.
        activations: Whether to store the outputs of each policy's layers with its episodes.
        video: Whether to film each agent's first episode.
        force_rewrite: Whether to run every agent again.

    Returns:
        The rows of the CSV, in the list's order. An agent that fails does not stop the others:
        it is logged as a warning, and its row's ``"error"`` gives the cause.

    Raises:
        ValueError: Before anything runs, if the list, a setting or ``out`` is unusable.
        OSError: If ``out`` cannot be written.
    """
    one_of("normalize", normalize, *NORMALIZATIONS)
    settings = Settings(
        episodes=whole_number("episodes", episodes),
        seed=whole_number("seed", seed, 0),
        explore=bool(explore),
        max_episode_length=optional_limit("max_episode_length", max_episode_length),
        activations=bool(activations),
        length=whole_number("length", length, 8),
        normalize=normalize,
        video=bool(video),
        force_rewrite=bool(force_rewrite),
    )
    workers = usable_cpus() if workers is None else whole_number("workers", workers)
    if not os.fspath(out):
        raise ValueError("out is empty, but must name a folder.")
    entries, home = read_listing(agents)
    folder = Path(out).absolute()
    results = [Result(entry, folders.folder_of(folder, entry.name)) for entry in entries]
    with folders.claimed(folder):
        with _importing_from(home), Pool(workers, settings.seed) as pool:
            run_trials([Trial(result, settings, workers) for result in results], pool)
        return _write_outputs(folder, results, settings)


@contextlib.contextmanager
def _importing_from(home: Path) -> Iterator[None]:
    """Workers copy the path when they start, which may be before an agent asks for a module."""
    before = list(sys.path)
    sys.path[:] = [str(home), *before, os.getcwd()]
    try:
        yield
    finally:
        sys.path[:] = before


def _write_outputs(out: Path, results: list[Result], settings: Settings) -> list[dict[str, Any]]:
    grids = _write_grids(out, results)
    families = families_of({r.entry.name: r.fingerprint for r in results if r.fingerprint})
    rows = summarise(results, families)
    for row in rows:
        if row["error"] or row["note"]:
            _log.warning("%r: %s", row["name"], row["error"] or row["note"])
    write_csv(out / "summary.csv", rows)
    write_fingerprints(out / "fingerprints.npz", results, settings)
    write_report(out / "report.html", results, rows, families, grids, settings)
    return rows


def _write_grids(out: Path, results: list[Result]) -> dict[Path, list[str]]:
    filmed = [(number, r, r.clip) for number, r in enumerate(results, 1) if r.clip is not None]
    grids = {}
    for start in range(0, len(filmed), CLIPS_PER_GRID):
        page = filmed[start : start + CLIPS_PER_GRID]
        path = out / f"grid-{start // CLIPS_PER_GRID + 1}.mp4"
        try:
            write_grid(path, {f"{n}. {Mark(n, r.entry.name).label}": clip for n, r, clip in page})
        except Exception as error:  # the numbers are still worth a report
            for _, result, _ in page:
                result.notes.append(f"No video: {one_line(error)}")
        else:
            grids[path] = [result.entry.name for _, result, _ in page]
    for path in out.glob("grid-*.mp4"):
        if path not in grids and path.stem.removeprefix("grid-").isdigit():
            path.unlink()  # it shows an earlier list's agents
    return grids
