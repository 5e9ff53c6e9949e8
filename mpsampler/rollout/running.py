"""A rollout from start to end."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mpsampler.data.arguments import one_of, whole_number
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.envs.adapters.vector import is_vector
from mpsampler.errors import as_value_error
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.ipc.system import host
from mpsampler.rollout import resuming
from mpsampler.rollout.agents.envs import built, spec_as_json
from mpsampler.rollout.agents.layers import with_hooks
from mpsampler.rollout.agents.loading import LoadedAgent, open_agent
from mpsampler.rollout.episodes import BACKENDS, Budget, EpisodeRunner, RecordedEpisode, Resets
from mpsampler.rollout.outputs import RolloutProgress, Writer, open_writer
from mpsampler.rollout.recording import StepRecorder, state_function
from mpsampler.rollout.summary import RolloutStats, RolloutSummary
from mpsampler.rollout.video.encoding import check_video_support
from mpsampler.rollout.video.monitor import OVERLAYS, Monitor, record_one_episode, rendering
from mpsampler.store import StoreWriter
from mpsampler.store.episodes import without_infos
from mpsampler.store.files import PathLike, check_writable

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
    reset_seeds: Sequence[int] | None = None,
    reset_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    workers: int | None = None,
    backend: str | None = None,
    out: PathLike | None = None,
    save_info: bool = False,
    save_state: str | Callable[[Any], Any] | None = None,
    save_frames: bool = False,
    save_activations: bool = False,
    allow_pickle: bool = False,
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

    ``env`` may also be an env's class or factory, and ``save_state`` a function of the env.
    ``progress`` shows a bar if standard error is a terminal.

    Raises:
        ValueError: For bad input. Earlier output is then as it was.
        OSError: If the output cannot be written.
        WorkerError: If the env or the policy fails.
    """
    path = None if out is None else _output_path("--out", out)
    film = None if video is None else _output_path("--video", video)
    resets = _resets(seed, reset_seeds, reset_options)
    budget = _budget(steps, episodes, resets.listed)
    workers = None if workers is None else whole_number("workers", workers)
    overlay = overlay.split(",") if isinstance(overlay, str) else list(overlay)
    backend = backend or ("local" if render else "multiprocessing")
    one_of("backend", backend, *BACKENDS)
    for item in overlay:
        one_of("overlay", item, *OVERLAYS)
    is_pickle = path is not None and path.suffix.lower() == ".pkl"
    layout = "shelf" if use_shelve else "pickle" if is_pickle else "store"
    extras = {
        "save_state": save_state,
        "save_frames": save_frames,
        "save_activations": save_activations,
    }
    needs_out = {"resume": resume, "save_info": save_info, "use_shelve": use_shelve, **extras}
    for name, given in {**needs_out, "track_progress": track_progress}.items():
        if given and not path:
            raise ValueError(f"--{name.replace('_', '-')} needs --out.")
    for wrong, message in (
        (resume and overwrite, "--resume and --overwrite contradict each other."),
        (resume and layout != "store", "--resume needs a store: RLlib's layouts keep no seed."),
        (save_activations and layout != "store", "--save-activations needs a store."),
        (overlay and not (monitor or film), "--overlay needs --video or --monitor."),
        (min_frames is not None and not film, "--min-frames needs --video, the file to write."),
        (film and film.suffix.lower() not in (".mp4", ".gif"), "--video must end in .mp4 or .gif."),
        (film and film == path, "--video and --out name the same file."),
        (render and monitor, "--render and --monitor need different render modes. Choose one."),
        (render and save_frames, "--render and --save-frames need different render modes."),
        (render and (backend != "local" or (workers or 1) > 1), "--render takes one local worker."),
        (render and not _has_display(), "--render needs a display. Use --video instead."),
    ):
        if wrong:
            raise ValueError(message)
    min_frames = whole_number("min_frames", 1 if min_frames is None else min_frames)
    if monitor or film:
        check_video_support()
    with as_value_error("Cannot use --save-state"):
        state = state_function(save_state) if save_state else None
    recorder = StepRecorder(video=monitor, frames=save_frames, state=state, with_infos=save_info)
    agent = open_agent(
        checkpoint, run=run, env=env, config=config, explore=explore, allow_pickle=allow_pickle
    )
    filmed = rendering(agent, "rgb_array") if film or recorder.renders else agent
    acting = rendering(agent, "human") if render else filmed if recorder.renders else agent
    acting = _with_activations(acting) if save_activations else acting
    kept_infos = None if save_info else recorder.keys
    if workers is None and backend != "ray":
        workers = 1 if backend == "local" else usable_cpus()

    def start(budget: Budget) -> EpisodeRunner:
        return EpisodeRunner(
            acting,
            resets,
            backend=backend,
            workers=workers and int(min(workers, budget.total)),
            most_steps=budget.steps or None,
            recorder=recorder,
        )

    with contextlib.ExitStack() as stack:
        writer = None
        if path:
            infos = save_info or bool(recorder.keys)
            flags = {"resume": resume, "overwrite": overwrite, "allow_pickle": allow_pickle}
            writer = stack.enter_context(open_writer(path, layout, save_info=infos, **flags))
        store = writer if isinstance(writer, StoreWriter) else None
        resumed = store and store.resumed
        if resumed and not Resets.of_store(resumed):
            raise ValueError(f"Cannot resume: the episodes in {path} have no seeds of their own.")
        if resumed and seed is None:
            resets = resets._replace(seed=resumed["seed"])
        budget = budget or (resumed and _budget(**resumed["budget"])) or Budget(DEFAULT_STEPS, None)
        stats = RolloutStats()
        if store:
            # Those that are off are left out, as stores of format 1 do not know them.
            optional: dict[str, Any] = {
                **extras,
                "reset_seeds": resets.seeds,
                "reset_options": resets.options,
            }
            with built(agent.env) as made:
                optional["vector_env"] = is_vector(made)
            settings = resuming.settings_of(
                agent,
                explore=explore,
                save_info=save_info,
                monitor=monitor,
                **{name: value for name, value in optional.items() if value},
            )
            if resumed:
                settings = resuming.continued_settings(resumed, resets.seed, settings, config or {})
                for gap in list(store.gaps):
                    with contextlib.closing(start(Budget(None, gap.stop))) as runner:
                        store.fill(gap, _again(gap, runner, kept_infos))
                stats = resuming.count_kept(store.stored(), budget)
                store.keep(stats.count)
            store.describe(
                checkpoint=os.fspath(checkpoint),
                seed=resets.seed,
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
            most = budget.steps or None
            record_one_episode(
                film, filmed, resets, overlay=overlay, min_frames=min_frames, most_steps=most
            )

        if budget.used(stats.count, stats.steps) < budget.total:
            runner = start(budget)
            stack.callback(runner.close)
            bar = RolloutProgress(budget, path if track_progress else None, progress)
            stack.callback(bar.close)
            bar.show(stats)
            try:
                for group in runner.run(budget, stats.count, stats.steps):
                    _save(group, stats, writer, kept_infos, videos, runner.fps)
                    bar.show(stats)
            except (KeyboardInterrupt, OSError) as error:
                if store and stats.count:
                    error.add_note(
                        f"{path} keeps the finished episodes, and --resume goes on from them."
                    )
                if stats.count and isinstance(error, KeyboardInterrupt):
                    error.add_note(f"\n{stats.summary(resets.seed)}")
                raise
        if store:
            store.finish()
    return stats.summary(resets.seed)


def _save(
    group: list[RecordedEpisode],
    stats: RolloutStats,
    writer: Writer | None,
    kept_infos: list[str] | None,
    videos: Monitor | None,
    fps: float,
) -> None:
    for recorded in group:
        episode = recorded.episode
        if videos:  # first, so that a resumed run leaves no episode without its video
            videos.add(recorded, fps)
        if writer:
            writer.add(episode if kept_infos is None else without_infos(episode, kept_infos))
        stats.add(episode)
    if isinstance(writer, StoreWriter):
        writer.flush()


def _again(gap: range, runner: EpisodeRunner, kept_infos: list[str] | None) -> Iterator[AnyBatch]:
    for group in runner.run(Budget(None, gap.stop), gap.start):
        for episode, _ in group:
            yield episode if kept_infos is None else without_infos(episode, kept_infos)


def _output_path(flag: str, name: PathLike) -> Path:
    path = Path(name).expanduser()
    if path.name in ("", ".."):
        raise ValueError(f"{flag} needs a name of its own, not {os.fspath(name)!r}.")
    return path


def _resets(seed: int | None, seeds: Sequence[int] | None, options: Any) -> Resets:
    seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
    if seeds is not None:
        seeds = [whole_number("reset_seeds", own, 0) for own in seeds]
    if isinstance(options, tuple):
        options = list(options)
    each = options if isinstance(options, list) else [options]
    if not all(isinstance(own, Mapping | None) for own in each):
        raise ValueError("reset_options must be a dict, or a list with one for each episode.")
    if seeds is not None and isinstance(options, list) and len(seeds) != len(options):
        raise ValueError(f"There are {len(seeds)} reset_seeds, but {len(options)} reset_options.")
    resets = Resets(seed, seeds, options)
    if resets.listed == 0:
        raise ValueError("The list of reset_seeds or reset_options is empty.")
    return resets


def _budget(
    steps: int | None = None, episodes: int | None = None, listed: int | None = None
) -> Budget | None:
    """As in ``rllib rollout``, 0 episodes leaves it to the steps, and 0 steps is no limit."""
    steps = None if steps is None else whole_number("steps", steps, 0)
    episodes = whole_number("episodes", episodes or 0, 0) or listed
    if listed and episodes and episodes > listed:
        raise ValueError(f"--episodes is {episodes}, but resets are listed for only {listed}.")
    if episodes:
        return Budget(None, episodes)
    return None if steps is None else Budget(steps, None)


def _with_activations(agent: LoadedAgent) -> LoadedAgent:
    policy = with_hooks(agent.policy, record=True)
    if policy is None:
        raise ValueError(f"--save-activations needs torch layers, and {agent.algorithm} has none.")
    return dataclasses.replace(agent, policy=policy)


def _has_display() -> bool:
    if os.environ.get("SDL_VIDEODRIVER") not in (None, "", "offscreen"):
        return True
    return host.has_display()
