"""Foreseeing whether workers will import torch, so that the fork server can do it once for all.

A wrong answer costs only time and memory.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType

from mpsampler.ipc.memory.payload import Inherited, Payload

# How a pickle names a module: as an argument to import, before a class or function that is in it,
# or in an env's entry point.
_MODULE_NAME = re.compile(
    rb"\x8c.([\w.]+)(?=\x94\x85\x94R|\x94\x8c.[\w.]+\x94\x93|:[\w.]+\x94)", re.DOTALL
)
# Workers have these anyway, or (the script) never import them.
_NOT_SEARCHED = {"__main__", "numpy", "gymnasium", "cloudpickle", *sys.stdlib_module_names}


def needs_torch(payloads: Iterable[Payload]) -> bool:
    """Whether these name a module that imports torch, at once or through other modules."""
    if "torch" not in sys.modules:
        return False
    pickles = (own.frames()[0] for own in payloads if type(own) is not Inherited)
    seen = {name.decode() for own in pickles for name in _MODULE_NAME.findall(own)}
    waiting = list(seen)
    while waiting:
        name = waiting.pop()
        if (package := name.partition(".")[0]) == "torch":
            return True
        if package not in _NOT_SEARCHED and name in sys.modules:
            new = set(_imports_of(name)) - seen
            seen |= new
            waiting += new
    return False


def _imports_of(name: str) -> Iterator[str]:
    """The module's package, and the modules from which it has a global."""
    yield name.rpartition(".")[0]
    module = sys.modules[name]
    if type(module) is not ModuleType:  # a lazy one may import something at any look
        return
    for key, value in list(vars(module).items()):
        if type(value) is ModuleType:
            # A package has each submodule that anybody has imported.
            if value is not sys.modules.get(f"{name}.{key}"):
                yield vars(value).get("__name__", "")
        elif issubclass(type(value), type | FunctionType):
            origin = getattr(value, "__module__", None)
            # A name that a package makes on demand was not there when it was imported.
            if isinstance(origin, str) and "__getattr__" not in vars(module):
                yield origin
