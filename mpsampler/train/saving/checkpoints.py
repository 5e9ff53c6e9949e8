"""The checkpoint format: a folder with ``checkpoint.json`` and ``arrays.npz``, in tagged JSON."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.envs.modules import search_working_directory
from mpsampler.store import tagged_json
from mpsampler.store.files import UNFINISHED, PathLike, locked, rename, replacing
from mpsampler.train.saving import values

FORMAT_VERSION = 4

MANIFEST, ARRAYS = "checkpoint.json", "arrays.npz"
#: In a run that has gone back to an older checkpoint: a file that names the one saved last.
LATEST = "latest"
_FOLDER = re.compile(r"checkpoint_(\d+)(?:_(\d+))?")


def write(
    directory: PathLike, iteration: int, contents: Mapping[str, Any], origin: Path | None = None
) -> Path:
    """Add a checkpoint to ``directory``. It appears whole or not at all, and replaces nothing.

    Args:
        origin: The checkpoint that the trainer was restored from.
    """
    arrays: dict[str, Any] = {}
    tree = tagged_json.encode(values.stored(contents), arrays)
    parent = Path(directory).absolute()
    parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(parent)
    existing = _numbered(parent)
    repeat = max((n for (i, n) in existing if i == iteration), default=0) + 1
    final = parent / (f"checkpoint_{iteration:06}" + (f"_{repeat}" if repeat > 1 else ""))
    with contextlib.ExitStack() as until_renamed, replacing(final, unique=True) as draft:
        draft.mkdir()
        until_renamed.enter_context(locked(draft, f"{draft} is being removed."))
        np.savez(draft / ARRAYS, **arrays)
        manifest = {
            "format_version": FORMAT_VERSION,
            "sha256": _digest(tree, draft / ARRAYS),
            "contents": tree,
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
    continues = origin is not None and origin.parent.resolve() == parent.resolve()
    if _marked(parent) or (continues and max(existing, default=(0, 0))[0] > iteration):
        with replacing(parent / LATEST) as draft:
            draft.write_text(final.name + "\n", "utf-8")
    return final


def remove(checkpoint: Path) -> None:
    """It first loses its name, so that a kill leaves no damaged checkpoint."""
    rename(checkpoint, hidden := checkpoint.with_name(f".{checkpoint.name}{UNFINISHED}"))
    shutil.rmtree(hidden)


def remove_leftovers(directory: Path) -> None:
    """Remove the drafts of saves that were killed. One that is still being written is locked."""
    for draft in *directory.glob(f".checkpoint_*{UNFINISHED}"), *directory.glob(".partial_*"):
        with contextlib.suppress(OSError, ValueError):
            if any(draft.iterdir()):  # an empty one may be about to be locked
                with locked(draft, "It is being written."):
                    shutil.rmtree(draft)


def find(path: PathLike) -> Path | None:
    """``path`` if it is a checkpoint, even a damaged one; or else the latest that it holds."""
    path = Path(path)
    if not os.path.isdir(path):
        return path.parent if path.name == MANIFEST and os.path.exists(path) else None
    if inside := _numbered(path):
        return _marked(path) or inside[max(inside)]
    return path if os.path.exists(path / MANIFEST) or _FOLDER.fullmatch(path.name) else None


def is_numbered(checkpoint: Path) -> bool:
    """Whether it still has the name under which it was saved."""
    return _FOLDER.fullmatch(checkpoint.name) is not None


def read(path: PathLike) -> tuple[Path, dict[str, Any]]:
    """The checkpoint's folder and contents, with a ``Pickled`` for each object of the user's."""
    folder = find(path)
    if folder is None:
        problem = "is not a checkpoint and holds none" if os.path.exists(path) else "does not exist"
        raise ValueError(f"{path} {problem}.")
    try:
        return folder, _read(folder)
    except ValueError as error:
        advice = f" The one before it is {earlier}." if (earlier := _earlier(folder)) else ""
        raise ValueError(f"{error}{advice}") from None


def _read(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:
            if manifest["sha256"] != _digest(manifest["contents"], folder / ARRAYS):
                raise ValueError("its files do not match their checksum")
            with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
                contents = values.restored(tagged_json.decode(manifest["contents"], arrays))
            return {"format_version": version, **contents}
    except OSError as error:
        cause = f"{Path(error.filename or '').name}: {error.strerror}"
        raise ValueError(f"The checkpoint {folder} is damaged or unreadable: {cause}.") from None
    except (KeyError, TypeError):
        raise ValueError(f"The checkpoint {folder} is damaged: {MANIFEST} lacks parts.") from None
    except ValueError as error:
        raise ValueError(f"The checkpoint {folder} is damaged: {error}.") from None
    raise ValueError(
        f"The checkpoint {folder} has format version {version}, but this mpsampler reads up to "
        f"{FORMAT_VERSION}. Upgrade mpsampler."
    )


def check_allowed(folder: Path, code: Iterable[str], allow_pickle: bool) -> None:
    """Raise ``ValueError`` if loading needs any ``code``, and the user has not allowed that."""
    if not allow_pickle and (names := list(dict.fromkeys(code))):
        listed = ", ".join(map(ascii, names[:5])) + ", ..." * (len(names) > 5)
        raise ValueError(
            f"Loading the checkpoint {folder} would run code that it holds or names: {listed}. "
            "If you trust it, use --allow-pickle, or allow_pickle=True in Python."
        )


def unpickled(value: Any) -> Any:
    """``value`` with each ``Pickled`` in it loaded."""
    search_working_directory()
    return tagged_json.unpickled(value)


def _marked(directory: Path) -> Path | None:
    try:
        name = (directory / LATEST).read_text("utf-8").strip()
    except (OSError, ValueError):
        return None
    return directory / name if _FOLDER.fullmatch(name) and (directory / name).is_dir() else None


def _earlier(folder: Path) -> Path | None:
    ordered = [path for _, path in sorted(_numbered(folder.parent).items())]
    return ordered[ordered.index(folder) - 1] if folder in ordered[1:] else None


def _numbered(directory: Path) -> dict[tuple[int, int], Path]:
    matches = filter(None, (_FOLDER.fullmatch(p.name) for p in directory.glob("checkpoint_*")))
    return {(int(m[1]), int(m[2] or 1)): directory / m[0] for m in matches}


def _digest(tree: Any, arrays: Path) -> str:
    with arrays.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(tree).encode())
    return digest.hexdigest()
