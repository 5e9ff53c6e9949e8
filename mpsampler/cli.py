"""The ``mpsampler`` command."""

import pkgutil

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
def main() -> None:
    """Train agents, roll them out and compare them, on all of a machine's cores."""


if __name__ == "__main__":
    main()
