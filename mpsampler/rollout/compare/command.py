"""``mpsampler compare``."""

import os
import sys
from typing import Any

import click

from mpsampler.rollout.commands import reporting
from mpsampler.rollout.compare.comparison import compare_agents
from mpsampler.rollout.compare.results import format_number
from mpsampler.rollout.compare.spectra import NORMALIZATIONS
from mpsampler.rollout.video import let_mujoco_render

__all__ = ["compare"]


@click.command(context_settings={"show_default": True})
@click.argument("agents")
@click.option("--out", required=True, metavar="DIR", help="The folder for the results.")
@click.option("--episodes", default=10, help="Episodes for each agent.")
@click.option("--seed", default=0, help="Episode k is seeded from (seed, k), for every agent.")
@click.option("--workers", type=int, help="Processes. By default, one for each CPU.")
@click.option("--explore", is_flag=True, help="Sample actions as in training.")
@click.option("--max-episode-length", type=int, help="Truncate episodes at this many steps.")
@click.option("--length", default=256, help="Cut or pad episodes to this many steps for the FFT.")
@click.option(
    "--normalize",
    type=click.Choice(NORMALIZATIONS),
    default="std",
    help="Scale each dimension of each episode to standard scores, to 0..1, or not at all.",
)
@click.option("--activations", is_flag=True, help="Store layers' outputs with the episodes.")
@click.option("--video/--no-video", default=True, help="Film each agent's first episode.")
@click.option("--force-rewrite", is_flag=True, help="Run agents again that have finished results.")
def compare(agents: str, out: str, **options: Any) -> None:
    """Run agents on the same episodes, and report how they differ.

    AGENTS is a YAML or JSON list. Each item has a name and a path, and optionally an env_name and
    a run_name. A path is a checkpoint or a Stable-Baselines3 zip, relative to the list, or
    module:callable, or "random". Loading may unpickle or import, so list only what you trust.

    An agent that fails does not stop the others, but makes the exit status 1.
    """
    if options["video"]:
        let_mujoco_render()
    with reporting():
        rows = compare_agents(agents, out, **options)
    width = min(max(len(row["name"]) for row in rows), 40)
    for row in rows:
        _say(f"{row['name']:{width}}  {_outcome(row)}")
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
    mean, low, high, period = (
        format_number(row[key]) for key in ("mean_return", "ci_low", "ci_high", "period")
    )
    interval = "" if row["ci_low"] is None else f" (95%: {low} to {high})"
    return f"return {mean}{interval}, period {period}" + (", reused" if row["reused"] else "")
