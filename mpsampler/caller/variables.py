"""The variables of the user's own modules, and the attributes of the classes defined there.

A worker imports such a module itself, and then takes the caller's value wherever its own differs.
What is equal stays the worker's own object, so sentinels and shared references keep working.
"""

import dis
import functools
import importlib
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from mpsampler.caller import imports
from mpsampler.errors import SamplerError, one_line
from mpsampler.ipc import pickling
from mpsampler.ipc.frames import Reduced
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler

#: The most that one variable may take to send. It goes to every worker, needed there or not.
MOST_BYTES = 64 << 20
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)

_complete: dict[str, types.ModuleType] = {}
#: In a worker, by ``_Value.identity``: the object that stands for one of the caller's.
_counterparts: dict[tuple[int, ...], object] = {}


class _Value(NamedTuple):
    address: int
    fingerprint: tuple[int, int]
    #: None if it is too large.
    frames: tuple[bytes, ...] | None

    @property
    def identity(self) -> tuple[int, ...]:
        return self.address, *self.fingerprint


#: By the names that lead to each from its module, such as ``("Maze", "size")``.
Variables = dict[tuple[str, ...], _Value]


def places(module: types.ModuleType) -> Iterator[tuple[tuple[str, ...], object]]:
    """The path and the value of all that a script could have assigned to, or changed in place."""
    return _places(vars(module), (), module)


def _places(
    scope: Mapping[str, Any], prefix: tuple[str, ...], module: types.ModuleType
) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, value in list(scope.items()):
        if not isinstance(name, str) or (name.startswith("__") and not _is_function(value)):
            continue
        path, cls = (*prefix, name), type(value)
        if issubclass(cls, type | types.FunctionType) and _is_defined_at(value, path, module):
            if cls is not types.FunctionType:
                yield from _places(vars(value), path, module)
                continue
            for defaults in "__defaults__", "__kwdefaults__":  # they may hold a dict that changed
                if getattr(value, defaults):
                    yield (*path, defaults), getattr(value, defaults)
        elif not _belongs_elsewhere(name, value, module):
            yield path, value


def _belongs_elsewhere(name: str, value: object, module: types.ModuleType) -> bool:
    """Whether it is a submodule, or a library's own object, as in ``from os import environ``."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return value is sys.modules.get(f"{module.__name__}.{name}")
    return cls.__hash__ is None and imports.is_installed_variable(name, value)


def _is_function(value: object) -> TypeGuard[types.FunctionType]:
    return type(value) is types.FunctionType


def _is_defined_at(
    definition: type | types.FunctionType, path: tuple[str, ...], module: types.ModuleType
) -> bool:
    return (definition.__module__, definition.__qualname__) == (module.__name__, ".".join(path))


def capture(module: types.ModuleType) -> Variables:
    found: Variables = {}
    unsent = set()
    for path, value in places(module):
        if (captured := _capture(value)) is None:
            unsent.add(path)
        else:
            found[path] = captured
    for name in _set_together_with({path[0] for path in unsent if len(path) == 1}, module):
        found.pop((name,), None)
    return found


def _capture(value: object) -> _Value | None:
    if type(value) is types.ModuleType or _is_importable(value):
        return _capture_import(value)
    return _capture_now(value)


def _is_importable(value: Any) -> bool:
    if type(value) not in (type, types.FunctionType) or value.__module__ == "__main__":
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is value


def _capture_now(value: object) -> _Value | None:
    if (fingerprint := _fingerprint(value)) is not None:
        with ignoring(pickling.NotPicklableError):
            fits = fingerprint[0] <= MOST_BYTES
            frames = (
                tuple(map(bytes, pickling.dump(value, reducer=_in_its_module))) if fits else None
            )
            return _Value(id(value), fingerprint, frames)
    return None


# Most of a module's variables are what it has imported, and those go by their names.
_capture_import = functools.lru_cache(4096)(_capture_now)


def _in_its_module(obj: object) -> Reduced | None:
    """A module's lambda or closure must go on using that module's globals, not a copy of them."""
    if not _is_function(obj) or _is_importable(obj):
        return None
    name = obj.__globals__.get("__name__", "")
    if (
        name == "__main__"
        or getattr(sys.modules.get(name), "__dict__", None) is not obj.__globals__
    ):
        return None
    state = (
        vars(obj),
        {key: getattr(obj, key) for key in ("__name__", "__defaults__", "__kwdefaults__")},
    )
    return _function_in, (name, obj.__code__, obj.__closure__), state


def _function_in(
    module: str, code: types.CodeType, closure: tuple[types.CellType, ...] | None
) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _set_together_with(names: set[str], module: types.ModuleType) -> Iterator[str]:
    """The globals that a function assigns along with one of ``names``.

    A worker that opens its own connection must not be told by a flag that it has one already.
    """
    scopes = [module, *(value for value in vars(module).values() if type(value) is type)]
    for scope in scopes if names else ():
        for function in filter(_is_function, list(vars(scope).values())):
            if function.__globals__ is vars(module) and names & set(function.__code__.co_names):
                operations = dis.get_instructions(function)
                assigned = {op.argval for op in operations if op.opname == "STORE_GLOBAL"}
                yield from assigned if assigned & names else ()


def keep_inherited() -> None:
    """In a fork of the caller, whose modules are the caller's already."""
    _complete.update(imports.users_modules())


def apply(variables: Variables, name: str, module: types.ModuleType) -> bool:
    """Give a module that has been imported the caller's values. False if it has them already."""
    if _complete.get(name) is module:
        return False
    own, differing = dict(places(module)), {}
    for path, value in variables.items():
        if path in own and _fingerprint(own[path]) == value.fingerprint:
            _counterparts.setdefault(value.identity, own[path])
        else:
            differing[path] = value
    _assign_all(differing, name, module)
    _complete[name] = module
    imports.announce(name, module)
    return True


def _assign_all(variables: Variables, name: str, module: types.ModuleType, *_: object) -> None:
    for path, value in variables.items():
        try:
            _assign(module, path, value)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            if (outer := imports.outermost_unfinished()) is None:
                raise SamplerError(
                    f"{name}.{'.'.join(path)} has another value in your process than an import "
                    f"gives it, and a worker cannot take that value: {one_line(error)}. Pass it "
                    'to the env as an argument instead, or use start_method="fork".'
                ) from error
            # The value's class may be in the module that is importing this one.
            retry = functools.partial(_assign_all, {path: value}, name, module)
            imports.when_imported(outer, f"{name}{path}", retry)


def _assign(module: types.ModuleType, path: tuple[str, ...], value: _Value) -> None:
    if value.identity not in _counterparts:
        if value.frames is None:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        _counterparts[value.identity] = pickling.load(value.frames)
    owner: object = module
    for name in path[:-1]:
        if (owner := vars(owner).get(name)) is None:  # the script made it, or the file has changed
            return
    setattr(owner, path[-1], _counterparts[value.identity])


def _fingerprint(value: object) -> tuple[int, int] | None:
    """A size and a checksum that equal values share between processes; None if it cannot go."""
    checksum = _Checksum()
    with ignoring(Exception):
        _Describer(checksum, 5).dump(value)
        return checksum.size, checksum.crc
    return None


class _Checksum:
    size = crc = 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.size, self.crc = self.size + view.nbytes, zlib.crc32(view, self.crc)


class _Describer(pickle.Pickler):
    """Pickles code by where it is written, and refuses what belongs to one process."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if obj is tuple:
            return NotImplemented
        if hasattr(cls, "__del__") or cls is np.memmap or imports.is_machinery(cls):
            raise pickle.PicklingError
        if id(obj) in pickling.GLOBAL_GENERATORS:
            return tuple, (), pickling.GLOBAL_GENERATORS[id(obj)]
        if cls is types.FunctionType:
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            where = obj.__module__, obj.__code__.co_qualname, obj.__code__.co_firstlineno
            return tuple, (), (where, obj.__code__.co_code, cells, obj.__defaults__)
        if issubclass(cls, _DEFINITIONS):
            return tuple, (), (vars(obj).get("__module__"), obj.__name__)
        if cls is property:
            return tuple, (), (obj.fget, obj.fset)
        if cls in (staticmethod, classmethod):
            return tuple, (), obj.__func__
        torch = sys.modules.get("torch")
        if torch and issubclass(cls, torch.Tensor):  # its pickle holds its address
            data = obj.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return tuple, (), (str(obj.dtype), str(obj.device), tuple(obj.shape), data)
        return NotImplemented
