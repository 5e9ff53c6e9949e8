"""Keeping simulators' greetings and notices out of a command's output.

A command asks for that through the environment, which its workers inherit. A program that only
uses the library keeps its simulators as they are.
"""

import importlib.abc
import importlib.machinery
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

__all__ = ["quiet_if_asked", "quiet_simulators"]

_ASKED = "MPSAMPLER_QUIET_SIMULATORS"


def quiet_simulators() -> None:
    """In this process, and in the workers that it starts from now on."""
    os.environ.setdefault(_ASKED, "1")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        # Or SDL complains of each device that it cannot open.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    quiet_if_asked()


def quiet_if_asked() -> None:
    """Call it before building an env. It imports no simulator."""
    if os.environ.get(_ASKED) == "1" and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for name in _QUIETERS.keys() & sys.modules.keys():
            _QUIETERS[name](sys.modules[name])


def _quiet_mujoco(mujoco: Any) -> None:
    """With a handler, MuJoCo also stops writing MUJOCO_LOG.TXT into the working directory."""

    def warn(text: str) -> None:
        # Gymnasium's own models cause such notices. An unstable simulation is worth a warning.
        level = logging.DEBUG if "deprecated" in text else logging.WARNING
        logging.getLogger("mpsampler").log(level, "MuJoCo: %s", text)

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(warn)


def _quiet_ale(ale: Any) -> None:
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


_QUIETERS = {"mujoco": _quiet_mujoco, "ale_py": _quiet_ale}


class _Finder(importlib.abc.MetaPathFinder):
    """An env's constructor both imports its simulator and makes it speak, so this acts between."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name in _QUIETERS else None
        if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _QUIETERS[self.name](module)


_FINDER = _Finder()
