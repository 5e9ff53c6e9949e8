"""Writing a trainer's experience to an episode store."""

import enum
import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, join_rounds, places_of
from mpsampler.envs.resolver import name_of_env
from mpsampler.store import StoreWriter
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.envs import TrainingEnv

#: An episode that outgrows this is stored in pieces, since it may never end.
_MAX_EPISODE_BYTES = 256 * 2**20
#: Settings are compared to this depth, since objects may refer to each other.
_DEEPEST = 8


def settings_of_run(algorithm: str, env: TrainingEnv, config: Mapping[str, Any]) -> dict[str, Any]:
    """What must be the same for two runs' episodes to be of one kind, as JSON values."""
    return {
        "algorithm": algorithm,
        "env": None if env.given is None else name_of_env(env.given),
        "filtered": config["observation_filter"] != "NoFilter",
        **{key: _outline(config[key]) for key in ("env_config", "horizon", "preprocessor")},
        "env_layers": _outline(env.layers),
    }


def _outline(value: Any, depth: int = 0) -> Any:
    """It is the same in every process for equal settings, which a pickle or a repr is not."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float | np.generic | os.PathLike | enum.Enum | bytes | Space):
        return str(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    name = getattr(value, "__qualname__", None) if callable(value) else None
    if name is not None or depth == _DEEPEST:
        return name or type(value).__qualname__
    if isinstance(value, Mapping):
        return {str(key): _outline(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_outline(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    attributes = getattr(value, "__dict__", {})
    public = {key: item for key, item in attributes.items() if not key.startswith("_")}
    return {type(value).__qualname__: _outline(public, depth + 1)}


class OutputWriter:
    """Joins one sampler's fragments into episodes, and stores each when it ends.

    Args:
        settings: For the manifest. An existing store is added to if it has the same.
    """

    def __init__(self, path: str, seed: int, settings: Mapping[str, Any]) -> None:
        self._store = StoreWriter(path, resume=True)
        try:
            self._store.describe(seed=seed, settings=dict(settings), budget={})
        except ValueError as error:
            self._store.close()
            raise ConfigError(f"The config key 'output' cannot be {path}: {error}") from None
        self._running: dict[tuple[int, int], list[AnyBatch]] = defaultdict(list)
        self._nbytes: dict[tuple[int, int], int] = defaultdict(int)

    def add(self, batch: AnyBatch, finished: Collection[int]) -> None:
        """``finished`` has the ids of the episodes that are now known to be over."""
        for place, fragment in zip(places_of(batch), _by_episode(batch), strict=True):
            episode_id = int(fragment.episode_ids[0])
            if place in self._running and self._running[place][0].episode_ids[0] != episode_id:
                self._write(place)
            self._running[place].append(fragment)
            self._nbytes[place] += fragment.nbytes
            if episode_id in finished or self._nbytes[place] > _MAX_EPISODE_BYTES:
                self._write(place)

    def flush(self) -> None:
        self._store.flush()

    def close(self) -> None:
        """Episodes that are still running are stored as far as they got."""
        with self._store:
            for place in list(self._running):
                self._write(place)
            self._store.finish()

    def _write(self, place: tuple[int, int]) -> None:
        del self._nbytes[place]
        self._store.add(join_rounds(self._running.pop(place)))


def _by_episode(batch: AnyBatch) -> Iterator[AnyBatch]:
    """Copies, as a view would keep the whole batch in memory."""
    if isinstance(batch, EpisodeBatch):
        yield from map(EpisodeBatch.concatenate, batch.split())
        return
    found: dict[int, dict[Any, list[EpisodeBatch]]] = defaultdict(lambda: defaultdict(list))
    for policy_id, part in batch.items():
        for entry in part.split():
            found[int(entry.episode_ids[0])][policy_id].append(entry)
    for row, episode_id in enumerate(batch.episode_ids.tolist()):
        parts = {key: EpisodeBatch.concatenate(*own) for key, own in found[episode_id].items()}
        idle = [batch.idle_rewards[row]], [batch.idle_policies[row]]
        yield MultiAgentBatch(parts, [episode_id], [batch.lengths[row]], *idle)
