"""``mpsampler compare``."""

import os
import sys
from typing import Any

import click

from mpsampler.rollout.commands import reporting
from mpsampler.rollout.compare.comparison import compare_agents
from mpsampler.rollout.compare.results import format_number
from mpsampler.rollout.compare.spectra import NORMALIZATIONS, PADDINGS
from mpsampler.rollout.compare.verdicts import answer, interval, shown_differences
from mpsampler.rollout.episodes import BACKENDS
from mpsampler.rollout.video.encoding import let_mujoco_render

__all__ = ["compare"]

_MOST_DIFFERENCES = 6


@click.command(context_settings={"show_default": True})
@click.argument("agents", nargs=-1, required=True)
@click.option("--out", default="comparison", metavar="DIR", help="The folder for the results.")
@click.option(
    "--env",
    metavar="ENV",
    help="For agents whose list names none.  [default: each checkpoint's own]",
)
@click.option("--episodes", default=10, help="Episodes for each agent.")
@click.option("--seed", default=0, help="Episode k is seeded from (seed, k), for every agent.")
@click.option("--workers", type=int, help="Processes.  [default: one for each CPU]")
@click.option(
    "--backend",
    type=click.Choice(list(BACKENDS)),
    default="multiprocessing",
    help="Where the workers run.",
)
@click.option("--explore", is_flag=True, help="Sample actions as in training.")
@click.option(
    "--max-episode-length",
    type=int,
    help="Truncate episodes at this many steps.  [default: the env's limit]",
)
@click.option("--length", default=256, help="Cut or pad episodes to this many steps for the FFT.")
@click.option(
    "--padding",
    type=click.Choice(list(PADDINGS)),
    default="mean",
    help="Fill up a shorter episode with its mean, zeros, its last value, or repeats of itself.",
)
@click.option(
    "--normalize",
    type=click.Choice(NORMALIZATIONS),
    default="std",
    help="Scale each dimension of each episode to standard scores, to 0..1, or not at all.",
)
@click.option("--activations", is_flag=True, help="Store layers' outputs with the episodes.")
@click.option("--video/--no-video", default=True, help="Film each agent's first episode.")
@click.option("--force-rewrite", is_flag=True, help="Run agents again that have finished results.")
@click.option(
    "--allow-pickle",
    is_flag=True,
    help="Let the agents' files run code that they hold or name, so only for those that you trust.",
)
def compare(agents: tuple[str, ...], out: str, **options: Any) -> None:
    """Run agents on the same episodes, and report how they differ.

    AGENTS are checkpoints, Stable-Baselines3 zips, module:callable or the word random. Runs that
    are named like ppo-seed0 and ppo-seed1, and differ only in their seed, are also compared as a
    group.

    AGENTS can instead be one YAML or JSON list. Each item has a name and a path, and optionally
    env_name, env_config, wrapper, vec_normalize, unit_mask and run_name.

    An agent that fails does not stop the others, but makes the exit status 1.

    \b
    Examples:
      mpsampler compare runs/ppo runs/dqn random
      mpsampler compare agents.yaml --episodes 50 --out ablation
    """
    if options["video"]:
        let_mujoco_render()
    with reporting():
        rows = compare_agents(agents, out, **options)
    width = min(max(len(row["name"]) for row in rows), 40)
    for row in rows:
        _say(f"{row['name']:{width}}  {_outcome(row)}")
    for row in rows.groups:
        iqm = f"interquartile mean {format_number(row['iqm'])} (95%: {interval(row)})"
        _say(f"{row['group']:{width}}  {iqm} over {row['runs']} runs")
    for row in shown_differences(rows, _MOST_DIFFERENCES):
        _say(
            f"Is {row['a']} better than {row['b']}? {answer(row, rows.groups)}. "
            f"Difference {format_number(row['difference'])} (95%: {interval(row)})"
        )
    _say(f"Report: {os.path.join(out, 'report.html')}")
    if any(row["error"] for row in rows):
        raise click.exceptions.Exit(1)


def _say(line: str) -> None:
    """A name that the terminal's encoding lacks must not end a finished run in a traceback."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(line.encode(encoding, "backslashreplace").decode(encoding))


def _outcome(row: dict[str, Any]) -> str:
    if row["error"]:
        return "failed"
    text = f"return {format_number(row['mean_return'])}"
    text += f" (95%: {interval(row)})" * (row["ci_low"] is not None)
    return f"{text}, period {format_number(row['period'])}" + (", reused" if row["reused"] else "")
