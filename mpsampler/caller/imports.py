"""The one import hook: it finds what the caller can import, and acts on what is imported."""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NamedTuple

FRAMEWORKS = frozenset({"gymnasium", "jax", "mpsampler", "numpy", "pettingzoo", "torch"})
INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
    if folder not in site.PREFIXES  # listed on Windows; after "venv ." it is the user's project
)
_MACHINERY = tuple(f"mpsampler.{name}." for name in ("pool", "samplers", "vector", "workers"))

#: Told of each of the user's modules, and each registered spec, that a worker has just loaded.
listeners: dict[str, Callable[[str, object], None]] = {}

_waiting: dict[str, dict[str, Callable[[ModuleType], None]]] = {}  # by module, and then by purpose
_unfinished: list[str] = []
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
        spec = None if "." in name or name == "__main__" else _attribute(name, "__spec__")
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin:
            file = os.path.abspath(spec.origin)
            if not file.startswith(tuple(os.path.join(entry, name) for entry in path)):
                files.append((name, file))
    return Imports(path, tuple(files), zlib.compress(" ".join(names).encode(), 1))


def _attribute(name: str, attribute: str) -> object:
    return _variables_of(name).get(attribute)


def _variables_of(name: str) -> dict[str, object]:
    """Of an imported module. Any other way to read them would make a lazy module load."""
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return {}
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def is_users(name: str) -> bool:
    """Whether a module is the script, or another that is neither part of Python nor installed."""
    package = name.partition(".")[0]
    if package == "__main__":
        return True
    if package in FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    file = str(_attribute(name, "__file__"))
    return not (file.startswith(INSTALLED) or f"{os.sep}site-packages{os.sep}" in file)


def is_installed_variable(name: str, value: object) -> bool:
    """Whether a module that is not the user's has this very object under this name."""
    modules = _installed_variables(len(sys.modules)).get(name, ())
    return any(_attribute(module, name) is value for module in modules)


@functools.lru_cache(1)
def _installed_variables(n_modules: int) -> dict[str, list[str]]:
    """For each name of a dict, list or other unhashable object, the modules that have one."""
    found: dict[str, list[str]] = {}
    for module in [name for name in list(sys.modules) if not is_users(name)]:
        for name, value in list(_variables_of(module).items()):
            if type(value).__hash__ is None:
                found.setdefault(name, []).append(module)
    return found


def is_machinery(cls: type) -> bool:
    """Whether its instances run workers, rather than being anything that a user's object owns."""
    return str(cls.__module__).startswith(_MACHINERY)


def users_modules() -> dict[str, ModuleType]:
    """Those that a worker would import from their source, in the order their imports ended."""
    modules = {name: sys.modules.get(name) for name in _users_modules(tuple(sys.modules))}
    return {name: module for name, module in modules.items() if type(module) is ModuleType}


@functools.lru_cache(1)
def _users_modules(names: tuple[str, ...]) -> list[str]:
    return [
        name
        for name in names
        if name != "__main__" and is_users(name) and _attribute(name, "__name__") == name
        if str(_attribute(name, "__file__")).endswith(".py")
    ]


def announce(name: str, arrival: object) -> None:
    for listener in listeners.values():
        listener(name, arrival)


def outermost_unfinished() -> str | None:
    """Of the imports that are under way and that something waits for, the first to have begun."""
    return _unfinished[0] if _unfinished else None


def repeating_an_import() -> bool:
    """Whether the running code is part of an import that the parent has done already."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame and frame.f_globals.get("__name__")
    return name != "__main__" and name in _parents_modules


def when_imported(name: str, purpose: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action(module)`` now, or else once it is imported. It replaces one of that purpose."""
    if sys.modules.get(name) is not None and name not in _unfinished:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, {})[purpose] = action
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
        if name not in _waiting:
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

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        name = self._spec.name
        _unfinished.append(name)
        try:
            self._loader.exec_module(module)
        finally:
            _unfinished.remove(name)
        # They stay until all have succeeded, as a module whose import failed is imported anew.
        for action in list(_waiting.get(name, {}).values()):
            action(module)
        _waiting.pop(name, None)
