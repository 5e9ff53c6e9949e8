"""Writing a trainer's experience to an episode store."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, join_rounds, places_of
from mpsampler.store import StoreWriter
from mpsampler.train.config.keys import ConfigError

#: An episode that outgrows this is stored in pieces, since it may never end.
_MAX_EPISODE_BYTES = 256 * 2**20


class OutputWriter:
    """Joins one sampler's fragments into episodes, and stores each when it ends.

    Args:
        settings: For the manifest. An existing store is added to if it has the same.
    """

    def __init__(self, path: str, seed: int, settings: Mapping[str, Any]) -> None:
        self._store = StoreWriter(path, resume=True)
        if self._store.resumed and self._store.resumed["settings"] != settings:
            self._store.close()
            raise ConfigError(
                f"The config key 'output' is {path}, a store from another kind of run "
                f"({self._store.resumed['settings']}). Choose another folder."
            )
        self._store.describe(seed=seed, settings=dict(settings), budget={})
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
    columns = batch.episode_ids.tolist(), batch.lengths.tolist(), batch.idle_rewards
    for episode_id, length, idle in zip(*columns, strict=True):
        parts = {key: EpisodeBatch.concatenate(*own) for key, own in found[episode_id].items()}
        yield MultiAgentBatch(parts, [episode_id], [length], [idle])
