"""Reading and checking the agents to compare, from lists and from paths."""

import os
import reprlib
import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mpsampler.rollout.agents.loading import is_import_path, other_model_kind
from mpsampler.rollout.agents.sb3_models import is_sb3_file
from mpsampler.store.files import PathLike
from mpsampler.train.config.files import read_data_file
from mpsampler.train.saving.saved import is_checkpoint

_KEYS = (
    *("name", "path", "env_name", "run_name"),
    *("env_config", "wrapper", "vec_normalize", "unit_mask"),
)

Agents = PathLike | Sequence[PathLike | Mapping[str, Any]]


class AgentSpec(NamedTuple):
    """One agent to compare. ``source`` is a string only for "random" and ``module:callable``.

    Attributes:
        env_lender: The checkpoint whose env it plays, if it has none of its own.
    """

    name: str
    source: str | Path
    env_name: str | None
    run_name: str | None
    env_config: Mapping[str, Any] | None = None
    wrappers: tuple[str, ...] = ()
    vec_normalize: Path | Literal[False] | None = None
    unit_mask: Mapping[str, Any] | None = None
    env_lender: Path | None = None


def read_agents(agents: Agents, env: str | None = None) -> tuple[list[AgentSpec], Path]:
    """The agents, and the folder in which their modules are looked for first.

    Args:
        env: For those that name none.

    Raises:
        ValueError: With one line, if the list is malformed.
    """
    items, where, folder = _items(agents)
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(
            f"{where} must be a list of agents, each with a name and a path, "
            f"not {reprlib.repr(items)}."
        )
    seen: dict[str, list[tuple[int, AgentSpec]]] = {}
    specs = []
    for number, item in enumerate(items, 1):
        try:
            own = _specs(item, folder, env)
        except ValueError as error:
            raise ValueError(f"{where}: agent {number} {error}") from None
        for spec in own:
            # A page shows names alike that differ only in spaces or in how an accent is coded.
            shown = unicodedata.normalize("NFC", " ".join(spec.name.split()))
            for earlier, other in seen.setdefault(shown, []):
                if other.name != spec.name or other.source == spec.source:
                    raise ValueError(
                        f"{where}: agents {earlier} and {number} are both named {spec.name!r}."
                    )
            seen[shown].append((number, spec))
        specs += own
    return _with_run_numbers(specs, where), folder


def _items(agents: Agents) -> tuple[Any, str, Path]:
    """What a list holds, what errors call it, and the folder that its paths are relative to."""
    items: Any = [agents] if isinstance(agents, str | os.PathLike) else agents
    where, folder = "agents", Path()
    if isinstance(items, list | tuple):
        if len(items) == 1 and _is_list_file(items[0]):
            items, where, folder = read_data_file(items[0]), os.fspath(items[0]), Path(items[0])
            folder = folder.parent
        else:
            items = _with_named_paths(items)
    if isinstance(items, Mapping) and list(items) == ["agents"]:
        items = items["agents"]
    return items, where, folder.absolute()


def _is_list_file(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return False
    path = Path(item)
    if is_checkpoint(path) or is_sb3_file(path) or other_model_kind(path):
        return False
    return path.is_file() or path.suffix.lower() in (".json", ".yaml", ".yml")


def _with_named_paths(items: Sequence[Any]) -> list[Any]:
    """An agent that is only a path is named by it. With no env, it takes a checkpoint's."""
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    for path in paths:
        if Path(path).suffix.lower() in (".json", ".yaml", ".yml") and not is_checkpoint(path):
            raise ValueError(f"{os.fspath(path)} is a list of agents. Give it alone.")
    checkpoints = [path for path in paths if is_checkpoint(path)]
    shared = Path(checkpoints[0]).absolute() if checkpoints else None
    return [
        _Path(item, None if item in checkpoints else shared)
        if isinstance(item, str | os.PathLike)
        else item
        for item in items
    ]


class _Path(NamedTuple):
    path: PathLike
    env_lender: Path | None


def _specs(item: Any, folder: Path, env: str | None) -> list[AgentSpec]:
    lender = None
    if isinstance(item, _Path):
        lender = None if env else item.env_lender
        item = {"name": os.path.normpath(item.path), "path": item.path}
    if not isinstance(item, Mapping):
        raise ValueError(f"must be a mapping with a name and a path, not {reprlib.repr(item)}.")
    if unknown := [key for key in item if key not in _KEYS]:
        raise ValueError(f"has the unknown key {unknown[0]!r}. The keys are {', '.join(_KEYS)}.")
    name, env_name, run_name = (_text(item.get(k), k) for k in ("name", "env_name", "run_name"))
    paths, wrappers = _texts(item, "path"), _texts(item, "wrapper")
    if name is None or not paths:
        raise ValueError(f"has no {'name' if name is None else 'path'}.")
    for text in *paths, *wrappers, env_name or "":
        _check_module(text.rpartition(":")[0], folder)
    if wrong := [text for text in wrappers if not is_import_path(text)]:
        raise ValueError(f"has the wrapper {wrong[0]!r}, which is not written as module:callable.")
    env_config, unit_mask = _mapping(item, "env_config"), _mapping(item, "unit_mask")
    scaling: Path | Literal[False] | None = False
    if item.get("vec_normalize") is not False:
        file = _text(item.get("vec_normalize"), "vec_normalize")
        scaling = _file(file, folder) if file else None
    variant = env_config, tuple(wrappers), scaling, unit_mask, lender
    return [
        AgentSpec(name, _source(path, folder), env_name or env, run_name, *variant)
        for path in paths
    ]


def _with_run_numbers(specs: list[AgentSpec], where: str) -> list[AgentSpec]:
    """Runs that share a name become "name #1", "name #2" and so on."""
    totals, counts = Counter(spec.name for spec in specs), Counter[str]()
    numbered = []
    for spec in specs:
        counts[spec.name] += 1
        name = f"{spec.name} #{counts[spec.name]}" if totals[spec.name] > 1 else spec.name
        if name != spec.name and name in totals:
            raise ValueError(f"{where}: a run of {spec.name!r} needs the name {name!r}.")
        numbered.append(spec._replace(name=name))
    return numbered


def _mapping(item: Mapping[Any, Any], key: str) -> Mapping[str, Any] | None:
    value = item.get(key)
    if not isinstance(value, Mapping | None):
        raise ValueError(f"has the {key} {reprlib.repr(value)}, which is not a mapping.")
    if wrong := [own for own in value or () if not isinstance(own, str)]:
        raise ValueError(f"has the key {wrong[0]!r} in its {key}, which is not text. Quote it.")
    return value or None


def _texts(item: Mapping[Any, Any], key: str) -> list[str]:
    values = item[key] if isinstance(item.get(key), list | tuple) else [item.get(key)]
    return [text for value in values if (text := _text(value, key))]


def _text(value: Any, key: str) -> str | None:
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
    path = _file(text, folder)
    return text if text == "random" or (is_import_path(text) and not os.path.exists(path)) else path


def _file(text: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(path):  # the list was written on Windows
        return folder / text.replace("\\", "/")
    return path
