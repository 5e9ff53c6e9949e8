"""Copying the caller's registered env ids, gymnasium's and PettingZoo's, into a worker."""

import contextlib
import dataclasses
import functools
import importlib
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeGuard

from mpsampler.caller import imports
from mpsampler.ipc import pickling
from mpsampler.ipc.frames import Reduced
from mpsampler.ipc.signals import raised_by_signal_handler

# The module that defines a library's ``register``, and the names of its dicts of specs there.
_LIBRARIES = {
    "gymnasium": ("gymnasium.envs.registration", ("registry",)),
    "pettingzoo": ("pettingzoo.env_registry.registration", ("aec_registry", "parallel_registry")),
}
_ID_FIELDS = {"id", "namespace", "name", "version"}
_SCALARS = {str, int, float, bool, type(None)}

_installed: dict[tuple[str, str], "_Table"] = {}  # by library and dict
_script_objects: dict[str, object] = {}


class _Spec(Protocol):
    """What gymnasium's and PettingZoo's specs have in common."""

    entry_point: object
    kwargs: dict[str, object]


class _Unpicklable(NamedTuple):
    address: int  # by which a forked worker knows that it has this very spec
    module: str  # of the entry point
    reason: str


class _Table(NamedTuple):
    """One dict of specs. Loading the plain ones imports nothing and cannot fail."""

    plain: bytes
    others: dict[str, tuple[bytes, ...] | _Unpicklable]

    def load_plain(self) -> dict[str, object]:
        specs: dict[str, object] = pickle.loads(zlib.decompress(self.plain))
        return specs


#: By library, and then by the name of its dict.
Ids = dict[str, dict[str, _Table]]


def capture() -> Ids:
    return {
        library: {name: _capture(getattr(sys.modules[module], name)) for name in names}
        for library, (module, names) in _LIBRARIES.items()
        if module in sys.modules
    }


def apply(ids: Ids) -> None:
    """In a worker. It imports no env's package until that env is made."""
    for library, tables in ids.items():
        imports.when_imported(library, "ids", functools.partial(_install, tables))


def specs_with_objects() -> Iterator[tuple[str, object]]:
    """The ids whose specs hold more than names and numbers, except those not yet loaded."""
    for module, names in _LIBRARIES.values():
        for name in names if module in sys.modules else ():
            for env_id, spec in list(getattr(sys.modules[module], name).items()):
                if type(spec).__module__ != __name__ and not _is_plain_spec(spec):
                    yield env_id, portable(spec)


def portable(spec: Any) -> object:
    """What to pickle for ``spec``, so that an entry point such as ``"__main__:Env"`` is found."""
    script = sys.modules["__main__"]
    names = [point.removeprefix("__main__:") for point in _entry_points(spec) if _in_script(point)]
    objects = {name: getattr(script, name) for name in names if hasattr(script, name)}
    return _WithScriptObjects(spec, objects) if objects else spec


@dataclasses.dataclass
class _WithScriptObjects:
    spec: object
    objects: dict[str, object]

    def __reduce__(self) -> Reduced:
        return with_script_objects, (self.spec, self.objects)


def with_script_objects(spec: object, objects: dict[str, object]) -> object:
    """Pickled samplers refer to this function by its name and module."""
    script = vars(sys.modules["__main__"])
    for name, obj in objects.items():
        if script.get(name) is _script_objects.get(name):  # never the script's own definition
            script[name] = _script_objects[name] = obj
    return spec


def _entry_points(spec: _Spec) -> list[object]:
    points = [spec.entry_point, getattr(spec, "vector_entry_point", None)]
    return points + [wrapper.entry_point for wrapper in getattr(spec, "additional_wrappers", ())]


def _in_script(entry_point: object) -> TypeGuard[str]:
    return isinstance(entry_point, str) and entry_point.startswith("__main__:")


def _is_plain(values: Collection[Any]) -> bool:
    """Whether they are all scalars, or builtin containers of scalars."""
    return _SCALARS.issuperset(map(type, values)) or all(
        type(value) in _SCALARS
        or (type(value) in (list, tuple) and _is_plain(value))
        or (type(value) is dict and _is_plain([*value, *value.values()]))
        for value in values
    )


def _is_plain_spec(spec: _Spec) -> bool:
    points = _entry_points(spec)
    given = [*points, *getattr(spec, "additional_wrappers", ()), *spec.kwargs.values()]
    return _is_plain(given) and not any(map(_in_script, points))


def _capture(specs: dict[str, Any]) -> _Table:
    plain = {}
    others: dict[str, tuple[bytes, ...] | _Unpicklable] = {}
    for env_id, spec in list(specs.items()):
        if _is_plain_spec(spec):
            plain[env_id] = spec
            continue
        try:
            others[env_id] = tuple(map(bytes, pickling.dump(portable(spec))))
        except pickling.NotPicklableError as error:
            if error.__cause__ is not None and raised_by_signal_handler(error.__cause__):
                raise error.__cause__ from None
            point = spec.entry_point or spec.vector_entry_point
            module = getattr(point, "__module__", None) or str(point).split(":")[0]
            others[env_id] = _Unpicklable(id(spec), module, str(error))
    return _Table(zlib.compress(pickle.dumps(plain), 1), others)


def _install(tables: dict[str, _Table], library: ModuleType) -> None:
    module = sys.modules[_LIBRARIES[library.__name__][0]]
    for name, table in tables.items():
        specs, before = getattr(module, name), _installed.get((library.__name__, name))
        if table == before:
            continue
        new = table.load_plain()
        for env_id, packed in table.others.items():
            inherited = isinstance(packed, _Unpicklable) and id(specs.get(env_id)) == packed.address
            if inherited or (before and before.others.get(env_id) == packed and env_id in specs):
                new[env_id] = specs[env_id]
            else:
                load = functools.partial(_load, packed, specs, env_id, module.EnvSpec)
                new[env_id] = _deferred(module.EnvSpec(env_id), load)
        # What the parent has removed goes. What this worker's own code registered stays.
        for env_id in [*before.load_plain(), *before.others] if before else list(specs):
            specs.pop(env_id, None)
        specs.update(new)
        _installed[library.__name__, name] = table
    _guard_register(library, module)


def _load(
    packed: tuple[bytes, ...] | _Unpicklable, specs: dict[str, object], env_id: str, spec_type: type
) -> object:
    if not isinstance(packed, _Unpicklable):
        spec = pickling.load(packed)
        imports.announce(env_id, portable(spec))
        return spec
    deferred = specs.get(env_id)
    with contextlib.suppress(ImportError):
        importlib.import_module(packed.module)  # which may register it here too
    if specs.get(env_id, deferred) is not deferred:
        return specs[env_id]
    return spec_type(env_id, functools.partial(_refuse, env_id, packed.reason))


def _refuse(env_id: str, reason: str, /, **_: object) -> NoReturn:
    raise pickling.NotPicklableError(
        f"The env id {env_id!r} is registered with something that cannot be sent to a worker: "
        f'{reason}. Register it in a module, or use start_method="fork".'
    )


def _deferred(spec: object, load: Callable[[], Any]) -> object:
    """Make an empty spec fill itself when it is used, which a search through the ids is not."""
    spec_type, assign = type(spec), object.__setattr__

    class Deferred(spec_type):  # type: ignore[misc,valid-type]
        __slots__ = ()

        def __getattribute__(self, name: str) -> object:
            if name not in _ID_FIELDS:
                loaded = load()
                assign(self, "__class__", spec_type)
                for field in dataclasses.fields(loaded):
                    assign(self, field.name, getattr(loaded, field.name))
            return object.__getattribute__(self, name)

    assign(spec, "__class__", Deferred)
    return spec


def _guard_register(library: ModuleType, module: ModuleType) -> None:
    """Keep a package's import from registering its ids over the parent's.

    The parent has imported it too, and may have changed those ids afterwards.
    """
    original, package = module.register, library.__name__
    if hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def register(*args: object, **kwargs: object) -> None:
        if not imports.repeating_an_import():
            original(*args, **kwargs)
            return
        before = {name: dict(getattr(module, name)) for name in _LIBRARIES[package][1]}
        with warnings.catch_warnings(action="ignore"):  # "Overriding environment"
            original(*args, **kwargs)
        for name, specs in before.items():
            for env_id, packed in _installed[package, name].others.items():
                if isinstance(packed, _Unpicklable):  # the package's own is all there is
                    specs.pop(env_id, None)
            getattr(module, name).update(specs)

    for name, holder in list(sys.modules.items()):
        if name.split(".")[0] == package and vars(holder).get("register") is original:
            vars(holder)["register"] = register
