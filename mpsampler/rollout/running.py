"""A rollout from start to end."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from mpsampler.common.files import PathLike, check_writable, replacing
from mpsampler.data.arguments import one_of, whole_number
from mpsampler.ipc.resources import usable_cpus
from mpsampler.rollout import resuming
from mpsampler.rollout.agents import open_agent
from mpsampler.rollout.episodes import without_infos
from mpsampler.rollout.filming import OVERLAYS, Monitor, film_one_episode, rendering
from mpsampler.rollout.names import spec_as_json
from mpsampler.rollout.old_files import PickleWriter, ShelfWriter
from mpsampler.rollout.playing import BACKENDS, Budget, Player
from mpsampler.rollout.store import StoreWriter
from mpsampler.rollout.summary import RolloutSummary, Tally
from mpsampler.rollout.video import check_video_support

__all__ = ["DEFAULT_STEPS", "run_rollout"]

DEFAULT_STEPS = 10_000


def run_rollout(
    checkpoint: PathLike,
    *,
    run: str | None = None,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    explore: bool = False,
    steps: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    backend: str | None = None,
    out: PathLike | None = None,
    save_info: bool = False,
    use_shelve: bool = False,
    track_progress: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    monitor: bool = False,
    video: PathLike | None = None,
    min_frames: int | None = None,
    overlay: Sequence[str] = (),
    render: bool = False,
    progress: bool = False,
) -> RolloutSummary:
    """Do what ``mpsampler rollout`` does. Each argument is the flag of the same name.

    ``env`` may also be an env's class or factory, and ``progress`` shows a bar if
    standard error is a terminal.

    Raises:
        ValueError: For bad input. Earlier output is then as it was.
        OSError: If the output cannot be written.
        WorkerError: If the env or the policy fails.
    """
    path = None if out is None else _output_path("--out", out)
    film = None if video is None else _output_path("--video", video)
    budget = _budget(steps, episodes)
    seed = None if seed is None else whole_number("seed", seed, 0)
    workers = None if workers is None else whole_number("workers", workers)
    overlay = overlay.split(",") if isinstance(overlay, str) else list(overlay)
    backend = backend or ("local" if render else "multiprocessing")
    one_of("backend", backend, *BACKENDS)
    for item in overlay:
        one_of("overlay", item, *OVERLAYS)
    old_layout = use_shelve or (path is not None and path.suffix.lower() == ".pkl")
    for wrong, message in (
        (resume and overwrite, "--resume and --overwrite contradict each other."),
        (resume and old_layout, "--resume needs a store: a .pkl file or a shelf keeps no seed."),
        (resume and not path, "--resume needs --out."),
        (save_info and not path, "--save-info needs --out."),
        (use_shelve and not path, "--use-shelve needs --out."),
        (track_progress and not path, "--track-progress needs --out."),
        (overlay and not (monitor or film), "--overlay needs --video or --monitor."),
        (min_frames is not None and not film, "--min-frames needs --video, the file to write."),
        (film and film.suffix.lower() not in (".mp4", ".gif"), "--video must end in .mp4 or .gif."),
        (film and film == path, "--video and --out name the same file."),
        (render and monitor, "--render and --monitor need different render modes. Choose one."),
        (render and (backend != "local" or (workers or 1) > 1), "--render takes one local worker."),
        (render and not _has_display(), "--render needs a display. Use --video instead."),
    ):
        if wrong:
            raise ValueError(message)
    min_frames = whole_number("min_frames", 1 if min_frames is None else min_frames)
    if monitor or film:
        check_video_support()
    agent = open_agent(checkpoint, run=run, env=env, config=config, explore=explore)
    filmed = rendering(agent, "rgb_array") if monitor or film else agent
    played_by = rendering(agent, "human") if render else filmed if monitor else agent

    with contextlib.ExitStack() as stack:
        writer: StoreWriter | PickleWriter | ShelfWriter | None = None
        if path and old_layout:
            kind = ShelfWriter if use_shelve else PickleWriter
            writer = kind(path, overwrite=overwrite, save_info=save_info)
        elif path:
            writer = StoreWriter(path, resume=resume, overwrite=overwrite)
        if writer:
            stack.callback(writer.close)
        store = writer if isinstance(writer, StoreWriter) else None
        resumed = store and store.resumed
        if seed is None:
            seed = resumed["seed"] if resumed else secrets.randbits(31)
        budget = budget or (resumed and _budget(**resumed["budget"])) or Budget(DEFAULT_STEPS, None)
        tally = Tally()
        if store:
            settings = resuming.settings_of(
                agent, explore=explore, save_info=save_info, monitor=monitor
            )
            if resumed:
                then = {"seed": resumed["seed"], **resumed["settings"]}
                resuming.check_same(then, {"seed": seed, **settings})
                tally = resuming.count_kept(store.stored(), budget)
            store.describe(
                checkpoint=os.fspath(checkpoint),
                seed=seed,
                budget=budget._asdict(),
                settings=settings,
                env_spec=spec_as_json(agent.env, agent.horizon),
            )

        videos = Monitor(path, overlay, may_replace=overwrite or bool(resumed)) if monitor else None
        if film and not (resumed and film.is_file()):
            if film.is_file() and not overwrite:
                advice = "Choose" if resume else "Use --overwrite, or"
                raise ValueError(f"{film} exists. {advice} another name.")
            if store and path and film.resolve().is_relative_to(path.resolve()):
                store.mark()
            check_writable(film)
            film_one_episode(
                film, filmed, seed, overlay=overlay, min_frames=min_frames, most_steps=budget.steps
            )

        if budget.used(tally.count, tally.steps) < budget.total:
            if workers is None and backend != "ray":
                workers = 1 if backend == "local" else usable_cpus()
            player = Player(
                played_by,
                seed,
                backend=backend,
                workers=workers and min(workers, budget.total),
                most_steps=budget.steps,
                filming=monitor,
            )
            stack.callback(player.close)
            report = stack.enter_context(
                _progress(budget, path if track_progress else None, progress)
            )
            report(tally)
            try:
                for played in player.play(budget, tally.count, tally.steps):
                    if videos:  # first, so that a resumed run leaves no episode without its video
                        videos.add(played, player.fps)
                    if writer:
                        writer.add(played.episode if save_info else without_infos(played.episode))
                    tally.add(played.episode)
                    report(tally)
                    del played  # it views the sampler's memory, which the next call can then reuse
            except (KeyboardInterrupt, OSError) as error:
                if store and tally.count:
                    error.add_note(
                        f"{path} keeps the finished episodes, and --resume completes it."
                    )
                raise
        if store:
            store.finish(tally.count)
    return tally.summary(seed)


def _output_path(flag: str, name: PathLike) -> Path:
    path = Path(name).expanduser()
    if path.name in ("", ".."):
        raise ValueError(f"{flag} needs a name of its own, not {os.fspath(name)!r}.")
    return path


def _budget(steps: int | None = None, episodes: int | None = None) -> Budget | None:
    """As in ``rllib rollout``, 0 episodes leaves it to the steps."""
    if episodes is not None and (episodes := whole_number("episodes", episodes, 0)):
        return Budget(None, episodes)
    return None if steps is None else Budget(whole_number("steps", steps), None)


def _has_display() -> bool:
    names = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
    return sys.platform != "linux" or any(map(os.environ.get, names))


@contextlib.contextmanager
def _progress(budget: Budget, out: Path | None, show: bool) -> Iterator[Callable[[Tally], None]]:
    unit = "steps" if budget.episodes is None else "episodes"
    file = out and out.with_name(f"__progress_{out.name}")
    bar: Any = None

    def report(tally: Tally) -> None:
        done = budget.used(tally.count, tally.steps)
        if bar is not None:
            bar.update(done - bar.pos)
        if file:
            with replacing(file, sync=False) as draft:
                draft.write_text(f"{done} / {budget.total} {unit} completed\n")

    with contextlib.ExitStack() as stack:
        if file:
            stack.callback(file.unlink, missing_ok=True)
        if show and sys.stderr.isatty():
            bar = stack.enter_context(
                click.progressbar(
                    length=budget.total, label=unit.title(), show_pos=True, file=sys.stderr
                )
            )
        yield report
