"""Saved episodes as another library's dataset."""

from pathlib import Path
from typing import Any

from mpsampler.common.files import PathLike
from mpsampler.envs.seeding import derive
from mpsampler.rollout.reading import iter_episodes
from mpsampler.rollout.store import read_manifest

__all__ = ["export_minari"]


def export_minari(path: PathLike, dataset_id: str, *, allow_pickle: bool = False) -> Any:
    """Write what ``iter_episodes`` gives as a Minari dataset, and return that."""
    from mpsampler.integrations.minari import to_minari

    episodes = iter_episodes(path, allow_pickle=allow_pickle)
    if not Path(path).is_dir():
        return to_minari(episodes, dataset_id)
    manifest = read_manifest(Path(path))
    return to_minari(
        episodes,
        dataset_id,
        seeds=lambda index: derive(manifest["seed"], "episode", index=index),
        algorithm=manifest["settings"].get("algorithm"),
        env_spec=manifest.get("env_spec"),
    )
