"""``mpsampler train``."""

import contextlib
import math
import pkgutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from mpsampler import SamplerError
from mpsampler.data.episode_log import summarise
from mpsampler.envs.resolver import name_of_env
from mpsampler.errors import one_line
from mpsampler.ipc.signals import StopSignals
from mpsampler.store.files import discard, locked, remove_drafts
from mpsampler.train import registry
from mpsampler.train.config.files import source_name
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.config.presets import PRESETS
from mpsampler.train.experience.inputs import InputReader, IOContext
from mpsampler.train.registry import get_trainer_class
from mpsampler.train.runs.plan import Plan, read_plan
from mpsampler.train.runs.recent import RecentCheckpoints
from mpsampler.train.runs.reports import CURVE, RESULTS, Reports
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.saved import load_trainer
from mpsampler.train.trainer import Trainer

__all__ = ["train"]

Result = Mapping[str, Any]

_EXAMPLES = """\b
Examples:
  mpsampler train --run PPO --env CartPole-v1 --out runs/pole --stop-reward 300
  mpsampler train --restore runs/pole --stop-timesteps 100000
"""


@click.command(epilog=_EXAMPLES)
@click.option("--run", metavar="NAME", help=f"The algorithm: {', '.join(registry.algorithms())}.")
@click.option(
    "--env",
    metavar="ID",
    show_default="the config's",
    help="A gymnasium id, MODULE:ID or MODULE:FACTORY.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    show_default="with --restore, the folder of that run",
    help="The folder for checkpoints and results.",
)
@click.option(
    "--config",
    metavar="JSON|FILE",
    show_default="the algorithm's defaults",
    help="Inline JSON, or a JSON or YAML file. Its keys run and stop stand for those options.",
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    show_default="none",
    help="Tuned settings for a family of envs. --config is merged over them.",
)
@click.option(
    "--stop-reward",
    type=float,
    show_default="no limit",
    help="Stop at this mean reward: of evaluation if the config asks for it, else of training.",
)
@click.option(
    "--stop-timesteps",
    type=click.IntRange(1),
    show_default="no limit",
    help="Stop at this many steps in all.",
)
@click.option(
    "--checkpoint-freq",
    type=click.IntRange(0),
    default=0,
    show_default="only the last",
    help="Also keep a checkpoint every this many iterations.",
)
@click.option(
    "--restore",
    metavar="PATH",
    help="Go on from a checkpoint, or a folder's latest, with its algorithm, env and config.",
)
@click.option(
    "--allow-pickle",
    is_flag=True,
    help="Let --restore run code that the checkpoint holds or names. Only if you trust it.",
)
@click.option(
    "--listen",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Learn from clients that connect to this port of 127.0.0.1. --env gives the spaces.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    show_default="the config's, or a random one",
    help="The root of every random stream.",
)
def train(
    run: str | None,
    env: str | None,
    out: Path | None,
    config: str | None,
    preset: str | None,
    stop_reward: float | None,
    stop_timesteps: int | None,
    checkpoint_freq: int,
    restore: str | None,
    allow_pickle: bool,
    listen: int | None,
    seed: int | None,
) -> None:
    """Train an agent until a --stop option is met, or until Ctrl-C.

    It saves a checkpoint either way, and prints the path of that as its last line. Until then it
    keeps a recent one, for --restore after a kill.
    """
    if stop_reward is not None and math.isnan(stop_reward):
        raise click.BadParameter("it must be a number.", param_hint="--stop-reward")
    if out is None and restore is None:
        raise click.UsageError("Give --out, or --restore.")
    try:
        reader = None if listen is None else _listener(listen)
        overrides = {"seed": seed, "preset": preset, "input": reader}
        plan = read_plan(config, run)
        plan.settings.update({key: value for key, value in overrides.items() if value is not None})
        stop_reward = plan.stop_reward if stop_reward is None else stop_reward
        stop_timesteps = stop_timesteps or plan.stop_timesteps
        with _build(plan, env, config, restore, allow_pickle) as trainer:
            evaluates = bool(trainer.config["evaluation_interval"])
            if stop_reward is not None and trainer.name == "BC" and not evaluates:
                raise ValueError(
                    "BC plays no training episodes, so to stop at a reward it needs the config key "
                    "'evaluation_interval'."
                )

            def is_done(result: Result) -> bool:
                judged = result.get("evaluation", {}) if evaluates else result
                reward = judged.get("episode_reward_mean", math.nan)
                return bool(
                    result.get("done")
                    or (stop_reward is not None and reward >= stop_reward)
                    or result["timesteps_total"] >= (stop_timesteps or math.inf)
                )

            source = trainer._restored_from
            folder = out or _folder_of_run(source)
            with _claim(folder, source) as in_place:
                if in_place and is_done(trainer._counters | summarise(trainer._history.recent)):
                    click.echo(source)
                    return
                status = _run(trainer, folder, is_done, checkpoint_freq)
    except (ValueError, ImportError, FloatingPointError, SamplerError, OSError) as error:
        raise click.ClickException(str(error) or one_line(error)) from None
    except click.ClickException:
        raise
    except Exception as error:  # users' envs, models and trainers can raise anything
        text = one_line(error)
        if isinstance(error, MemoryError) or "allocate memory" in text:
            text = f"Out of memory. Try a smaller 'model.hidden_sizes' or batch. {text}"
        raise click.ClickException(text) from None
    click.get_current_context().exit(status)


def _listener(port: int) -> Callable[[IOContext], InputReader]:
    server = pkgutil.resolve_name("mpsampler.external:PolicyServerInput")
    return lambda ioctx: server(ioctx, "127.0.0.1", port)


def _build(
    plan: Plan, env: str | None, config: str | None, restore: str | None, allow_pickle: bool
) -> Trainer:
    run, settings = plan.run, plan.settings
    try:
        if restore is not None:
            trainer = load_trainer(restore, env=env, config=settings, allow_pickle=allow_pickle)
            if run not in (None, trainer.name) and get_trainer_class(run) is not type(trainer):
                trainer.stop()
                raise ValueError(f"--run is {run}, but {restore} was trained by {trainer.name}.")
            return trainer
        if run is None:
            raise click.UsageError("Give --run, or --restore.")
        trainer_class = get_trainer_class(run)
        named = env or settings.get("env") or trainer_class.default_config["env"]
        if not (named or settings.get("input") or trainer_class.name == "script"):
            raise click.UsageError('Give --env, or "env" in the config.')
        return trainer_class(settings, env)
    except ConfigError as error:
        raise ValueError(f"{source_name(config)}: {error}" if config else str(error)) from None


def _folder_of_run(checkpoint: Path | None) -> Path:
    if checkpoint is None or not checkpoints.is_numbered(checkpoint):
        raise click.UsageError(f"{checkpoint} is not in the folder of a run. Give --out.")
    return checkpoint.parent


@contextlib.contextmanager
def _claim(out: Path, source: Path | None) -> Iterator[bool]:
    """Keep a folder to one run. Yields whether that goes on from one of its own checkpoints."""
    out.mkdir(parents=True, exist_ok=True)
    with locked(out, f"Another run is writing to {out}. Choose another --out."):
        latest = checkpoints.find(out)
        in_place = source is not None and source.parent.samefile(out)
        if latest == out:
            raise ValueError(f"--out {out} is a checkpoint. Give the folder that holds it.")
        if latest is not None and not in_place:
            raise ValueError(
                f"{out} already holds a run, up to {latest.name}. Continue it with "
                f"--restore {out}, or choose another --out."
            )
        for name in RESULTS, CURVE:
            if latest is None and (out / name).exists():
                raise ValueError(f"{out} already holds a {name}. Choose another --out.")
        remove_drafts(out)
        checkpoints.remove_leftovers(out)
        yield in_place


def _run(trainer: Trainer, out: Path, is_done: Callable[[Result], bool], frequency: int) -> int:
    """Train, save and report. Returns the exit status."""
    config, first = trainer.config, trainer.iteration
    title = trainer.name + (f" on {name_of_env(config['env'])}" if config["env"] else "")
    result: Result = dict(trainer._counters)
    latest, source = checkpoints.find(out), trainer._restored_from
    went_back = bool(latest and source and not latest.samefile(source))
    reports = Reports(out, first, result["timesteps_total"], keep_dropped=went_back)
    deferring = "Saving after this iteration. Press Ctrl-C again to save now."
    with contextlib.closing(reports), StopSignals(defer=deferring) as stop:
        click.echo(f"{title}, seed {config['seed']}. Ctrl-C saves and stops.")
        if url := getattr(trainer._collector.reader, "url", None):
            click.echo(f"Listening at {url}")
        path, finished, recent = None, False, RecentCheckpoints(trainer, out)
        try:
            while not (stop.received or is_done(result)):
                path = None
                before, result = trainer.iteration, trainer.train()
                if trainer.iteration == before:  # a script's function has returned
                    break
                reports.add(result)
                click.echo(_progress_line(result))
                if frequency and trainer.iteration % frequency == 0:
                    path = trainer.save(out)
                    recent.discard()
                elif not (stop.received or is_done(result)) and (note := recent.renew()):
                    click.echo(note, err=True)
            finished = True
        except KeyboardInterrupt:
            finished = True
        finally:
            stop.ignore()
            if finished or trainer.iteration > first:  # a failure must not cost the work before it
                path = path or _save(trainer, out)
                if finished:  # else the last may have the weights that failed
                    recent.discard()
                reports.draw(title)
                for note in reports.notes:
                    click.echo(note, err=True)
                click.echo(path)
            elif latest is None:  # leave the folder free for a second try
                discard(out / RESULTS)
    return 128 + stop.received[0] if stop.received else 0


def _save(trainer: Trainer, out: Path) -> str:
    """The last save. If the disk refuses it, the temporary folder may be on another."""
    try:
        return trainer.save(out)
    except OSError as error:
        problem = f"Cannot save in {out}: {error.strerror or one_line(error)}."
    try:
        path = trainer.save(tempfile.mkdtemp(prefix="mpsampler-"))
    except OSError:
        latest = checkpoints.find(out)
        kept = f" Its latest checkpoint is {latest}." if latest else ""
        raise OSError(problem + kept) from None
    raise OSError(f"{problem} It is saved elsewhere. Go on with a new --out and --restore {path}")


def _progress_line(result: Result) -> str:
    line = (
        f"iteration {result['training_iteration']:>4}  steps {result['timesteps_total']:>10,}  "
        f"{result['time_total_s']:>6.0f} s  reward {result['episode_reward_mean']:>9.2f}"
    )
    if "evaluation" in result:
        line += f"  evaluation {result['evaluation']['episode_reward_mean']:>9.2f}"
    return line
