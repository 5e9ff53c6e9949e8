"""Writing a store so that it holds whole episodes 0 to n-1 at every moment.

Each file appears by a rename, and in order. The last one is rewritten until it is full, so where
one file ends depends only on the episodes, and not on when they were flushed. The exception
is a file that cannot be replaced, as on Windows while a reader has it open: it ends where it is.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array
from mpsampler.store.episode_files import EpisodeFile, list_files, missing_file
from mpsampler.store.episodes import concatenate, copy_of, separate
from mpsampler.store.files import UNFINISHED, PathLike, check_writable, locked, remove_drafts
from mpsampler.store.manifest import MANIFEST, first_difference, read_manifest, write_manifest
from mpsampler.store.pickled_values import pack_objects
from mpsampler.store.tagged_json import decode, encode

__all__ = ["StoreWriter"]

_FILE_EPISODES = 512
_FILE_BYTES = 1 << 20


class StoreWriter:
    """Adds episodes to a store, which it locks until it is closed. Use it in a ``with`` block.

    What the folder holds is left alone until there is an episode to add. A store holds one kind
    of episode: those with other spaces are refused, and so is resuming with other settings.

    Args:
        path: The store's folder. It is made if need be.
        resume: Add to the episodes of an existing store.
        overwrite: Replace an existing store.
        allow_pickle: Pickle the infos that need it, instead of refusing them.

    Attributes:
        resumed: The manifest of the store that is being continued, if one is.
        gaps: The episodes of the files that are missing from that store. Nothing can be added
            until ``fill`` has been given them.

    Raises:
        ValueError: If the folder is in use, is damaged, or holds what may not be replaced.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        resume: bool = False,
        overwrite: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self._path = path = Path(path)
        self._allow_pickle = allow_pickle
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file, but a store is a folder. Choose another name.")
        with contextlib.ExitStack() as stack:
            created = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path, f"Another rollout or trainer is writing {path}."))
            if created:
                stack.callback(_remove_if_empty, path)
            self._old = None
            if any(not entry.name.endswith(UNFINISHED) for entry in path.iterdir()):
                self._old = read_manifest(path)
                if not (resume or overwrite):
                    raise ValueError(
                        f"{path} exists. Use --resume or --overwrite, or another name."
                    )
            check_writable(path / MANIFEST)
            self.resumed = self._old if resume else None
            self._spaces = _Spaces(path)
            self.gaps: list[range] = []
            self._kept = self._survey() if self.resumed else 0
            self._cleanup = stack.pop_all()
        self._facts: dict[str, Any] = self.resumed or {}
        self._started = self._unsaved = False
        # The last file's first episode, its episodes so far, and how many of those are written.
        self._first = self._nbytes = self._in_file = 0
        self._episodes: list[AnyBatch] = []

    def stored(self) -> Iterator[AnyBatch]:
        """Batches of the episodes before the first missing one, with nothing unpickled."""
        expected = 0
        for file in list_files(self._path):
            if file.first != expected:
                return
            batch = file.read()[0]
            expected += len(batch.episode_ids)
            yield batch

    def fill(self, gap: range, episodes: Iterable[AnyBatch]) -> None:
        """Write one of the ``gaps`` again, from a batch for each of its episodes."""
        self._first = gap.start
        try:
            for _, episode in zip(gap, episodes, strict=True):
                self._spaces.check(episode)
                self._write(pack_objects(episode, in_infos=self._allow_pickle))
            self.flush()
        finally:
            self._episodes, self._nbytes, self._in_file, self._unsaved = [], 0, 0, False
        self.gaps.remove(gap)

    def keep(self, episodes: int) -> None:
        """Discard all but this many of the ``stored`` episodes. Call it before ``add``."""
        self._kept = episodes

    def describe(self, **facts: Any) -> None:
        """Say what the manifest holds, such as the ``seed`` and a dict of ``settings``.

        Raises:
            ValueError: If a store that is being continued has a gap, or other ``settings``. One
                that it lacks is not compared, since an earlier release may not have recorded it.
        """
        self._refuse_gaps()
        if self.resumed:
            then, now = self.resumed["settings"], json.loads(json.dumps(facts.get("settings", {})))
            if change := first_difference(then, {key: now.get(key) for key in then}):
                raise ValueError(
                    f"{self._path} is a store from another kind of run: it was made with {change}. "
                    "Choose another folder."
                )
        self._facts = facts

    def mark(self) -> None:
        """Make a new folder a store now, as one that holds only other files would be refused."""
        if self._old is None:
            write_manifest(self._path, self._facts, None)

    def add(self, batch: AnyBatch) -> None:
        """Add each episode or fragment, numbered on from the last. ``flush`` writes them."""
        self._spaces.check(batch)
        for episode in separate(batch, 0):
            episode = pack_objects(episode, in_infos=self._allow_pickle)
            self._start()
            self._write(episode)

    def flush(self) -> None:
        """Write what has been added, so that a kill cannot lose it."""
        if self._unsaved:
            try:
                EpisodeFile(self._path, self._first).write(concatenate(self._episodes))
            except PermissionError:
                if not self._in_file:
                    raise
                self._end_file()
                EpisodeFile(self._path, self._first).write(concatenate(self._episodes))
            self._unsaved = False
        self._in_file = len(self._episodes)
        if self._is_full:
            self._end_file()

    def finish(self) -> None:
        """Flush, and note in the manifest that the store is complete."""
        self._start()
        self.flush()
        write_manifest(self._path, self._facts, self._first + len(self._episodes))

    def close(self) -> None:
        """Flush, and unlock the folder."""
        with self._cleanup:
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # After a failed write, flushing would fail again and hide the first error.
        with contextlib.suppress(*[OSError] * (error is not None)):
            self.close()

    @property
    def _is_full(self) -> bool:
        return len(self._episodes) >= _FILE_EPISODES or self._nbytes >= _FILE_BYTES

    def _end_file(self) -> None:
        """The episodes that are not in the last file yet will start the next."""
        done, self._in_file = self._in_file, 0
        self._first, self._episodes = self._first + done, self._episodes[done:]
        self._nbytes = sum(episode.nbytes for episode in self._episodes)

    def _survey(self) -> int:
        """Note the spaces and the gaps of what is stored. Returns the next episode's number."""
        end = 0
        for file in list_files(self._path):
            if file.first > end:
                self.gaps.append(range(end, file.first))
            batch = file.read()[0]
            self._spaces.note(batch)
            end = file.first + len(batch.episode_ids)
        return end

    def _refuse_gaps(self) -> None:
        if self.gaps:
            raise missing_file(self._path, self.gaps[0].start)

    def _write(self, episode: AnyBatch) -> None:
        self._append(episode)
        self._unsaved = True
        if self._is_full:
            self.flush()

    def _append(self, episode: AnyBatch) -> None:
        index = self._first + len(self._episodes)
        self._nbytes += episode.nbytes
        # A view that waits for the file to fill would keep a sampler's whole batch alive.
        waits = self._nbytes < _FILE_BYTES
        self._episodes.append(copy_of(episode, index) if waits else next(separate(episode, index)))

    def _start(self) -> None:
        """At each point on the way, the manifest is true of the episodes beside it."""
        if self._started:
            return
        self._refuse_gaps()
        files = list_files(self._path)
        kept = [file for file in files if file.first < self._kept]
        if self._old is not None:
            write_manifest(self._path, self._old, None)
        for stale in reversed(files[len(kept) :]):
            stale.path.unlink()
        remove_drafts(self._path)
        write_manifest(self._path, self._facts, None)
        self._started, self._first = True, self._kept
        if kept:
            self._first, last = kept[-1].first, kept[-1].read()[0]
            for episode in list(separate(last, 0))[: self._kept - self._first]:
                self._append(episode)
            self._unsaved = len(self._episodes) < len(last.episode_ids)
            self.flush()


class _Spaces:
    """The spaces of a store's episodes, by policy id. A single agent's are under None."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[Any, tuple[Any, Any]] = {}

    def note(self, batch: AnyBatch) -> None:
        self._known |= _spaces_of(batch)

    def check(self, batch: AnyBatch) -> None:
        """A file has one record of its spaces, so it would give other episodes the wrong ones."""
        found = _spaces_of(batch)
        if self._known and found and (None in found) != (None in self._known):
            raise ValueError(f"{self._path} cannot mix single-agent and multi-agent episodes.")
        for policy_id, now in found.items():
            then = self._known.get(policy_id, now)
            if then != now and _as_stored(then) != _as_stored(now):
                raise ValueError(
                    f"{self._path} holds episodes of an env that observes {then[0]} and acts in "
                    f"{then[1]}, but these have {now[0]} and {now[1]}. Choose another folder."
                )
        self._known |= found


def _spaces_of(batch: AnyBatch) -> dict[Any, tuple[Any, Any]]:
    parts = {None: batch} if isinstance(batch, EpisodeBatch) else batch
    return {
        policy_id: (part.env_spec.observation_space, part.env_spec.action_space)
        for policy_id, part in parts.items()
    }


def _as_stored(spaces: tuple[Any, Any]) -> Any:
    """A custom space is stored as only its name, shape and dtype."""
    arrays: dict[str, Array] = {}
    return decode(encode(spaces, arrays), arrays)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
