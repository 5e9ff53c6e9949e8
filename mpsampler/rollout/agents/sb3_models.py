"""Stable-Baselines3's zip files: what one holds, and whether it fits an env."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from mpsampler.envs.adapters.pettingzoo import is_game
from mpsampler.errors import as_value_error, one_line
from mpsampler.rollout.agents.envs import single_space

__all__ = ["check_is_model", "describe_sb3", "is_sb3_file", "load_sb3", "outline"]

_DAMAGED = "is damaged, or is not a Stable-Baselines3 model."


def is_sb3_file(path: Path) -> bool:
    """Also true of a zip that is too damaged to tell."""
    return path.is_file() and (path.suffix.lower() == ".zip" or _holds_model(path))


def check_is_model(path: Path) -> None:
    if not _holds_model(path):
        raise ValueError(f"it {_DAMAGED}")


def describe_sb3(path: Path) -> dict[str, Any]:
    """SB3 writes a readable copy beside each object that it pickles, so this unpickles nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
        return {
            "policy": data["policy_class"].get("__module__"),
            "timesteps": data["num_timesteps"],
            "observation_shape": data["observation_space"].get("_shape"),
            "action_shape": data["action_space"].get("_shape"),
        }
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, AttributeError):
        raise ValueError(f"{path} {_DAMAGED}") from None


def load_sb3(
    path: Path, env: Any, *, run: str | None, explore: bool, vec_normalize: Any
) -> tuple[Any, str]:
    """The policy, and the name of its class. ``env`` is a built env that it must fit."""
    from mpsampler.integrations.sb3 import from_sb3

    # isort: split
    import stable_baselines3
    from stable_baselines3.common.save_util import load_from_zip_file

    with as_value_error(f"its policy, from {describe_sb3(path)['policy']}, cannot be read"):
        saved = load_from_zip_file(path, device="cpu")[0] or {}
        network = saved["policy_class"]
    try:
        policy = from_sb3(path, deterministic=not explore, vec_normalize=vec_normalize)
    except (TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"its {network.__name__} cannot be played as SB3's own policies are "
            f"({one_line(error)}). Name a function that loads it, as module:function."
        ) from error
    if run is not None:
        known = getattr(getattr(stable_baselines3, run.upper(), None), "policy_aliases", {})
        if not issubclass(network, tuple(known.values())):
            raise ValueError(f"it holds SB3's {network.__name__}, which {run} does not train.")
    if is_game(env):
        raise ValueError("an SB3 model cannot play a PettingZoo env.")
    trained, seen = saved["observation_space"], single_space(env, "observation_space")
    if outline(_as_sb3_sees(seen, trained)) != outline(trained):
        raise ValueError(f"it observes {trained}, but the env gives {seen}.")
    if (actions := single_space(env, "action_space")) != saved["action_space"]:
        raise ValueError(f"it acts in {saved['action_space']}, but the env takes {actions}.")
    return policy, network.__name__


def outline(space: Space[Any]) -> Any:
    """A space without its Boxes' bounds, which ``VecNormalize`` and env options change."""
    if isinstance(space, spaces.Dict):
        return {key: outline(item) for key, item in space.items()}
    return space.shape if isinstance(space, spaces.Box) else space


def _as_sb3_sees(space: Any, trained: Any) -> Any:
    """SB3 moves an image's channels to the front, both in training and in ``predict``."""
    from stable_baselines3.common.vec_env import VecTransposeImage

    if isinstance(space, spaces.Dict) and isinstance(trained, spaces.Dict):
        own = trained.spaces
        return spaces.Dict({k: _as_sb3_sees(s, own.get(k, s)) for k, s in space.items()})
    with contextlib.suppress(AssertionError):  # it is not an image
        return space if space == trained else VecTransposeImage.transpose_space(space)
    return space


def _holds_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "policy.pth" in archive.namelist()
    except zipfile.BadZipFile:
        return False
