"""The benchmark's one error, and the check for optional packages that raises it."""

import importlib.util
from collections.abc import Iterable

__all__ = ["BenchError", "require"]

_EXTRAS = {
    "ale_py": "atari",
    "cv2": "atari",
    "matplotlib": "plot",
    "mujoco": "mujoco",
    "torch": "torch",
}


class BenchError(Exception):
    """Something cannot be measured, read or written. The message is one line for the user."""


def require(modules: Iterable[str]) -> None:
    """Raise with the install command if any of ``modules`` is missing. Imports none of them."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        extras = ",".join(sorted({_EXTRAS.get(module, "bench") for module in missing}))
        raise BenchError(
            f'needs {", ".join(missing)}: run pip install ".[{extras}]" in mpsampler\'s folder'
        )
