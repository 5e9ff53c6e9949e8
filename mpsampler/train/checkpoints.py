"""The checkpoint format: a folder with ``checkpoint.json`` and ``arrays.npz``.

The JSON holds a tree of values. What JSON has no form for is a dict whose key "$" names its kind.
"""

import hashlib
import json
import math
import os
import pickle
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from mpsampler.envs.modules import search_working_directory

FORMAT_VERSION = 1

MANIFEST, ARRAYS = "checkpoint.json", "arrays.npz"
_FOLDER = re.compile(r"checkpoint_(\d+)(?:_(\d+))?")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Pickled:
    """A user's object in a checkpoint. Nothing is unpickled until ``load`` is called."""

    name: str
    data: bytes

    def load(self) -> Any:
        if not self.data:
            raise ValueError(f"{self.name} could not be pickled when it was saved. Pass it again.")
        search_working_directory()
        try:
            return pickle.loads(self.data)
        except Exception as error:
            raise ValueError(f"{self.name} cannot be unpickled: {error!r}") from error


def write(directory: PathLike, iteration: int, contents: Mapping[str, Any]) -> Path:
    """Add a checkpoint to ``directory``. It appears whole or not at all, and replaces nothing."""
    arrays: dict[str, Any] = {}
    tree = _encode(dict(contents), arrays)
    parent = Path(directory).absolute()
    partial = parent / f".partial_{secrets.token_hex(6)}"
    partial.mkdir(parents=True)
    try:
        np.savez(partial / ARRAYS, **arrays)
        manifest = {
            "format_version": FORMAT_VERSION,
            "sha256": _digest(tree, partial / ARRAYS),
            "contents": tree,
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
        for path in partial / ARRAYS, partial / MANIFEST, partial:
            _sync(path)
        repeat = max((n for (i, n) in _numbered(parent) if i == iteration), default=0) + 1
        final = parent / (f"checkpoint_{iteration:06}" + (f"_{repeat}" if repeat > 1 else ""))
        partial.rename(final)
        _sync(parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def find(path: PathLike) -> Path | None:
    """``path`` if it is a checkpoint, even a damaged one; or else the latest that it holds."""
    path = Path(path)
    if not os.path.isdir(path):
        return path.parent if path.name == MANIFEST and os.path.exists(path) else None
    if inside := _numbered(path):
        return inside[max(inside)]
    return path if os.path.exists(path / MANIFEST) or _FOLDER.fullmatch(path.name) else None


def read(path: PathLike) -> tuple[Path, dict[str, Any]]:
    """The checkpoint's folder and contents, with a ``Pickled`` for each object of the user's."""
    folder = find(path)
    if folder is None:
        problem = "is not a checkpoint and holds none" if os.path.exists(path) else "does not exist"
        raise ValueError(f"{path} {problem}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:
            if manifest["sha256"] != _digest(manifest["contents"], folder / ARRAYS):
                raise ValueError("its files do not match their checksum")
            with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
                return folder, {"format_version": version, **_decode(manifest["contents"], arrays)}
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


def unpickled(value: Any) -> Any:
    """``value`` with each ``Pickled`` in it loaded."""
    if isinstance(value, Pickled):
        return value.load()
    if type(value) is dict:
        return {unpickled(key): unpickled(item) for key, item in value.items()}
    return type(value)(map(unpickled, value)) if type(value) in (list, tuple) else value


def _numbered(directory: Path) -> dict[tuple[int, int], Path]:
    matches = filter(None, (_FOLDER.fullmatch(p.name) for p in directory.glob("checkpoint_*")))
    return {(int(m[1]), int(m[2] or 1)): directory / m[0] for m in matches}


def _digest(tree: Any, arrays: Path) -> str:
    with arrays.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(tree).encode())
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_ | np.str_):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item, arrays) for item in value]
    if type(value) is tuple:
        return {"$": "tuple", "value": _encode(list(value), arrays)}
    if isinstance(value, dict):
        if all(type(key) is str and key != "$" for key in value):
            return {key: _encode(item, arrays) for key, item in value.items()}
        return {"$": "dict", "value": _encode([list(pair) for pair in value.items()], arrays)}
    key = f"array_{len(arrays)}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[key] = value
        return {"$": "array", "value": key}
    try:
        data = cloudpickle.dumps(value)
    except Exception:  # the weights are worth saving all the same, and loading says what is missing
        data = b""
    arrays[key] = np.frombuffer(data, np.uint8)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return {"$": "pickle", "value": key, "name": str(name)}


def _decode(node: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: _decode(item, arrays) for key, item in node.items()}
    kind, value = node["$"], _decode(node["value"], arrays)
    if kind == "pickle":
        return Pickled(node["name"], arrays[value].tobytes())
    builders: dict[str, Any] = {"float": float, "tuple": tuple, "dict": dict}
    return arrays[value] if kind == "array" else builders[kind](value)
