"""Reading and checking the list of agents."""

import os
import reprlib
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpsampler.common.files import PathLike
from mpsampler.rollout.agents import is_import_path
from mpsampler.train.config_files import read_data_file

_KEYS = ("name", "path", "env_name", "run_name")


class Entry(NamedTuple):
    """One agent of the list. ``source`` is a string only for "random" and ``module:callable``."""

    name: str
    source: str | Path
    env_name: str | None
    run_name: str | None


def read_listing(agents: PathLike | Sequence[Mapping[str, Any]]) -> tuple[list[Entry], Path]:
    """The entries, and the folder that their paths are relative to.

    Raises:
        ValueError: With one line, if the list is malformed or two names are the same.
    """
    items: Any
    if isinstance(agents, str | os.PathLike):
        items, where, folder = read_data_file(agents), os.fspath(agents), Path(agents).parent
    else:
        items, where, folder = agents, "agents", Path()
    if isinstance(items, Mapping) and list(items) == ["agents"]:
        items = items["agents"]
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(
            f"{where} must be a list of agents, each with a name and a path, "
            f"not {reprlib.repr(items)}."
        )
    folder = folder.absolute()
    numbers: dict[str, int] = {}
    entries = []
    for number, item in enumerate(items, 1):
        try:
            entry = _entry(item, folder)
        except ValueError as error:
            raise ValueError(f"{where}: agent {number} {error}") from None
        # A page shows names alike that differ only in their spaces or in how an accent is coded.
        shown = unicodedata.normalize("NFC", " ".join(entry.name.split()))
        if shown in numbers:
            raise ValueError(
                f"{where}: agents {numbers[shown]} and {number} are both named {entry.name!r}."
            )
        numbers[shown] = number
        entries.append(entry)
    return entries, folder


def _entry(item: Any, folder: Path) -> Entry:
    if not isinstance(item, Mapping):
        raise ValueError(f"must be a mapping with a name and a path, not {reprlib.repr(item)}.")
    if unknown := [key for key in item if key not in _KEYS]:
        raise ValueError(f"has the unknown key {unknown[0]!r}. The keys are {', '.join(_KEYS)}.")
    name, path, env_name, run_name = (_text(item, key) for key in _KEYS)
    if name is None or path is None:
        raise ValueError(f"has no {'name' if name is None else 'path'}.")
    for text in path, env_name or "":
        _check_module(text.rpartition(":")[0], folder)
    return Entry(name, _source(path, folder), env_name, run_name)


def _text(item: Mapping[Any, Any], key: str) -> str | None:
    value = item.get(key)
    if value is None:
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # YAML has already turned 010, 1.10 or "no" into something that would print differently.
    if not isinstance(value, str):
        raise ValueError(f"has the {key} {reprlib.repr(value)}, which is not text. Quote it.")
    value = value.strip()
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in value):
        raise ValueError(f"has a line break or control character in its {key}, {value!r}.")
    return value or None


def _check_module(name: str, folder: Path) -> None:
    """Python would quietly give the module that it already has, perhaps another list's."""
    meant = folder / f"{name}.py"
    if name in sys.modules and os.path.isfile(meant):
        loaded = getattr(sys.modules[name], "__file__", None)
        if loaded is None or Path(loaded).resolve() != meant.resolve():
            raise ValueError(f"needs {meant}, but another module {name!r} is loaded. Rename it.")


def _source(text: str, folder: Path) -> str | Path:
    path = folder / os.path.expanduser(text)
    if text == "random" or (is_import_path(text) and not os.path.exists(path)):
        return text
    if "\\" in text and not os.path.exists(path):  # the list was written on Windows
        return folder / text.replace("\\", "/")
    return path
