"""The files of ``rllib rollout``: one pickled list of episodes, or a shelf of them."""

import dbm
import itertools
import pickle
import shelve
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpsampler.data.multi_agent import AnyBatch
from mpsampler.errors import one_line
from mpsampler.rollout.rllib_steps import from_steps, to_steps
from mpsampler.store.files import check_writable, replacing

__all__ = ["PickleWriter", "ShelfWriter", "is_shelf", "read_old_file"]

_COUNT = "num_episodes"
# Each of dbm's back ends adds its own suffixes to a shelf's name.
_SHELF_SUFFIXES = (".dat", ".dir", ".bak", ".db", ".pag", "-wal", "-shm")


def is_shelf(path: Path) -> bool:
    return bool(dbm.whichdb(str(path)))


def read_old_file(path: Path) -> Iterator[AnyBatch]:
    """This unpickles."""
    try:
        # The old command could leave an empty episode, which a batch cannot hold.
        for index, steps in enumerate(
            filter(len, _shelved(path) if is_shelf(path) else _listed(path))
        ):
            yield from_steps(steps, index)
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"Cannot read episodes from {path}: {one_line(error)}") from error


def _listed(path: Path) -> list[Any]:
    with path.open("rb") as file:
        episodes = pickle.load(file)
    if not isinstance(episodes, list):
        raise ValueError(f"it holds a {type(episodes).__name__}, not a list.")
    return episodes


def _shelved(path: Path) -> Iterator[Any]:
    # Opened read-only, SQLite overlooks what a killed writer left in its log.
    with shelve.open(str(path), "w" if Path(f"{path}-wal").exists() else "r") as shelf:
        # The old command wrote the count only at its end, and kept an earlier run's extra keys.
        if _COUNT in shelf:
            keys: Iterator[str] = map(str, range(shelf[_COUNT]))
        else:
            keys = itertools.takewhile(shelf.__contains__, map(str, itertools.count()))
        for key in keys:
            yield shelf[key]


class PickleWriter:
    """Keeps every episode in memory, and writes them when closed."""

    def __init__(self, path: Path, *, overwrite: bool, save_info: bool) -> None:
        _check(path, overwrite)
        self._path, self._save_info = path, save_info
        self._episodes: list[Any] = []

    def add(self, episode: AnyBatch) -> None:
        self._episodes.append(to_steps(episode, save_info=self._save_info))

    def close(self) -> None:
        if self._episodes:
            with replacing(self._path, or_beside=True) as draft, draft.open("wb") as file:
                pickle.dump(self._episodes, file)
            for stale in _shelf_files(self._path):  # or readers would find the shelf first
                stale.unlink()


class ShelfWriter:
    """Replaces an earlier shelf when it gets its first episode."""

    def __init__(self, path: Path, *, overwrite: bool, save_info: bool) -> None:
        others = [Path(f"{path}{suffix}") for suffix in _SHELF_SUFFIXES]
        if not is_shelf(path) and (taken := [other for other in others if other.exists()]):
            raise ValueError(f"{taken[0]} is not part of a shelf, but a shelf may need its name.")
        _check(path, overwrite)
        self._path, self._save_info = path, save_info
        self._database: Any = None
        self._count = 0

    def add(self, episode: AnyBatch) -> None:
        content = pickle.dumps(to_steps(episode, save_info=self._save_info))
        if self._database is None:
            mode = 0o666
            for stale in filter(Path.exists, [*_shelf_files(self._path), self._path]):
                mode &= stale.stat().st_mode
                stale.unlink()
            self._database = dbm.open(str(self._path), "n", mode)  # noqa: SIM115
        try:
            self._database[str(self._count)] = content
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._count += 1
        # dbm.dumb overwrites a value at once, but records its new size only in a sync, during
        # which it has no index. A pickle of constant size makes that sync unnecessary.
        self._database[_COUNT] = pickle.BININT + struct.pack("<i", self._count) + pickle.STOP
        if not self._is_dumb and hasattr(self._database, "sync"):
            self._database.sync()

    @property
    def _is_dumb(self) -> bool:
        return type(self._database).__module__ == "dbm.dumb"

    def close(self) -> None:
        if self._database is None:
            return
        try:
            self._database.close()
        except OSError as error:
            error.filename = str(self._path)
            # On a full disk dbm.dumb has moved its index aside, and cannot write the new one.
            if self._is_dumb and (backup := Path(f"{self._path}.bak")).exists():
                with backup.open("r+b") as file:
                    file.truncate(file.read().rfind(b"\n") + 1)
                backup.replace(f"{self._path}.dir")
            raise


def _shelf_files(path: Path) -> list[Path]:
    files = [Path(f"{path}{suffix}") for suffix in _SHELF_SUFFIXES]
    return [file for file in files if file.exists()] if is_shelf(path) else []


def _check(path: Path, overwrite: bool) -> None:
    check_writable(path)
    if not overwrite and (path.exists() or is_shelf(path)):
        raise ValueError(f"{path} exists. Use --overwrite, or another name.")
