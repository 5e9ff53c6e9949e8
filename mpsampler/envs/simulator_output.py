"""Keeping simulators' greetings and notices out of a command's output.

A command asks for that through the environment, which its workers inherit. A program that only
uses the library keeps its simulators as they are.
"""

import logging
import os
from types import ModuleType

from mpsampler.caller.imports import when_imported
from mpsampler.ipc.system import host

__all__ = ["quiet_if_asked", "quiet_simulators"]

_ASKED = "MPSAMPLER_QUIET_SIMULATORS"


def quiet_simulators() -> None:
    """In this process, and in the workers that it starts from now on."""
    os.environ.setdefault(_ASKED, "1")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if not host.has_display():
        # Or SDL complains of each device that it cannot open.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    quiet_if_asked()


def quiet_if_asked() -> None:
    """Call it before building an env. It imports no simulator."""
    if os.environ.get(_ASKED) == "1":
        # An env's constructor both imports its simulator and makes it speak, so these act between.
        when_imported("mujoco", "quiet", _quiet_mujoco)
        when_imported("ale_py", "quiet", _quiet_ale)


def _quiet_mujoco(mujoco: ModuleType) -> None:
    """With a handler, MuJoCo also stops writing MUJOCO_LOG.TXT into the working directory."""

    def warn(text: str) -> None:
        # Gymnasium's own models cause such notices. An unstable simulation is worth a warning.
        level = logging.DEBUG if "deprecated" in text else logging.WARNING
        logging.getLogger("mpsampler").log(level, "MuJoCo: %s", text)

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(warn)


def _quiet_ale(ale: ModuleType) -> None:
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
