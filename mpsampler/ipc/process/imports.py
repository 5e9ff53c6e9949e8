"""Letting a worker import what its parent can, and acting on a module once it is imported."""

import functools
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

_waiting: dict[tuple[str, str], Callable[[Any], None]] = {}  # by module and purpose
_parents_files: dict[str, str] = {}
_parents_modules: set[str] = set()


class Imports(NamedTuple):
    """Where a process finds its modules, and which ones it has imported."""

    path: tuple[str, ...]
    files: tuple[tuple[str, str], ...]  # of top-level modules that are not on the path
    names: bytes

    @classmethod
    def capture(cls) -> "Imports":
        path = tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        return _capture(path, tuple(sys.modules))

    def apply(self) -> None:
        sys.path += [path for path in self.path if path not in sys.path and os.path.exists(path)]
        _parents_files.update(self.files)
        _parents_modules.update(zlib.decompress(self.names).decode().split())
        if _ByFile not in sys.meta_path:
            sys.meta_path.append(_ByFile)


@functools.lru_cache(1)
def _capture(path: tuple[str, ...], names: tuple[str, ...]) -> Imports:
    files = []
    for name in names:
        module = None if "." in name or name == "__main__" else sys.modules.get(name)
        # Any other way to read an attribute would make a lazy module load.
        spec = isinstance(module, ModuleType) and object.__getattribute__(module, "__dict__")
        spec = spec and spec.get("__spec__")
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin:
            file = os.path.abspath(spec.origin)
            if not file.startswith(tuple(os.path.join(entry, name) for entry in path)):
                files.append((name, file))
    return Imports(path, tuple(files), zlib.compress(" ".join(names).encode(), 1))


def repeating_an_import() -> bool:
    """Whether the running code is part of an import that the parent has done already."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame and frame.f_globals.get("__name__")
    return name != "__main__" and name in _parents_modules


def when_imported(name: str, purpose: str, action: Callable[[Any], None]) -> None:
    """Call ``action(module)`` now, or else once it is imported. It replaces one of that purpose."""
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        return
    _waiting[name, purpose] = action
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


class _ByFile:
    """The last finder: for a module that the parent loaded from a file, or from a former path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _parents_files or not os.path.isfile(_parents_files[name]):
            return None
        return importlib.util.spec_from_file_location(name, _parents_files[name])


class _Watcher:
    """The first finder: it has the others find a module, and wraps the loader."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not any(name == module for module, _ in _waiting):
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Watcher) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for key in [key for key in _waiting if key[0] == self._spec.name]:
            _waiting.pop(key)(module)
