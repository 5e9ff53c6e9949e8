"""The ``mpsampler`` command."""

import os
import pkgutil
import sys

import click

__all__ = ["main"]

_COMMANDS = {
    "train": "mpsampler.train.command:train",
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
    _quiet_sdl()


def _quiet_sdl() -> None:
    """Or pygame greets from every worker, and SDL complains of each device that it cannot open."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


if __name__ == "__main__":
    main()
