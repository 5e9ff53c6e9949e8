"""Reading saved episodes, whichever layout they have."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.returns import episode_returns
from mpsampler.rollout.agents.sb3_models import describe_sb3, is_sb3_file
from mpsampler.rollout.episodes import Resets
from mpsampler.rollout.rllib_files import is_shelf, read_old_file
from mpsampler.rollout.summary import RolloutStats, as_json
from mpsampler.store import EpisodeStore
from mpsampler.store.episodes import concatenate, whole_episodes
from mpsampler.store.files import PathLike
from mpsampler.store.manifest import is_store
from mpsampler.train.saving.saved import describe_checkpoint, is_checkpoint

__all__ = ["describe", "iter_episodes", "list_episodes", "load_episodes"]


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
        return iter(EpisodeStore(path, allow_pickle=allow_pickle))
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
    batches = list(_batches(Path(path), allow_pickle, unpickle=True))
    if not batches:
        raise ValueError(f"{os.fspath(path)} holds no episodes.")
    return concatenate(batches)


def describe(path: PathLike, *, allow_pickle: bool = False) -> dict[str, Any]:
    """What ``mpsampler inspect --json`` prints about saved episodes or a checkpoint."""
    path = Path(path)
    facts: dict[str, Any]
    if is_checkpoint(path):
        facts = {"kind": "checkpoint", **describe_checkpoint(path)}
    elif is_sb3_file(path):
        facts = {"kind": "Stable-Baselines3 model", **describe_sb3(path)}
    elif is_store(path):
        store = EpisodeStore(path)
        manifest = store.manifest
        facts = {
            "kind": "episode store",
            "format_version": manifest["format_version"],
            "complete": manifest["episodes"] is not None,
            "checkpoint": manifest.get("checkpoint"),
            **{key: manifest["settings"].get(key) for key in ("algorithm", "env", "explore")},
            **_describe_episodes(store.batches(unpickle=False), manifest["seed"]),
        }
    elif path.is_dir():
        raise ValueError(f"{path} is neither an episode store nor a checkpoint.")
    else:
        episodes = iter_episodes(path, allow_pickle=allow_pickle)
        facts = {"kind": "pickled episodes", **_describe_episodes(episodes, None)}
    result: dict[str, Any] = as_json(facts)
    return result


def list_episodes(path: PathLike, *, allow_pickle: bool = False) -> Iterator[dict[str, Any]]:
    """What ``mpsampler inspect --episodes`` prints: a row for each episode."""
    path = Path(path)
    resets = Resets.of_store(EpisodeStore(path).manifest) if path.is_dir() else None
    for batch in _batches(path, allow_pickle, unpickle=False):
        columns = batch.episode_ids, batch.lengths, episode_returns(batch), whole_episodes(batch)
        for index, length, total, whole in zip(*(own.tolist() for own in columns), strict=True):
            seed = resets.seed_of(index) if resets else None
            row = {"episode": index, "reset_seed": seed, "length": length, "return": total}
            yield {**row, "cut": not whole}


def _batches(path: Path, allow_pickle: bool, *, unpickle: bool) -> Iterator[AnyBatch]:
    if path.is_dir():
        return EpisodeStore(path, allow_pickle=allow_pickle).batches(unpickle=unpickle)
    return iter_episodes(path, allow_pickle=allow_pickle)


def _describe_episodes(batches: Iterable[AnyBatch], seed: int | None) -> dict[str, Any]:
    stats = RolloutStats()
    specs: dict[Any, Any] = {}
    infos: dict[str, set[str]] = {"env_infos": set(), "agent_infos": set()}
    for batch in batches:
        stats.add(batch)
        for key, part in ({None: batch} if isinstance(batch, EpisodeBatch) else batch).items():
            specs.setdefault(key, part.env_spec)
            for name, keys in infos.items():
                keys.update(map(str, getattr(part, name)))
    facts = dataclasses.asdict(stats.summary(seed))
    for name in "observation_space", "action_space":
        by_policy = {key: " ".join(str(getattr(spec, name)).split()) for key, spec in specs.items()}
        facts[name] = by_policy.get(None, by_policy)
    return {**facts, **{name: sorted(keys) for name, keys in infos.items()}}
