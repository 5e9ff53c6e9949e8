"""The commands ``rollout``, ``inspect`` and ``export``."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from mpsampler.envs.modules import search_working_directory
from mpsampler.errors import as_value_error, one_line
from mpsampler.ipc.signals import StopSignals
from mpsampler.rollout.episodes import BACKENDS
from mpsampler.rollout.exporting import export_minari
from mpsampler.rollout.reading import describe, list_episodes
from mpsampler.rollout.running import DEFAULT_STEPS, run_rollout
from mpsampler.rollout.summary import as_json
from mpsampler.rollout.video.encoding import let_mujoco_render
from mpsampler.train.config.files import read_config, read_data_file

__all__ = ["export", "inspect", "reporting", "rollout"]

_json = click.option("--json", "print_json", is_flag=True, help="Print the result as JSON.")
_allow_pickle = click.option(
    "--allow-pickle", is_flag=True, help="Read pickled data, which can run any code."
)


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return [int(item) for item in text.split(",")]
    except ValueError:
        raise click.BadParameter("it must be whole numbers with commas between them.") from None


@click.command()
@click.argument("checkpoint")
@click.option("--run", metavar="ALGORITHM", help="Fail unless this algorithm trained it.")
@click.option("--env", metavar="ENV", help="An id or module:factory.  [default: the checkpoint's]")
@click.option("--config", metavar="JSON", help="Merged over the checkpoint's. May name a file.")
@click.option("--explore", is_flag=True, help="Sample actions as in training, not the best ones.")
@click.option(
    "--steps", type=int, help=f"Env steps to take; 0 for no limit.  [default: {DEFAULT_STEPS}]"
)
@click.option("--episodes", type=int, help="Whole episodes to run. Overrides --steps.")
@click.option("--seed", type=int, help="Seeds all episodes.  [default: random, and printed]")
@click.option(
    "--reset-seeds",
    metavar="N,N,...",
    callback=_numbers,
    help="Run one episode from each of these seeds, as inspect --episodes lists them.",
)
@click.option(
    "--reset-options",
    metavar="JSON",
    help="The options of each reset, or a list with one for each episode. May name a file.",
)
@click.option("--workers", type=int, help="Processes.  [default: one for each CPU]")
@click.option(
    "--backend",
    type=click.Choice(list(BACKENDS)),
    help="Where the workers run.  [default: multiprocessing]",
)
@click.option(
    "--out",
    metavar="PATH",
    help="A folder to store episodes in as they finish. X.pkl is instead one pickled list, as "
    "rllib rollout wrote.  [default: nothing is saved]",
)
@click.option("--save-info", is_flag=True, help="Also save the env's infos.")
@click.option(
    "--save-state",
    metavar="NAME",
    help="Also save the simulator's state before each step: an attribute or method of the "
    "unwrapped env, such as state or data.qpos, or module:function.",
)
@click.option("--save-frames", is_flag=True, help="Also save a rendered image of each step.")
@click.option("--save-activations", is_flag=True, help="Also save the torch layers' outputs.")
@click.option(
    "--allow-pickle",
    is_flag=True,
    help="Let the agent's file run code that it holds or names, so only for one that you trust. "
    "Also pickle saved infos and states that are not plain data.",
)
@click.option("--use-shelve", is_flag=True, help="Make --out a shelf, as rllib rollout did.")
@click.option("--track-progress", is_flag=True, help="Keep __progress_<name> beside --out.")
@click.option("--resume", is_flag=True, help="Complete the store at --out, with its seed.")
@click.option("--overwrite", is_flag=True, help="Replace existing output.")
@click.option("--monitor", is_flag=True, help="Film every episode, into monitor/ beside --out.")
@click.option("--video", metavar="FILE", help="Film one episode, as an .mp4 or .gif file.")
@click.option(
    "--min-frames",
    type=int,
    help="For --video, try up to ten seeds for an episode this long.  [default: 1]",
)
@click.option("--overlay", metavar="LIST", help="What to write on videos, of: step,return,value.")
@click.option("--render/--no-render", help="Show the env in a window.  [default: no-render]")
@_json
def rollout(
    config: str | None,
    reset_options: str | None,
    overlay: str | None,
    print_json: bool,
    **options: Any,
) -> None:
    """Run an agent for many episodes, and keep or film them.

    CHECKPOINT is a checkpoint of mpsampler train, a Stable-Baselines3 zip, module:callable, or
    the word random. Ctrl-C, SIGTERM and SIGHUP end the command with status 130.

    \b
    Examples:
      mpsampler rollout runs/ppo --episodes 100 --out episodes
      mpsampler rollout random --env CartPole-v1 --episodes 1 --video random.mp4
    """
    if options["monitor"] or options["video"] or options["save_frames"]:
        let_mujoco_render()
    with reporting():
        summary = run_rollout(
            config=None if config is None else read_config(config),
            reset_options=None if reset_options is None else _reset_options(reset_options),
            overlay=[item.strip() for item in overlay.split(",")] if overlay else (),
            progress=True,
            **options,
        )
    click.echo(json.dumps(as_json(dataclasses.asdict(summary))) if print_json else summary)


@click.command()
@click.argument("path")
@click.option("--episodes", is_flag=True, help="List each episode's reset seed, length and return.")
@_allow_pickle
@_json
def inspect(path: str, episodes: bool, allow_pickle: bool, print_json: bool) -> None:
    """Summarise saved episodes or a checkpoint.

    By default it prints a short table, and unpickles nothing.

    \b
    Examples:
      mpsampler inspect runs/ppo
      mpsampler inspect episodes --episodes
    """
    with reporting():
        read = list_episodes if episodes else describe
        found = read(path, allow_pickle=allow_pickle)
        facts = found if isinstance(found, dict) else list(found)
    if print_json:
        click.echo(json.dumps(as_json(facts)))
    else:
        click.echo("\n".join(_table(facts) if isinstance(facts, list) else _summary(facts)))


@click.command()
@click.argument("path")
@click.option("--minari", "dataset_id", metavar="ID", required=True, help="Such as me/walk-v0.")
@_allow_pickle
def export(path: str, dataset_id: str, allow_pickle: bool) -> None:
    """Write saved episodes as a Minari dataset.

    It goes into the folder MINARI_DATASETS_PATH, by default ~/.minari/datasets.

    \b
    Example:
      mpsampler export episodes --minari me/cartpole-v0
    """
    with reporting():
        search_working_directory()
        dataset = export_minari(path, dataset_id, allow_pickle=allow_pickle)
    click.echo(
        f"Wrote {dataset.total_episodes:,} episodes ({dataset.total_steps:,} steps) to "
        f"{dataset.storage.data_path.parent}."
    )


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turn failures into one line, and keep what envs print here out of the result."""
    with StopSignals(), contextlib.redirect_stdout(sys.stderr):
        try:
            yield
        except KeyboardInterrupt as interrupt:
            click.echo(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), err=True)
            raise click.exceptions.Exit(130) from None
        except Exception as error:  # users' envs and policies also run in this process
            text = one_line(error)
            if isinstance(error, OSError) and error.strerror:
                text = f"{error.filename}: " * bool(error.filename) + f"{error.strerror}."
            notes = getattr(error, "__notes__", ())
            raise click.ClickException(" ".join([text, *notes])) from error


def _reset_options(text: str) -> Any:
    if not text.lstrip().startswith(("{", "[")):
        return read_data_file(text)
    with as_value_error("--reset-options is not valid JSON"):
        return json.loads(text)


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    shown = {key: value for key, value in facts.items() if value not in (None, [], {})}
    for key, value in shown.items():
        plain = isinstance(value, str) and value.isprintable()
        text = value if plain else json.dumps(_rounded(value))
        yield f"{key:<{max(map(len, shown))}}  {text}"


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{'episode':>7}  {'reset seed':>10}  {'length':>7}  {'return':>10}"
    for row in rows:
        seed = "" if row["reset_seed"] is None else row["reset_seed"]
        line = f"{row['episode']:>7}  {seed:>10}  {row['length']:>7}  {row['return']:>10.6g}"
        yield line + "  cut" * row["cut"]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
