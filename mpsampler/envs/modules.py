"""Importing the modules that users name, and knowing which version of each is running."""

import hashlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

# By module name: its spec, which a reload replaces, and the digest of its file at that time.
_imported: dict[str, tuple[object, bytes]] = {}


def search_working_directory() -> None:
    # A console script, unlike "python -m", leaves it off the path.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_named(name: str) -> ModuleType:
    search_working_directory()
    module = importlib.import_module(name)
    _digest_at_import(module)
    return module


def digest_of_module(module: ModuleType) -> bytes:
    """Of its file. It is a ``ValueError`` if that is no longer the code that runs."""
    digest = _digest_now(module)
    if digest != _digest_at_import(module):
        name = Path(module.__file__ or module.__name__).name
        raise ValueError(f"{name} has changed since it was imported. Restart Python.")
    return digest


def digest_of_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _digest_now(module: ModuleType) -> bytes:
    file = getattr(module, "__file__", None)
    return digest_of_file(Path(file)) if file and Path(file).is_file() else b""


def _digest_at_import(module: ModuleType) -> bytes:
    known = _imported.get(module.__name__)
    if known is None or known[0] is not module.__spec__:
        known = _imported[module.__name__] = module.__spec__, _digest_now(module)
    return known[1]
