"""The episode store: a folder with a JSON manifest and an npz file for each episode.

Each file appears by a rename, and in order, so the folder holds whole episodes 0 to n-1 at every
moment. The manifest is not rewritten for each of them: it gets their number when the run ends.
"""

import contextlib
import fcntl
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.common.files import UNFINISHED, check_writable, replacing
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.rollout.codec import decode, encode

__all__ = ["FORMAT_VERSION", "StoreWriter", "is_store", "read_manifest", "read_store"]

FORMAT_VERSION = 1

_FORMAT = "mpsampler episodes"
_MANIFEST = "manifest.json"
_HEADER = "header.json"
_FIELDS = (
    *("observations", "last_observations", "actions", "rewards", "terminations", "truncations"),
    *("env_infos", "agent_infos", "initial_states"),
)
_MANIFEST_TYPES = {"seed": int, "settings": dict, "budget": dict, "episodes": int | None}


def is_store(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{path} is not an episode store: it has no {_MANIFEST}.") from None
    except ValueError as error:
        raise ValueError(f"{path / _MANIFEST} is damaged: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{path} is not an episode store: its {_MANIFEST} is another program's.")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade mpsampler.")
    for key, kind in {"format_version": int, **_MANIFEST_TYPES}.items():
        if key not in manifest or not isinstance(manifest[key], kind):
            raise ValueError(f"{path / _MANIFEST} is damaged: it has no valid {key!r}.")
    return manifest


def read_store(path: Path) -> Iterator[AnyBatch]:
    count = read_manifest(path)["episodes"]
    for index in range(_extent(path) if count is None else count):
        yield _read_episode(path, index)


def _file(path: Path, index: int) -> Path:
    return path / f"episode-{index:06}.npz"


def _extent(path: Path) -> int:
    """One more than the highest episode number in the folder."""
    with os.scandir(path) as found:
        matches = (re.fullmatch(r"episode-(\d{6,})\.npz", entry.name) for entry in found)
        return max((int(match[1]) + 1 for match in matches if match), default=0)


def _read_episode(path: Path, index: int) -> AnyBatch:
    file = _file(path, index)
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            record = decode(json.loads(archive[_HEADER]), archive)
        if record["episode"] != index:
            raise ValueError(f"it holds episode {record['episode']}")
        if "policies" not in record:
            return _from_record(record, index)
        parts = {key: _from_record(own, index) for key, own in record["policies"].items()}
        return MultiAgentBatch(parts, [index], [record["env_steps"]], record.get("idle_rewards"))
    except FileNotFoundError:
        raise ValueError(f"{file} is missing. Resume the rollout to make it again.") from None
    except PermissionError:
        raise
    except Exception as error:  # zipfile, numpy and gymnasium each have their own
        raise ValueError(
            f"{file} is damaged ({error}). Delete it, and resume the rollout to make it again."
        ) from error


def _to_record(part: EpisodeBatch) -> dict[str, Any]:
    return {
        **{name: getattr(part, name) for name in _FIELDS},
        "episode_infos": part.episode_infos_by_episode,
        "lengths": part.lengths.tolist(),
        "agent_ids": part.agent_ids.tolist(),
        "env_spec": vars(part.env_spec),
    }


def _from_record(record: dict[str, Any], index: int) -> EpisodeBatch:
    fields = {name: record[name] for name in (*_FIELDS, "episode_infos", "lengths", "agent_ids")}
    ids = [index] * len(record["lengths"])
    return EpisodeBatch(EnvSpec(**record["env_spec"]), episode_ids=ids, **fields)


def _pack(episode: AnyBatch) -> memoryview:
    record: dict[str, Any] = {"episode": int(episode.episode_ids[0])}
    if isinstance(episode, EpisodeBatch):
        record.update(_to_record(episode))
    else:
        record["policies"] = {key: _to_record(part) for key, part in episode.items()}
        record["env_steps"] = episode.env_steps
        record["idle_rewards"] = episode.idle_rewards
    arrays: dict[str, Array] = {}
    header = json.dumps(encode(record, arrays, ""))
    # np.savez would seek back in the file for each array, and stamp it with the time.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getbuffer()


class StoreWriter:
    """Locks the folder until closed, and leaves what is in it alone until it has an episode.

    Attributes:
        resumed: The manifest of the run that is being continued, if one is.
    """

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        self._path = path
        self._created = not path.exists()
        if not self._created and not path.is_dir():
            raise ValueError(f"{path} is a file, but a store is a folder. Choose another name.")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        self._manifest: dict[str, Any] = {}
        self._next: int | None = None
        try:
            self._claim(resume, overwrite)
        except BaseException:
            os.close(self._lock)
            raise

    def _claim(self, resume: bool, overwrite: bool) -> None:
        path = self._path
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another rollout is writing {path}.") from None
        except OSError:
            pass  # some network file systems have no locks
        self._old = None
        if any(not entry.name.endswith(UNFINISHED) for entry in path.iterdir()):
            self._old = read_manifest(path)
            if not (resume or overwrite):
                raise ValueError(f"{path} exists. Use --resume or --overwrite, or another name.")
        self.resumed = self._old if resume else None
        check_writable(path / _MANIFEST)

    def stored(self) -> Iterator[AnyBatch]:
        """The episodes before the first one that is missing."""
        index = 0
        while _file(self._path, index).exists():
            yield _read_episode(self._path, index)
            index += 1

    def describe(self, **manifest: Any) -> None:
        """Say what the manifest holds. Nothing is written before the first episode."""
        self._manifest = {"format": _FORMAT, "format_version": FORMAT_VERSION, **manifest}

    def mark(self) -> None:
        """Make a new folder a store now, as one that holds only other files would be refused."""
        if self._old is None:
            self._write_manifest(self._manifest, None)

    def add(self, episode: AnyBatch) -> None:
        index, content = int(episode.episode_ids[0]), _pack(episode)
        if self._next is None:
            self._start_at(index)
        # A sync of each episode would cost more than sampling it. A file that a power cut
        # damages fails its checksum, and is made again by resuming.
        with replacing(_file(self._path, index), sync=False) as draft:
            draft.write_bytes(content)
        self._next = index + 1

    def _start_at(self, index: int) -> None:
        """At each point on the way, the manifest is true of the episodes beside it."""
        if self._old is not None:
            self._write_manifest(self._old, None)
            for stale in reversed(range(index, _extent(self._path))):
                _file(self._path, stale).unlink(missing_ok=True)
        for draft in self._path.glob(f".*{UNFINISHED}"):
            draft.unlink()
        self._write_manifest(self._manifest, None)

    def finish(self, count: int) -> None:
        self._write_manifest(self._manifest, count)

    def _write_manifest(self, manifest: dict[str, Any], count: int | None) -> None:
        with replacing(self._path / _MANIFEST) as draft:
            draft.write_text(json.dumps({**manifest, "episodes": count}, indent=1) + "\n")

    def close(self) -> None:
        if self._created:
            with contextlib.suppress(OSError):  # it goes only if nothing was written
                self._path.rmdir()
        os.close(self._lock)
