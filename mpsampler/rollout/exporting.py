"""Saved episodes as another library's dataset."""

from pathlib import Path
from typing import Any

from mpsampler.rollout.episodes import Resets
from mpsampler.rollout.reading import iter_episodes
from mpsampler.store.files import PathLike
from mpsampler.store.manifest import read_manifest

__all__ = ["export_minari"]


def export_minari(path: PathLike, dataset_id: str, *, allow_pickle: bool = False) -> Any:
    """Write what ``iter_episodes`` gives as a Minari dataset, and return that.

    - Images are kept exactly, not as JPEG. Each episode has the seed of its reset, and
      ``recover_environment`` works if the env was given by id.
    - Observations and infos have one row more than actions, with that of ``reset`` first. An info
      that some rows lack has a mask under ``"_" + key``. Minari returns text infos as bytes.
    - ``infos["agent_infos"]`` has a row for each action.
    - Minari cannot hold multi-agent episodes, Sequence, Graph, OneOf or custom spaces, or infos of
      changing shape. Those are refused.
    """
    from mpsampler.integrations.minari import to_minari

    episodes = iter_episodes(path, allow_pickle=allow_pickle)
    if not Path(path).is_dir():
        return to_minari(episodes, dataset_id)
    manifest = read_manifest(Path(path))
    resets = Resets.of_store(manifest)
    return to_minari(
        episodes,
        dataset_id,
        seeds=resets.seed_of if resets else None,
        algorithm=manifest["settings"].get("algorithm"),
        env_spec=manifest.get("env_spec"),
    )
