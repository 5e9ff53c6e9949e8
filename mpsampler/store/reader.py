"""Reading a store, one file at a time."""

import bisect
import functools
from collections.abc import Iterator
from pathlib import Path

from mpsampler.data.multi_agent import AnyBatch, policy_batches
from mpsampler.data.spec import EnvSpec
from mpsampler.store.episode_files import list_files, missing_file
from mpsampler.store.episodes import concatenate, separate
from mpsampler.store.files import PathLike
from mpsampler.store.manifest import read_manifest
from mpsampler.store.pickled_values import unpack_objects

__all__ = ["EpisodeStore", "salvage"]


class EpisodeStore:
    """The episodes in a store, as a sequence. It holds only one of the store's files in memory.

    ``store[k]`` is episode k: an ``EpisodeBatch``, or for a multi-agent env a ``MultiAgentBatch``.
    ``batches()`` is much faster where the episodes need not be apart.

    Args:
        path: The store's folder.
        allow_pickle: Whether to load values that only pickle could hold, such as those of some
            custom spaces. Unpickling can run any code, so allow it only for stores that you trust.

    Attributes:
        manifest: How the episodes were made: the ``seed``, the ``settings`` and more.

    Raises:
        ValueError: If ``path`` is no store, or on reaching a file that is damaged or missing.
    """

    def __init__(self, path: PathLike, *, allow_pickle: bool = False) -> None:
        self._path, self._allow_pickle = Path(path), allow_pickle
        self.manifest = read_manifest(self._path)
        self._count: int | None = self.manifest["episodes"]
        files = list_files(self._path)
        self._files = [file for file in files if self._count is None or file.first < self._count]
        self._cached: list[AnyBatch] = []
        if self._files[0].first if self._files else self._count:
            raise missing_file(self._path, 0)

    @property
    def n_batches(self) -> int:
        """The number of files. Each holds at least one episode, and about a megabyte if it can."""
        return len(self._files)

    def batch(self, index: int) -> AnyBatch:
        """The episodes of one file."""
        batch, pickled = self._read(index)
        return _unpickled(batch, self._path, self._allow_pickle) if pickled else batch

    def batches(self, *, unpickle: bool = True) -> Iterator[AnyBatch]:
        """Each file's episodes. Without ``unpickle``, pickled values stay as placeholders."""
        for index in range(self.n_batches):
            yield self.batch(index) if unpickle else self._read(index)[0]

    @functools.cached_property
    def env_spec(self) -> EnvSpec:
        """That of the first file; in a multi-agent store, of the first policy there."""
        if not self._files:
            raise ValueError(f"{self._path} holds no episodes.")
        return policy_batches(self._read(0)[0])[0].env_spec

    def __len__(self) -> int:
        if self._count is None:
            self._count = int(self._read(-1)[0].episode_ids[-1]) + 1 if self._files else 0
        return self._count

    def __iter__(self) -> Iterator[AnyBatch]:
        for batch in self.batches():
            yield from separate(batch, int(batch.episode_ids[0]))

    def __getitem__(self, index: int) -> AnyBatch:
        index = range(len(self))[index]
        position = bisect.bisect(self._files, index, key=lambda file: file.first) - 1
        first = self._files[position].first
        if not (self._cached and self._cached[0].episode_ids[0] == first):
            self._cached = list(separate(self.batch(position), first))
        return self._cached[index - first]

    def _read(self, index: int) -> tuple[AnyBatch, bool]:
        index = range(self.n_batches)[index]
        file = self._files[index]
        batch, pickled = file.read()
        end = file.first + len(batch.episode_ids)
        expected = self._files[index + 1].first if index + 1 < self.n_batches else self._count
        if expected is not None and end < expected:
            raise missing_file(self._path, end)
        if expected is not None and end > expected:  # a writer has added to it since it was opened
            batch = concatenate(list(separate(batch, file.first))[: expected - file.first])
        return batch, pickled


def salvage(path: PathLike, *, allow_pickle: bool = False) -> Iterator[AnyBatch]:
    """A batch for each file that is left in a store from which some are missing.

    Add them to a new ``StoreWriter`` to get a store that opens again.
    """
    for file in list_files(Path(path)):
        batch, pickled = file.read()
        yield _unpickled(batch, Path(path), allow_pickle) if pickled else batch


def _unpickled(batch: AnyBatch, path: Path, allow_pickle: bool) -> AnyBatch:
    if not allow_pickle:
        raise ValueError(
            f"{path} holds pickled objects, and unpickling can run any code. If you trust it, use "
            "--allow-pickle, or allow_pickle=True in Python."
        )
    return unpack_objects(batch)
