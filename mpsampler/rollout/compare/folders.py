"""The output folder, and each agent's folder of finished episodes within it."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpsampler.store.files import copy_permissions, locked, rename, replacing

FORMAT_VERSION = 1

_MARKER = "comparison.json"
_RECIPE = "recipe.json"
_OUTPUTS = (
    "agents",
    "report.html",
    "summary.csv",
    "fingerprints.npz",
    "grid-*.mp4",
    "differences.csv",
    "groups.csv",
)


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Make ``out`` if need be, and keep other comparisons out of it.

    Raises:
        ValueError: If it is in use, or holds files of ours by name that no comparison made.
    """
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file, but a comparison needs a folder.")
    marker = out / _MARKER
    if not marker.exists() and (found := [path for name in _OUTPUTS for path in out.glob(name)]):
        raise ValueError(f"{found[0]} was not made by a comparison. Choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    busy = f"Another comparison is writing to {out}."
    with marker.open("a+", encoding="utf-8") as file, locked(marker, busy):
        if file.tell():
            _check_version(marker)
        else:
            print(json.dumps({"format_version": FORMAT_VERSION}), file=file, flush=True)
        (out / "agents").mkdir(exist_ok=True)
        yield


def _check_version(marker: Path) -> None:
    try:
        version = int(json.loads(marker.read_bytes())["format_version"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{marker} was not made by a comparison. Choose another folder.") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{marker} has format version {version}. Upgrade mpsampler.")


def folder_of(out: Path, name: str) -> Path:
    """The digest keeps names apart that differ only in case, or in what a file name cannot hold."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "agent"
    return out / "agents" / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:10]}"


def was_made_by(folder: Path, recipe: Mapping[str, Any]) -> bool:
    try:
        return bool(json.loads((folder / _RECIPE).read_bytes()) == recipe)
    except (OSError, ValueError):
        return False


def commit(draft: Path, folder: Path, recipe: Mapping[str, Any]) -> None:
    with replacing(draft / _RECIPE) as file:
        file.write_text(json.dumps(recipe, indent=2) + "\n")
    if folder.exists():
        copy_permissions(folder, draft)
        (folder / _RECIPE).unlink(missing_ok=True)  # first, so that half a folder is never reused
        shutil.rmtree(folder)
    rename(draft, folder)
