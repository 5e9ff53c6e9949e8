"""Pickling for objects that cross between processes."""

import io
import pickle
import pkgutil
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from mpsampler.ipc import torch_modules
from mpsampler.ipc.frames import Frame, Reduced
from mpsampler.ipc.memory import flat_arrays
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler

if TYPE_CHECKING:
    from torch import Tensor

_OUT_OF_BAND = 32 << 10  # buffers from this size up are copied once, not through the stream

_own_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
_received_classes: "weakref.WeakSet[type]" = weakref.WeakSet()

#: The objects behind ``random.random`` and ``np.random.rand``. A script that imports those
#: functions by name must get each process's own, not a copy of the parent's.
GLOBAL_GENERATORS = {
    id(getattr(function, "__self__")): name  # noqa: B009
    for name, function in {
        "random:random": random.random,
        "numpy.random:rand": np.random.rand,
    }.items()
}


class NotPicklableError(TypeError):
    """Names the part of an object that pickle refused."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    first: Callable[[object], Reduced | None] | None = None
    fast_tensors = False
    latest: object = None

    def reducer_override(self, obj: Any) -> object:
        self.latest = obj
        if id(obj) in GLOBAL_GENERATORS:
            return pkgutil.resolve_name, (f"{GLOBAL_GENERATORS[id(obj)]}.__self__",)
        if self.first is not None and (reduced := self.first(obj)) is not None:
            return reduced
        if isinstance(obj, type):
            if obj not in _received_classes:
                _own_classes.add(obj)
        elif self.fast_tensors and _is_tensor(obj):
            if not (obj.is_cpu or obj.is_meta):  # or every worker would need that device
                on_cpu = obj.detach().cpu().requires_grad_(obj.requires_grad)
                vars(on_cpu).update(vars(obj))
                obj = on_cpu
            # torch's own way runs torch.save on each tensor, which is ten times slower.
            array = flat_arrays.view_of_tensor(obj)
            return obj.__reduce_ex__(5) if array is None else (tensor_from_array, (array,))
        elif _is_instance(obj, "gymnasium.utils.ezpickle", "EzPickle"):
            # Its own pickle holds only its constructor's arguments, and loses every later change.
            state = obj.__getstate__(), vars(obj)
            return object.__new__, (type(obj),), state, None, None, build_and_restore
        elif "torch" in sys.modules and (reduced := torch_modules.reduce(obj)) is not None:
            return reduced
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if name != "_class_setstate" or not module.startswith("cloudpickle"):
            return found

        # When a class from a script comes back to the process that defined it, cloudpickle
        # overwrites its methods with copies that see a frozen snapshot of the script's globals.
        # It has no public hook for this, and stored pickles hold the name; a test pins it.
        def fill_unless_own(cls: type, state: object) -> type:
            if cls not in _own_classes:
                _received_classes.add(cls)
                found(cls, state)
            return cls

        return fill_unless_own


def _is_instance(obj: object, module: str, name: str) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get(module), name, ()))


def build_and_restore(env: Any, state: tuple[object, dict[str, object]]) -> None:
    """Pickled samplers refer to this function by its name and module."""
    arguments, attributes = state
    env.__setstate__(arguments)  # for what the constructor does outside the object
    vars(env).update(attributes)


def _is_tensor(obj: object) -> bool:
    """Of torch's own class. A subclass's state holds such a tensor in turn."""
    return type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)


def tensor_from_array(array: np.ndarray) -> "Tensor":
    """Pickled samplers refer to this function by its name and module."""
    import torch

    return torch.from_numpy(array if array.flags.writeable else array.copy())


def disown_classes() -> None:
    """In a forked worker: let classes that the parent sends replace the inherited ones."""
    _own_classes.clear()


def dump(
    obj: object,
    *,
    plain: bool = False,
    fast_tensors: bool = False,
    reducer: Callable[[object], Reduced | None] | None = None,
) -> list[Frame]:
    """Pickle into frames: the stream, then views of the large buffers in ``obj``.

    ``plain`` promises that everything in ``obj`` can be imported, which is faster.
    ``reducer`` is asked first how to pickle each object, and may decline with None.
    """
    if not plain and (flat := flat_arrays.dump(obj, tensors=fast_tensors)):
        return flat
    frames: list[Frame] = [b""]

    def keep_in_stream(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < _OUT_OF_BAND:
            return True
        frames.append(view)
        return False

    if plain:
        frames[0] = pickle.dumps(obj, 5, buffer_callback=keep_in_stream)
        return frames
    stream = io.BytesIO()
    pickler = _Pickler(stream, 5, keep_in_stream)
    pickler.fast_tensors, pickler.first = fast_tensors, reducer
    try:
        pickler.dump(obj)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        path = _path_to(pickler.latest, obj)
        kind = type(pickler.latest).__qualname__
        where = f"{type(obj).__qualname__}{path}, a {kind}," if path else type(obj).__qualname__
        raise NotPicklableError(f"{where} cannot be pickled ({error})") from error
    frames[0] = stream.getvalue()
    return frames


def load(frames: Sequence[Frame]) -> Any:
    """The inverse of ``dump``. The result shares no memory with the frames."""
    stream = bytes(frames[0])
    if stream.startswith(flat_arrays.MARK):
        return flat_arrays.load([stream, *frames[1:]])
    buffers = [np.frombuffer(f, np.uint8).copy() for f in frames[1:]] if len(frames) > 1 else ()
    if b"_class_setstate" not in stream:
        return pickle.loads(stream, buffers=buffers)
    return _Unpickler(io.BytesIO(stream), buffers=buffers).load()


def _path_to(target: object, root: object) -> str:
    queue, seen = deque([(root, "")]), {id(root)}
    while queue and len(seen) < 100_000:
        obj, path = queue.popleft()
        if obj is target:
            return path
        for step, child in _children(obj):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((child, path + step))
    return ""


def _children(obj: object) -> Iterator[tuple[str, object]]:
    if isinstance(obj, dict):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, types.FunctionType):
        code = obj.__code__
        for name, cell in zip(code.co_freevars, obj.__closure__ or (), strict=True):
            with ignoring(ValueError):  # an empty cell
                yield f"'s variable {name}", cell.cell_contents
        for name in code.co_names:
            if name in obj.__globals__:
                yield f"'s global {name}", obj.__globals__[name]
    elif not isinstance(obj, type | types.ModuleType):
        yield from ((f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items())
