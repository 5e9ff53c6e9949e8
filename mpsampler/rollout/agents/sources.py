"""The user's code that an agent and its env run, and what is installed beside it."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import io
import sys
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from mpsampler.caller.imports import INSTALLED
from mpsampler.envs.modules import digest_of_file, digest_of_module
from mpsampler.envs.resolver import name_of_env
from mpsampler.envs.updates import layers_of, sub_envs_of
from mpsampler.rollout.agents.envs import built
from mpsampler.rollout.agents.loading import LoadedAgent

__all__ = ["digest_of_installation", "digests_of_code"]

_PACKAGE = Path(__file__).resolve().parents[2]
_SCRIPT = "__main__"


def digests_of_code(agent: LoadedAgent) -> dict[str, str]:
    """By name, a digest of each module that the agent or its env may run and is not installed.

    Of the script or notebook only the definitions that they use count, since the rest is what
    gets edited in order to ask for more episodes.

    Raises:
        ValueError: If a module has been edited since it was imported.
    """
    used = _UsedCode()
    used.visit(agent.policy)
    for source in agent.env if isinstance(agent.env, list) else [agent.env]:
        used.visit(source)
        with built(source) as env:
            for own in env, *sub_envs_of(env):
                used.visit([type(layer).__mro__ for layer in layers_of(own)])
    names = agent.algorithm, name_of_env(agent.config["env"])
    found = _own_sources({*used.modules, *(name.rpartition(":")[0] for name in names)})
    if used.definitions:
        found[_SCRIPT] = hashlib.sha256(repr(sorted(used.definitions)).encode()).hexdigest()[:16]
    return found


def digest_of_installation() -> str:
    """Of Python, mpsampler and each installed package, whose RECORD has its files' hashes."""
    records = {file for entry in sys.path for file in Path(entry).glob("*.dist-info/RECORD")}
    digests = sorted(map(digest_of_file, [*records, *_PACKAGE.rglob("*.py")]))
    return hashlib.sha256(b"".join([sys.version.encode(), *digests])).hexdigest()


class _UsedCode(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the code that pickling meets, which is what a worker is told to import or is sent."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()
        self.definitions: set[str] = set()

    def visit(self, value: object) -> None:
        with contextlib.suppress(Exception):  # the sampler says so, if it needs a pickle
            self.dump(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, EnvSpec) and isinstance(value.entry_point, str):
            self.modules.add(value.entry_point.partition(":")[0])
        elif isinstance(value, type | types.FunctionType):
            self.modules.add(value.__module__)
            if value.__module__ == _SCRIPT:
                self.definitions.add(repr([value.__qualname__, *_definition(value)]))
        return super().reducer_override(value)


def _definition(value: type | types.FunctionType) -> list[object]:
    """A class's constants, or a function's code with the constants that it names."""
    if isinstance(value, type):
        return [own for name, own in vars(value).items() if name[:2] != "__" and _is_literal(own)]
    parts = list(_code_parts(value.__code__))
    named = (value.__globals__.get(part) for part in parts if isinstance(part, str))
    return [*parts, *filter(_is_literal, [*named, *(value.__defaults__ or ())])]


def _code_parts(code: types.CodeType) -> Iterator[object]:
    yield from (code.co_code, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else [constant]


def _is_literal(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str | bytes)


def _own_sources(modules: Iterable[str]) -> dict[str, str]:
    """Import statements are followed wherever they stand, as one in ``step`` has not run here."""
    found = {}
    seen, todo = {_SCRIPT}, list(modules)
    while todo:
        name = todo.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        todo.append(name.rpartition(".")[0])
        module, spec = sys.modules.get(name), _find(name)
        location = getattr(module, "__file__", spec.origin if spec and spec.has_location else None)
        file = Path(location).resolve() if location else None
        if file and file.is_file() and not any(map(file.is_relative_to, _installed_folders())):
            found[name] = (digest_of_module(module) if module else digest_of_file(file)).hex()[:16]
            todo += _imports(file, spec.parent if spec else None)
    return dict(sorted(found.items()))


@functools.cache
def _installed_folders() -> list[Path]:
    return [_PACKAGE, *(Path(folder).resolve() for folder in INSTALLED)]


def _find(name: str) -> ModuleSpec | None:
    """Unlike ``find_spec``, this does not import the packages above the module."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, last = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)
    above = _find(package)
    if not (above and above.submodule_search_locations):
        return None
    spec = PathFinder.find_spec(last, list(above.submodule_search_locations))
    if spec:
        spec.name = name
    return spec


def _imports(file: Path, package: str | None) -> Iterator[str]:
    """The names that the file imports. Some are not modules, but things in modules."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # it is compiled, or else cannot run either
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside any package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
