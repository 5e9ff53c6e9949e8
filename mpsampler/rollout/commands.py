"""The commands ``rollout``, ``inspect`` and ``export``."""

import contextlib
import ctypes.util
import dataclasses
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import click

from mpsampler.errors import SamplerError
from mpsampler.rollout.agents import one_line
from mpsampler.rollout.exporting import export_minari
from mpsampler.rollout.playing import BACKENDS
from mpsampler.rollout.reading import describe
from mpsampler.rollout.running import DEFAULT_STEPS, run_rollout
from mpsampler.rollout.summary import RolloutSummary, as_json
from mpsampler.train.config_files import read_config

__all__ = ["export", "inspect", "rollout"]

_json = click.option("--json", "print_json", is_flag=True, help="Print the result as JSON.")
_allow_pickle = click.option(
    "--allow-pickle", is_flag=True, help="Read a .pkl file or a shelf, which you must trust."
)


@click.command()
@click.argument("checkpoint")
@click.option("--run", metavar="ALGORITHM", help="Fail unless this algorithm trained it.")
@click.option("--env", metavar="ENV", help="An id or module:factory. Default: the checkpoint's.")
@click.option("--config", metavar="JSON", help="Merged over the checkpoint's. May name a file.")
@click.option("--explore", is_flag=True, help="Sample actions as in training, not the best ones.")
@click.option("--steps", type=int, help=f"Env steps to take.  [default: {DEFAULT_STEPS}]")
@click.option("--episodes", type=int, help="Whole episodes to play. Overrides --steps.")
@click.option("--seed", type=int, help="Default: a random one, which is printed.")
@click.option("--workers", type=int, help="Default: one for each CPU.")
@click.option("--backend", type=click.Choice(list(BACKENDS)), help="[default: multiprocessing]")
@click.option(
    "--out",
    metavar="PATH",
    help="A folder to store episodes in as they finish. X.pkl is instead one pickled list, as "
    "rllib rollout wrote, which is held in memory until the end.",
)
@click.option("--save-info", is_flag=True, help="Also save the env's infos.")
@click.option("--use-shelve", is_flag=True, help="Make --out a shelf, as rllib rollout did.")
@click.option("--track-progress", is_flag=True, help="Keep __progress_<name> beside --out.")
@click.option("--resume", is_flag=True, help="Complete the store at --out, with its seed.")
@click.option("--overwrite", is_flag=True, help="Replace existing output.")
@click.option("--monitor", is_flag=True, help="Film every episode, into monitor/ beside --out.")
@click.option("--video", metavar="FILE", help="Film one episode, as an .mp4 or .gif file.")
@click.option(
    "--min-frames",
    type=int,
    help="For --video, try up to ten seeds for an episode this long, and keep the longest.",
)
@click.option("--overlay", metavar="LIST", help="What to write on videos, of: step,return,value.")
@click.option("--render/--no-render", help="Show the env in a window. Default: headless.")
@_json
def rollout(config: str | None, overlay: str | None, print_json: bool, **options: Any) -> None:
    """Run an agent for many episodes, and keep or film them.

    CHECKPOINT is a checkpoint of mpsampler train, a Stable-Baselines3 zip, module:callable, or
    the word random. Loading one can run any code, so use only those that you trust.
    """
    if options["monitor"] or options["video"]:
        let_mujoco_film()
    with reporting():
        summary = run_rollout(
            config=None if config is None else read_config(config),
            overlay=[item.strip() for item in overlay.split(",")] if overlay else (),
            progress=True,
            **options,
        )
    click.echo(json.dumps(as_json(dataclasses.asdict(summary))) if print_json else _text(summary))


@click.command()
@click.argument("path")
@_allow_pickle
@_json
def inspect(path: str, allow_pickle: bool, print_json: bool) -> None:
    """Summarise saved episodes or a checkpoint."""
    with reporting():
        facts = describe(path, allow_pickle=allow_pickle)
    if print_json:
        click.echo(json.dumps(facts))
        return
    shown = {key: value for key, value in facts.items() if value not in (None, [], {})}
    for key, value in shown.items():
        plain = isinstance(value, str) and value.isprintable()
        text = value if plain else json.dumps(_rounded(value))
        click.echo(f"{key:<{max(map(len, shown))}}  {text}")


@click.command()
@click.argument("path")
@click.option("--minari", "dataset_id", metavar="ID", required=True, help="Such as me/walk-v0.")
@_allow_pickle
def export(path: str, dataset_id: str, allow_pickle: bool) -> None:
    """Write saved episodes as a Minari dataset.

    It goes where Minari keeps its datasets, which MINARI_DATASETS_PATH sets.
    """
    with reporting():
        dataset = export_minari(path, dataset_id, allow_pickle=allow_pickle)
    click.echo(
        f"Wrote {dataset.total_episodes:,} episodes ({dataset.total_steps:,} steps) to "
        f"{dataset.storage.data_path.parent}."
    )


def let_mujoco_film() -> None:
    """Its default needs a display. Told to use an EGL that is missing, it cannot be imported."""
    if not os.environ.get("DISPLAY") and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turn failures into one line, and keep what envs print here out of the result."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Schedulers stop a job with SIGTERM, and a .pkl file is written only on the way out.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
                stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, _hang_up))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        try:
            yield
        except KeyboardInterrupt as interrupt:
            click.echo(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), err=True)
            raise click.exceptions.Exit(130) from None
        except (ValueError, TypeError, OSError, ImportError, SamplerError) as error:
            text = one_line(error)
            if isinstance(error, OSError) and error.strerror:
                text = f"{error.filename}: " * bool(error.filename) + f"{error.strerror}."
            notes = getattr(error, "__notes__", ())
            raise click.ClickException(" ".join([text, *notes])) from error


def _hang_up(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # both the shell and the terminal may send one
    raise KeyboardInterrupt


def _text(summary: RolloutSummary) -> str:
    episodes = f"{summary.episodes:,} whole episode{'s' * (summary.episodes != 1)}"
    cut = " and 1 cut by the step budget" * summary.cut_episodes
    lines = [f"{summary.steps:,} steps with seed {summary.seed}: {episodes}{cut}"]
    for policy_id, figures in summary.policy_returns.items():
        lines.append(f"Return of {policy_id!r}: {_interval(*figures)}")
    if summary.episodes:
        lines.append(f"Mean return: {_interval(summary.mean_return, *summary.interval)}")
    else:
        lines.append("Mean return: unknown, since no episode ended. Raise --steps.")
    return "\n".join(lines)


def _interval(mean: float, low: float, high: float) -> str:
    if math.isnan(low):
        return f"{mean:.6g} (no confidence interval)"
    return f"{mean:.6g} (95% confidence interval {low:.6g} to {high:.6g})"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
