"""The ``mpsampler`` command."""

import io
import pkgutil
import sys

import click

from mpsampler.envs.simulator_output import quiet_simulators

__all__ = ["main"]

_COMMANDS = {
    "train": "mpsampler.train.runs.command:train",
    "rollout": "mpsampler.rollout.commands:rollout",
    "inspect": "mpsampler.rollout.commands:inspect",
    "export": "mpsampler.rollout.commands:export",
    "compare": "mpsampler.rollout.compare.command:compare",
}


class _LazyGroup(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None


@click.group(cls=_LazyGroup)
@click.version_option(package_name="mpsampler", message="mpsampler %(version)s")
def main() -> None:
    """Train agents, roll them out and compare them, on all of a machine's cores.

    \b
    Example:
      mpsampler train --run PPO --env CartPole-v1 --stop-reward 195 --out runs/ppo
      mpsampler rollout runs/ppo --episodes 20
      mpsampler compare runs/ppo random
    """
    quiet_simulators()
    # On Windows, output that goes to a file or a pipe has an encoding of some 250 letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


if __name__ == "__main__":
    main()
