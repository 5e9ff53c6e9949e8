"""Episodes as a Minari dataset, with nothing lost."""

import errno
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import InfoLog, Infos, concatenate_infos
from mpsampler.data.nest import Array, map_nest
from mpsampler.data.returns import present
from mpsampler.store.files import rename

try:
    import minari
    import minari.dataset._storages.hdf5_storage  # Minari would miss h5py and pillow only later
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces
    from minari.storage.datasets_root_dir import get_dataset_path
except ImportError as error:
    raise ImportError(
        'Cannot import Minari. In a checkout of mpsampler, run: pip install ".[minari]"'
    ) from error

__all__ = ["to_minari"]

_SPARE_BYTES = 4 << 20


def to_minari(
    episodes: Iterable[EpisodeBatch],
    dataset_id: str,
    *,
    seeds: Callable[[int], int] | None = None,
    algorithm: str | None = None,
    env_spec: str | None = None,
) -> Any:
    """Write a new dataset, reading each episode back to check it, and return it.

    The dataset appears whole or not at all.

    Args:
        episodes: Batches of whole episodes. They are taken one at a time.
        dataset_id: Such as "me/walk-v0".
        seeds: From an episode's number to the seed of its reset.
        algorithm: The name of what acted.
        env_spec: A gymnasium spec's ``to_json()``, for ``recover_environment``.

    Raises:
        ValueError: If the dataset exists, or Minari cannot hold some part of the episodes.
    """
    try:
        namespace = parse_dataset_id(dataset_id)[0]
    except (TypeError, ValueError):
        raise ValueError(
            f"{dataset_id!r} is not a Minari id. One looks like me/walk-v0 or walk-v0, with two "
            "characters or more before any slash."
        ) from None
    target = get_dataset_path(dataset_id)
    if os.path.lexists(target):
        raise ValueError(f"The dataset {dataset_id} exists, in {target}. Choose another id.")
    entries = itertools.chain.from_iterable(map(_entries, episodes))
    first = next(entries, None)
    if first is None:
        raise ValueError("There are no episodes to export.")
    metadata = {"algorithm_name": algorithm, "env_spec": env_spec}
    root = get_dataset_path().absolute()  # Minari fails to write under a relative path
    # Minari passes over hidden folders, so it never lists a half-written dataset.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=root) as scratch:
        draft = Path(scratch, "dataset")
        draft.mkdir()
        spaces = first.env_spec.observation_space, first.env_spec.action_space
        try:
            storage = MinariStorage.new(draft / "data", *spaces, jpeg_encoding=False)
        except NotImplementedError as error:
            raise ValueError(f"Minari cannot hold the env's spaces. {error}") from None
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                **{key: value for key, value in metadata.items() if value is not None},
            }
        )
        for index, entry in enumerate(itertools.chain([first], entries)):
            data = _episode_data(entry)
            seed = None if seeds is None else seeds(index)
            # HDF5 does not survive a full disk: it crashes the interpreter.
            if shutil.disk_usage(draft).free < 2 * entry.nbytes + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target))
            storage.update_episodes([EpisodeBuffer(id=index, seed=seed, **data)])
            (stored,) = storage.get_episodes([index])
            _check_kept(data, stored, index)
        if namespace is not None and namespace not in list_local_namespaces():
            create_namespace(namespace)
        rename(draft, target)
    return minari.load_dataset(dataset_id)


def open_dataset(source: str | Path) -> Any:
    """The dataset with this id, or in this folder. It downloads nothing, and runs no new code."""
    data = (source if isinstance(source, Path) else get_dataset_path(source)) / "data"
    if data.exists() and (code := _code_to_run(MinariStorage.read_raw_metadata(data))):
        raise ValueError(
            f"The dataset {source} does not record its spaces, so Minari would run {code[0]!a} to "
            "find them. If you trust it, register its env first, or save it again with its spaces."
        )
    return minari.MinariDataset(data) if isinstance(source, Path) else minari.load_dataset(source)


def _code_to_run(metadata: Mapping[str, Any]) -> list[str]:
    """What Minari would call that is neither a registered env nor one of gymnasium's wrappers."""
    if metadata.keys() >= {"observation_space", "action_space"}:
        return []
    spec = json.loads(metadata.get("env_spec") or "{}")
    named = [own.get("entry_point") for own in (spec, *spec.get("additional_wrappers", ()))]
    known = [own.entry_point for own in gymnasium.registry.values()]
    wrappers = [getattr(gymnasium.wrappers, name, None) for name in dir(gymnasium.wrappers)]
    known += [f"{own.__module__}:{own.__name__}" for own in wrappers if isinstance(own, type)]
    return [str(name) for name in named if name not in known]


def _entries(batch: EpisodeBatch) -> list[EpisodeBatch]:
    if not isinstance(batch, EpisodeBatch):
        raise ValueError("Minari holds the episodes of a single agent, and these have several.")
    return batch.split()


def _episode_data(entry: EpisodeBatch) -> dict[str, Any]:
    """Minari wants one more observation than actions, and reset's info before the steps'."""
    parts = [entry.episode_infos_by_episode, entry.env_infos]
    infos = _as_groups(concatenate_infos(parts, [1, len(entry.rewards)]), "env_infos")
    for name in "agent_infos", "initial_states", "final_states":
        if own := getattr(entry, name):
            if name in infos:
                raise ValueError(f"The env's info has the key {name!r}, which the export needs.")
            infos[name] = _as_groups(own, name)
    observations = map_nest(
        lambda *arrays: np.concatenate(arrays), entry.observations, entry.last_observations
    )
    data = {"observations": observations, "actions": entry.actions, "infos": infos}
    data.update({name: getattr(entry, name) for name in ("rewards", "terminations", "truncations")})
    _flatten(data, "")  # names what HDF5 would fail on
    return data


def _as_groups(infos: Infos, name: str) -> dict[str, Any]:
    """HDF5 has arrays of numbers, arrays of text, and groups of those."""
    groups: dict[str, Any] = {}
    for key, values in infos.items():
        groups[key] = values
        if values.dtype.hasobject:
            rows = np.flatnonzero(present(infos, key)).tolist()
            if all(isinstance(values[row], str) for row in rows):
                groups[key] = np.array([text or "" for text in values], object)
            elif all(isinstance(values[row], Mapping) for row in rows):
                log = InfoLog()
                for row in rows:
                    log.add(row, values[row])
                groups[key] = _as_groups(log.arrays(len(values)), f"{name}/{key}")
    return groups


def _flatten(data: Any, path: str) -> dict[str, Array]:
    """Each array by its path in HDF5, with text as the bytes that Minari may give back."""
    if isinstance(data, dict | tuple):
        if isinstance(data, dict) and not all(isinstance(key, str) and key for key in data):
            raise ValueError(f"Minari cannot hold {path[1:]}: not all its keys are text.")
        items = data.items() if isinstance(data, dict) else enumerate(data)
        return {p: a for key, item in items for p, a in _flatten(item, f"{path}/{key}").items()}
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return {path: data}
    if not all(isinstance(item, str | bytes) for item in data):
        raise ValueError(f"Minari cannot hold {path[1:]}: it is not text or numbers of one shape.")
    return {path: np.array([i.encode() if isinstance(i, str) else i for i in data], object)}


def _check_kept(data: dict[str, Any], stored: dict[str, Any], index: int) -> None:
    found = _flatten({key: stored[key] for key in data}, "")
    for path, array in _flatten(data, "").items():
        back, numeric = found.get(path), not array.dtype.hasobject
        if back is None or back.dtype != array.dtype or not np.array_equal(back, array, numeric):
            raise ValueError(f"Minari would not give back {path[1:]} of episode {index} unchanged.")
