"""The progress bar of a long call."""

import contextlib
import sys
import time
from typing import Any

import click

__all__ = ["Progress"]

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.1


class Progress:
    """Shows nothing unless standard error is a terminal.

    Args:
        setting: True shows the bar at once, None after two seconds, and False never.
        steps: The total, if it is known.
    """

    def __init__(
        self, setting: bool | None, steps: int | None, label: str = "Sampling steps"
    ) -> None:
        self._steps, self._label = steps, label
        self._due = time.monotonic() + (0.0 if setting else _DELAY_SECONDS)
        self._wanted = setting is not False
        self._bar: Any = None

    def show(self, done: int) -> None:
        if not self._wanted or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS
        if self._bar is None:
            self._wanted = bool(sys.stderr and sys.stderr.isatty())
            if not self._wanted:
                return
            endless = iter(int, 1) if self._steps is None else None
            self._bar = click.progressbar(
                endless, self._steps, label=self._label, show_pos=True, file=sys.stderr
            )
        self._bar.update(min(done, self._steps or done) - self._bar.pos)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.render_finish()
