"""Stable-Baselines3's zip files: what one holds, and whether it fits an env."""

import contextlib
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from mpsampler.envs.adapters.pettingzoo import is_game
from mpsampler.errors import one_line
from mpsampler.rollout.agents.envs import single_space

__all__ = [
    "check_is_model",
    "describe_sb3",
    "is_sb3_file",
    "load_sb3",
    "outline",
    "training_settings",
]

#: What a model saves that is neither private nor a setting.
_RUN_STATE = (
    *("num_timesteps", "start_time", "tensorboard_log", "verbose", "exploration_rate"),
    *("ep_info_buffer", "ep_success_buffer", "observation_space", "action_space"),
)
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


def training_settings(path: Path) -> dict[str, Any]:
    """The model's hyperparameters and its seed, from the readable copies."""
    with zipfile.ZipFile(path) as archive:
        data = json.loads(re.sub(rb" at 0x[0-9a-fA-F]+", b"", archive.read("data")))
    for value in data.values():
        if isinstance(value, dict):
            value.pop(":serialized:", None)
            value.pop("noise_prev", None)  # where an Ornstein-Uhlenbeck process has got to
    data["total_timesteps"] = data.get("_total_timesteps")
    return {key: own for key, own in data.items() if key[:1] != "_" and key not in _RUN_STATE}


def load_sb3(
    path: Path, env: Any, *, run: str | None, explore: bool, vec_normalize: Any, allow_pickle: bool
) -> tuple[Any, str]:
    """The policy, and the name of its class. ``env`` is a built env that it must fit."""
    from mpsampler.integrations.sb3 import from_sb3

    # isort: split
    import stable_baselines3

    try:
        policy = from_sb3(
            path, deterministic=not explore, vec_normalize=vec_normalize, allow_pickle=allow_pickle
        )
    except (TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"its policy, from {describe_sb3(path)['policy']}, cannot be played as SB3's own are "
            f"({one_line(error)}). Name a function that loads it, as module:function."
        ) from error
    network = type(policy.network)
    if run is not None:
        known = getattr(getattr(stable_baselines3, run.upper(), None), "policy_aliases", {})
        if not issubclass(network, tuple(known.values())):
            raise ValueError(f"it holds SB3's {network.__name__}, which {run} does not train.")
    if is_game(env):
        raise ValueError("an SB3 model cannot play a PettingZoo env.")
    trained, seen = policy.network.observation_space, single_space(env, "observation_space")
    if outline(_as_sb3_sees(seen, trained)) != outline(trained):
        raise ValueError(f"it observes {trained}, but the env gives {seen}.")
    taken, actions = policy.network.action_space, single_space(env, "action_space")
    if actions != taken:
        raise ValueError(f"it acts in {taken}, but the env takes {actions}.")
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
