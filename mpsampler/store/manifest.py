"""A store's ``manifest.json``, which says how its episodes were made."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpsampler.store.files import replacing

__all__ = [
    "FORMAT_VERSION",
    "MANIFEST",
    "first_difference",
    "is_store",
    "read_manifest",
    "write_manifest",
]

#: Format 1 has a file for each episode. Format 2 has many in a file, and may hold both kinds.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"

_FORMAT = "mpsampler episodes"
_TYPES: dict[str, Any] = {
    "format_version": int,
    "seed": int | None,
    "settings": dict,
    "budget": dict,
    "episodes": int | None,
}


def is_store(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{path} is not an episode store: it has no {MANIFEST}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path / MANIFEST} is damaged: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{path} is not an episode store: its {MANIFEST} is another program's.")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade mpsampler.")
    for key, kind in _TYPES.items():
        if key not in manifest or not isinstance(manifest[key], kind):
            raise ValueError(f"{path / MANIFEST} is damaged: it has no valid {key!r}.")
    return manifest


def write_manifest(path: Path, facts: dict[str, Any], episodes: int | None) -> None:
    """``episodes`` is None until the store is complete."""
    manifest = {"format": _FORMAT, "format_version": 0, "seed": None, "budget": {}, "settings": {}}
    manifest |= {**facts, "format_version": FORMAT_VERSION, "episodes": episodes}
    with replacing(path / MANIFEST) as draft:
        draft.write_text(json.dumps(manifest, indent=1) + "\n")


def first_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Such as ``config.horizon 5, not 3``, between two trees of JSON. A missing key is null."""
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            if inner := first_difference(old, new):
                return f"{key}.{inner}"
        elif old != new and json.dumps(old) != json.dumps(new):  # NaN is unequal to itself
            return f"{key} {json.dumps(old)}, not {json.dumps(new)}"
    return None
