"""Reading saved episodes, whichever layout they have."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpsampler.common.files import PathLike
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, parts_of
from mpsampler.rollout.agents import holds_sb3_model
from mpsampler.rollout.old_files import is_shelf, read_old_file
from mpsampler.rollout.store import is_store, read_manifest, read_store
from mpsampler.rollout.summary import Tally, as_json
from mpsampler.train.saved import describe_checkpoint, is_checkpoint

__all__ = ["describe", "iter_episodes", "load_episodes"]


def iter_episodes(path: PathLike, *, allow_pickle: bool = False) -> Iterator[Any]:
    """One ``EpisodeBatch`` for each episode, or for a multi-agent env one ``MultiAgentBatch``.

    Args:
        path: A store, or with ``allow_pickle`` a file or shelf in ``rllib rollout``'s layout.
        allow_pickle: Unpickling can run any code, so allow it only for files that you trust.

    Raises:
        ValueError: If ``path`` holds no episodes, or on reaching one that is damaged.
    """
    path = Path(path)
    if path.is_dir():
        read_manifest(path)
        return read_store(path)
    if not (path.exists() or is_shelf(path)):
        raise ValueError(f"There is no file or folder {path}.")
    if not allow_pickle:
        raise ValueError(
            f"{path} is not a store, so reading it means unpickling, which can run any code. "
            "If you trust it, use --allow-pickle, or allow_pickle=True in Python."
        )
    return read_old_file(path)


def load_episodes(path: PathLike, *, allow_pickle: bool = False) -> Any:
    """All that ``iter_episodes`` gives, as one batch."""
    episodes = list(iter_episodes(path, allow_pickle=allow_pickle))
    if not episodes:
        raise ValueError(f"{os.fspath(path)} holds no episodes.")
    return type(episodes[0]).concatenate(*episodes)


def describe(path: PathLike, *, allow_pickle: bool = False) -> dict[str, Any]:
    """What ``mpsampler inspect --json`` prints about saved episodes or a checkpoint."""
    path = Path(path)
    facts: dict[str, Any]
    if is_checkpoint(path):
        facts = {"kind": "checkpoint", **describe_checkpoint(path)}
    elif path.is_file() and (path.suffix.lower() == ".zip" or holds_sb3_model(path)):
        facts = {"kind": "Stable-Baselines3 model", **_describe_sb3(path)}
    elif is_store(path):
        manifest = read_manifest(path)
        facts = {
            "kind": "episode store",
            "format_version": manifest["format_version"],
            "complete": manifest["episodes"] is not None,
            "checkpoint": manifest.get("checkpoint"),
            **{key: manifest["settings"].get(key) for key in ("algorithm", "env", "explore")},
            **_describe_episodes(read_store(path), manifest["seed"]),
        }
    elif path.is_dir():
        raise ValueError(f"{path} is neither an episode store nor a checkpoint.")
    else:
        episodes = iter_episodes(path, allow_pickle=allow_pickle)
        facts = {"kind": "pickled episodes", **_describe_episodes(episodes, None)}
    result: dict[str, Any] = as_json(facts)
    return result


def _describe_episodes(episodes: Iterator[AnyBatch], seed: int | None) -> dict[str, Any]:
    tally = Tally()
    specs: dict[Any, Any] = {}
    infos: dict[str, set[str]] = {"env_infos": set(), "agent_infos": set()}
    for episode in episodes:
        tally.add(episode)
        for key, part in (
            {None: episode}.items() if isinstance(episode, EpisodeBatch) else episode.items()
        ):
            specs.setdefault(key, part.env_spec)
        for name, keys in infos.items():
            keys.update(str(key) for part in parts_of(episode) for key in getattr(part, name))
    facts = dataclasses.asdict(tally.summary(seed))
    for name in "observation_space", "action_space":
        by_policy = {key: " ".join(str(getattr(spec, name)).split()) for key, spec in specs.items()}
        facts[name] = by_policy.get(None, by_policy)
    return {**facts, **{name: sorted(keys) for name, keys in infos.items()}}


def _describe_sb3(path: Path) -> dict[str, Any]:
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
        raise ValueError(f"{path} is damaged, or is not a Stable-Baselines3 model.") from None
