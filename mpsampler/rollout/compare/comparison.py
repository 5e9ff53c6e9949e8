"""A comparison from start to end."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from mpsampler.data.arguments import one_of, optional_limit, whole_number
from mpsampler.errors import one_line
from mpsampler.rollout.agents.sources import digest_of_installation
from mpsampler.rollout.compare import folders
from mpsampler.rollout.compare.agent_list import Agents, read_agents
from mpsampler.rollout.compare.charts import Style
from mpsampler.rollout.compare.clips import CLIPS_PER_GRID, write_grid
from mpsampler.rollout.compare.evaluation import Evaluation
from mpsampler.rollout.compare.fingerprints import similarity_maps
from mpsampler.rollout.compare.playing import Player
from mpsampler.rollout.compare.report import write_report
from mpsampler.rollout.compare.results import (
    COLUMNS,
    Comparison,
    Result,
    Settings,
    summarise,
    write_csv,
    write_fingerprints,
)
from mpsampler.rollout.compare.spectra import NORMALIZATIONS, PADDINGS
from mpsampler.rollout.compare.statistics import DIFFERENCE_COLUMNS, GROUP_COLUMNS
from mpsampler.rollout.episodes import BACKENDS
from mpsampler.store.files import PathLike, discard

_log = logging.getLogger("mpsampler")


def compare_agents(
    agents: Agents,
    out: PathLike,
    *,
    env: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    workers: int | None = None,
    backend: str = "multiprocessing",
    explore: bool = False,
    max_episode_length: int | None = None,
    length: int = 256,
    padding: Literal["mean", "zeros", "last", "repeat"] = "mean",
    normalize: Literal["std", "range", "none"] = "std",
    activations: bool = False,
    video: bool = True,
    force_rewrite: bool = False,
    allow_pickle: bool = False,
) -> Comparison:
    """Run agents on the same episodes, and write a report, a CSV and fingerprints to ``out``.

    Each agent of a list has a ``name`` and a ``path``, and may have the other keys:

    - ``name``: any text on one line. Agents may share one, as the runs of a group.
    - ``path``: the agent, or a list of runs. Files and modules are looked for beside the list.
    - ``env_name``: an id or ``module:factory``. It replaces a checkpoint's env, and the other kinds
      of agent need it.
    - ``env_config``: the env's arguments, merged over a checkpoint's.
    - ``wrapper``: a ``module:callable`` from an env to an env, or a list of them, innermost first.
    - ``vec_normalize``: the saved ``VecNormalize`` of a Stable-Baselines3 model, or false.
    - ``unit_mask``: by torch layer, the units or channels to silence as ``{"ablate": [3, 7]}``, or
      a 0 or 1 for each unit. A wrong name gets the list of layers.
    - ``run_name``: the algorithm that you expect, such as "PPO". Any other is an error.

    Args:
        agents: Paths of agents, a YAML or JSON file, or the list that it would hold.
        out: A folder. Episodes that an earlier comparison finished there are reused, unless the
            agent, a setting that affects them, its or its env's code, or an installed package
            has changed.
        env: The ``env_name`` of agents that have none.
        episodes: How many each agent runs. Episode k is seeded from ``(seed, k)``.
        workers: The number of processes; by default one for each CPU. It changes no result.
        backend: "multiprocessing", "ray", or "local" for one worker in this process. It changes no
            result either.
        explore: Whether agents sample actions as in training, instead of taking the best.
        max_episode_length: Episodes are truncated here, unless the agent or env does so sooner.
        length: Episodes are cut or padded to this many steps for their fingerprints. In those, a
            sine that fills the length peaks at its amplitude, a discrete value counts as a number,
            an array of over 1,024 values is averaged over blocks, and text is left out.
        padding: What fills up a shorter episode. "mean" adds no motion, and scales the result to
            the power at full length. The others go on with zeros, the last value, or the start.
        normalize: How each dimension of each episode is scaled before its FFT: to standard
            scores, to the range 0 to 1, or not at all.
        activations: Whether to store the outputs of each policy's layers with its episodes.
        video: Whether to film each agent's first episode.
        force_rewrite: Whether to run every agent again.
        allow_pickle: Whether the agents' files may run code that they hold or name. The modules
            that a list names need no permission, so read a stranger's list as you would a script.

    Returns:
        A row for each agent, in the list's order. An agent that fails does not stop the others.
        It is logged as a warning, and its row's ``"error"`` gives the cause.

    Raises:
        ValueError: Before anything runs, if the list, a setting or ``out`` is unusable.
        OSError: If ``out`` cannot be written.
    """
    one_of("normalize", normalize, *NORMALIZATIONS)
    one_of("padding", padding, *PADDINGS)
    one_of("backend", backend, *BACKENDS)
    settings = Settings(
        episodes=whole_number("episodes", episodes),
        seed=whole_number("seed", seed, 0),
        explore=bool(explore),
        max_episode_length=optional_limit("max_episode_length", max_episode_length),
        activations=bool(activations),
        length=whole_number("length", length, 8),
        padding=padding,
        normalize=normalize,
        video=bool(video),
        force_rewrite=bool(force_rewrite),
        allow_pickle=bool(allow_pickle),
        installation=digest_of_installation(),
    )
    workers = None if workers is None else whole_number("workers", workers)
    if not os.fspath(out):
        raise ValueError("out is empty, but must name a folder.")
    specs, home = read_agents(agents, env)
    folder = Path(out).absolute()
    results = [Result(spec, folders.folder_of(folder, spec.name)) for spec in specs]
    with folders.claimed(folder):
        with _importing_from(home):
            _evaluate(results, settings, backend, workers)
        return _write_outputs(folder, results, settings)


def _evaluate(results: list[Result], settings: Settings, backend: str, workers: int | None) -> None:
    with contextlib.ExitStack() as stack:
        evaluations = [Evaluation(result, settings) for result in results]
        for evaluation in evaluations:
            stack.callback(evaluation.close)
        most_workers = len(results) * settings.episodes
        player = stack.enter_context(Player(backend, workers, most_workers, settings.seed))
        player.play(task for evaluation in evaluations for task in evaluation.tasks())


@contextlib.contextmanager
def _importing_from(home: Path) -> Iterator[None]:
    """Workers copy the path when they start, which may be before an agent asks for a module."""
    before = list(sys.path)
    sys.path[:] = [str(home), *before, os.getcwd()]
    try:
        yield
    finally:
        sys.path[:] = before


def _write_outputs(out: Path, results: list[Result], settings: Settings) -> Comparison:
    grids = _write_grids(out, results)
    maps = similarity_maps({r.spec.name: r.fingerprint for r in results if r.fingerprint})
    rows = summarise(results, maps)
    for row in rows:
        if row["error"] or row["note"]:
            _log.warning("%r: %s", row["name"], row["error"] or row["note"])
    write_csv(out / "summary.csv", COLUMNS, rows)
    write_csv(out / "differences.csv", DIFFERENCE_COLUMNS, rows.differences)
    write_csv(out / "groups.csv", GROUP_COLUMNS, rows.groups)
    write_fingerprints(out / "fingerprints.npz", results, settings)
    write_report(out / "report.html", results, rows, maps, grids, settings)
    return rows


def _write_grids(out: Path, results: list[Result]) -> dict[Path, list[str]]:
    filmed = [(number, r, r.clip) for number, r in enumerate(results, 1) if r.clip is not None]
    grids = {}
    for start in range(0, len(filmed), CLIPS_PER_GRID):
        page = filmed[start : start + CLIPS_PER_GRID]
        path = out / f"grid-{start // CLIPS_PER_GRID + 1}.mp4"
        try:
            write_grid(path, {f"{n}. {Style(n, r.spec.name).label}": clip for n, r, clip in page})
        except Exception as error:  # the numbers are still worth a report
            for _, result, _ in page:
                result.notes.append(f"No video: {one_line(error)}")
        else:
            grids[path] = [result.spec.name for _, result, _ in page]
    for path in out.glob("grid-*.mp4"):
        if path not in grids and path.stem.removeprefix("grid-").isdigit():
            discard(path)  # it shows an earlier list's agents
    return grids
