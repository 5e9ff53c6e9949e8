"""``mpsampler train``."""

import contextlib
import fcntl
import math
import os
import pkgutil
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from mpsampler import SamplerError
from mpsampler.train import checkpoints
from mpsampler.train.config import ConfigError
from mpsampler.train.config_files import read_config, source_name
from mpsampler.train.episodes import summarise
from mpsampler.train.inputs import InputReader, IOContext
from mpsampler.train.reports import CURVE, RESULTS, Reports
from mpsampler.train.saved import load_trainer
from mpsampler.train.trainer import Trainer, get_trainer_class

__all__ = ["train"]

Result = Mapping[str, Any]

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@click.command()
@click.option("--run", metavar="NAME", help="The algorithm: PPO, DQN or ES.")
@click.option("--env", metavar="ID", help="A gymnasium id, MODULE:ID or MODULE:FACTORY.")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for checkpoints and results.",
)
@click.option("--config", metavar="JSON|FILE", help="Inline JSON, or a JSON or YAML file.")
@click.option(
    "--stop-reward",
    type=float,
    help="Stop at this mean reward: of evaluation if the config asks for it, else of training.",
)
@click.option("--stop-timesteps", type=click.IntRange(1), help="Stop at this many steps in all.")
@click.option(
    "--checkpoint-freq",
    type=click.IntRange(0),
    default=0,
    help="Also save every this many iterations.",
)
@click.option(
    "--restore",
    metavar="PATH",
    help="Go on from a checkpoint, or a folder's latest, with its algorithm, env and config.",
)
@click.option(
    "--listen",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Learn from clients that connect to this port of 127.0.0.1. --env gives the spaces.",
)
@click.option("--seed", type=click.IntRange(0), help="Overrides the config's.")
def train(
    run: str | None,
    env: str | None,
    out: Path,
    config: str | None,
    stop_reward: float | None,
    stop_timesteps: int | None,
    checkpoint_freq: int,
    restore: str | None,
    listen: int | None,
    seed: int | None,
) -> None:
    """Train an agent until a --stop option is met, or until Ctrl-C.

    It saves a checkpoint either way, and prints the path of that as its last line.
    """
    if stop_reward is not None and math.isnan(stop_reward):
        raise click.BadParameter("it must be a number.", param_hint="--stop-reward")
    overrides = {"seed": seed, "input": None if listen is None else _listener(listen)}
    try:
        with _build(run, env, config, restore, overrides) as trainer, _claim(out, restore):
            evaluates = trainer.config["evaluation_interval"] is not None

            def is_done(result: Result) -> bool:
                judged = result.get("evaluation", {}) if evaluates else result
                reward = judged.get("episode_reward_mean", math.nan)
                return bool(
                    (stop_reward is not None and reward >= stop_reward)
                    or result["timesteps_total"] >= (stop_timesteps or math.inf)
                )

            latest = checkpoints.find(out)  # if there is one, it has just been restored
            if latest and is_done(trainer._counters | summarise(trainer._recent)):
                click.echo(latest.absolute())
                return
            status = _run(trainer, out, is_done, checkpoint_freq)
    except (ValueError, ImportError, FloatingPointError, SamplerError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except click.ClickException:
        raise
    except Exception as error:  # users' envs, models and trainers can raise anything
        text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
        if isinstance(error, MemoryError) or "allocate memory" in text:
            text = f"Out of memory. Try a smaller 'model.hidden_sizes' or batch. {text}"
        raise click.ClickException(text) from None
    click.get_current_context().exit(status)


def _listener(port: int) -> Callable[[IOContext], InputReader]:
    server = pkgutil.resolve_name("mpsampler.external:PolicyServerInput")
    return lambda ioctx: server(ioctx, "127.0.0.1", port)


def _build(
    run: str | None, env: str | None, config: str | None, restore: str | None, overrides: Result
) -> Trainer:
    settings = {} if config is None else read_config(config)
    settings |= {key: value for key, value in overrides.items() if value is not None}
    try:
        if restore is not None:
            trainer = load_trainer(restore, env=env, config=settings)
            if run not in (None, trainer.name):
                raise ValueError(f"--run is {run}, but {restore} was trained by {trainer.name}.")
            return trainer
        if run is None:
            raise click.UsageError("Give --run, or --restore.")
        trainer_class = get_trainer_class(run)
        if not (env or settings.get("env") or trainer_class.default_config["env"]):
            raise click.UsageError('Give --env, or "env" in the config.')
        return trainer_class(settings, env)
    except ConfigError as error:
        raise ValueError(f"{source_name(config)}: {error}" if config else str(error)) from None


@contextlib.contextmanager
def _claim(out: Path, restore: str | None) -> Iterator[None]:
    """Keep a folder to one run, whose latest checkpoint is then its last."""
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(out, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing to {out}. Choose another --out.") from None
        except OSError:  # some network file systems have no locks
            pass
        latest, source = (
            checkpoints.find(out),
            None if restore is None else checkpoints.find(restore),
        )
        if latest == out:
            raise ValueError(f"--out {out} is a checkpoint. Give the folder that holds it.")
        if latest is not None and not (source and source.samefile(latest)):
            raise ValueError(
                f"{out} already holds a run, up to {latest.name}. Continue it with "
                f"--restore {out}, or choose another --out."
            )
        for name in RESULTS, CURVE:
            if latest is None and (out / name).exists():
                raise ValueError(f"{out} already holds a {name}. Choose another --out.")
        yield


def _run(trainer: Trainer, out: Path, is_done: Callable[[Result], bool], frequency: int) -> int:
    """Train, save and report. Returns the exit status."""
    config, first = trainer.config, trainer.iteration
    title = f"{trainer.name} on {config['env']}"
    result: Result = dict(trainer._counters)
    with (
        contextlib.closing(Reports(out, first, result["timesteps_total"])) as reports,
        _deferred_signals() as received,
    ):
        click.echo(f"{title}, seed {config['seed']}. Ctrl-C saves and stops.")
        if url := getattr(trainer._collector.reader, "url", None):
            click.echo(f"Listening at {url}")
        path, finished = None, False
        try:
            while not (received or is_done(result)):
                path = None
                result = trainer.train()
                reports.add(result)
                click.echo(_progress_line(result))
                if frequency and trainer.iteration % frequency == 0:
                    path = trainer.save(out)
            finished = True
        except KeyboardInterrupt:
            finished = True
        finally:
            for number in _STOP_SIGNALS:  # an impatient Ctrl-C must not abort the last save
                signal.signal(number, signal.SIG_IGN)
            if finished or trainer.iteration > first:  # a failure must not cost the work before it
                path = path or trainer.save(out)
                reports.draw(title)
                for note in reports.notes:
                    click.echo(note, err=True)
                click.echo(path)
            elif checkpoints.find(out) is None:  # leave the folder free for a second try
                (out / RESULTS).unlink()
    return 128 + received[0] if received else 0


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """The first stop signal lets the iteration finish, and the second does not."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt
        # Not click.echo: the signal may have arrived in the middle of one.
        with contextlib.suppress(OSError):
            os.write(2, b"\nSaving after this iteration. Press Ctrl-C again to save now.\n")

    before = {
        number: signal.signal(number, handle)
        for number in _STOP_SIGNALS
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # under nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _progress_line(result: Result) -> str:
    line = (
        f"iteration {result['training_iteration']:>4}  steps {result['timesteps_total']:>10,}  "
        f"{result['time_total_s']:>6.0f} s  reward {result['episode_reward_mean']:>9.2f}"
    )
    if "evaluation" in result:
        line += f"  evaluation {result['evaluation']['episode_reward_mean']:>9.2f}"
    return line
