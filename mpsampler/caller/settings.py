"""The global defaults of Python and the numeric libraries, where they change results."""

import ctypes
import enum
import functools
import operator
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mpsampler.caller import imports
from mpsampler.ipc import pickling
from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import host, processes

#: By module. They stay pickled until the worker imports it, which loading them would do.
Settings = dict[str, dict[str, bytes]]


def capture() -> Settings:
    values: Settings = {}
    for name, settings_of in _SETTINGS.items():
        if (module := sys.modules.get(name)) is not None:
            values[name] = {}
            for key, setting in settings_of(module).items():
                # Another version may lack a setting, and torch refuses to report an old
                # precision flag once its successor has been used.
                with ignoring(AttributeError, RuntimeError, pickling.NotPicklableError):
                    values[name][key] = bytes(pickling.dump(setting.get())[0])
    return values


def apply(settings: Settings) -> None:
    for name, values in settings.items():
        imports.when_imported(name, "settings", functools.partial(_apply, values))


class _Setting(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _apply(values: dict[str, bytes], module: ModuleType) -> None:
    for key, setting in _SETTINGS[module.__name__](module).items():
        if key in values:
            value, same = pickle.loads(values[key]), False
            with ignoring(RuntimeError):
                same = setting.get() == value
            if not same:  # some setters are slow, or do more than set
                setting.set(value)


def _functions(root: object, getter: str, setter: str) -> _Setting:
    find = operator.attrgetter
    return _Setting(lambda: find(getter)(root)(), lambda value: find(setter)(root)(value))


def _attribute(root: object, path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter
    return _Setting(lambda: find(path)(root), lambda value: setattr(find(owner)(root), name, value))


def _python(_: object) -> dict[str, _Setting]:
    return {
        "recursion": _Setting(
            sys.getrecursionlimit, lambda n: sys.setrecursionlimit(max(n, sys.getrecursionlimit()))
        ),
        "digits": _Setting(sys.get_int_max_str_digits, sys.set_int_max_str_digits),
        "denormals": _Setting(_flushing_mode, _set_flushing_mode),
    }


def _flushing_mode() -> tuple[str, bytes] | None:
    """The processor's floating-point mode, if it flushes denormal numbers to zero.

    ``torch.set_flush_denormal`` turns that on, for numpy too, and has no getter.
    """
    if sys.float_info.min / 2:
        return None
    mode = ctypes.create_string_buffer(128)  # more than any system's fenv_t
    processes.c_library().fegetenv(mode)
    return host.NAME, mode.raw


def _set_flushing_mode(mode: tuple[str, bytes] | None) -> None:
    if mode is not None and mode[0] == host.NAME:
        processes.c_library().fesetenv(mode[1])


def _decimal(decimal: ModuleType) -> dict[str, _Setting]:
    return {"context": _Setting(decimal.getcontext, decimal.setcontext)}


def _numpy(_: object) -> dict[str, _Setting]:
    return {
        "errors": _Setting(np.geterr, lambda modes: np.seterr(**modes)),
        "error_callback": _Setting(np.geterrcall, np.seterrcall),
        "buffer": _Setting(np.getbufsize, np.setbufsize),
        "printing": _Setting(np.get_printoptions, lambda options: np.set_printoptions(**options)),
        "bit_generator": _Setting(
            lambda: type(np.random.mtrand.get_bit_generator()),
            lambda kind: np.random.mtrand.set_bit_generator(kind()),
        ),
    }


_TORCH_FUNCTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "math", "mem_efficient", "cudnn")
    },
}
# In this order, because setting a general precision also sets the particular ones.
_TORCH_ATTRIBUTES = (
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    *(
        f"backends.{part}.fp32_precision"
        for part in ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn")
    ),
    *(f"backends.mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
    *(f"backends.cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic")),
    *(f"backends.mkldnn.{flag}" for flag in ("enabled", "deterministic")),
    "backends.quantized.engine",
    "utils.deterministic.fill_uninitialized_memory",
    "distributions.Distribution._validate_args",  # set_default_validate_args has no getter
)


def _torch(torch: ModuleType) -> dict[str, _Setting]:
    def set_device(device: Any) -> None:
        if device.type != "cuda" or torch.cuda.is_available():  # a Ray actor may have no GPU
            torch.set_default_device(device)

    return {
        **{get: _functions(torch, get, put) for get, put in _TORCH_FUNCTIONS.items()},
        **{path: _attribute(torch, path) for path in _TORCH_ATTRIBUTES},
        "device": _Setting(torch.get_default_device, set_device),
    }


def _jax(jax: ModuleType) -> dict[str, _Setting]:
    values = jax.config.values
    return {
        name: _Setting(
            functools.partial(values.get, name), functools.partial(jax.config.update, name)
        )
        for name, value in values.items()
        if isinstance(value, int | float | str | enum.Enum | None)  # and not a device, say
    }


_SETTINGS: dict[str, Callable[[ModuleType], dict[str, _Setting]]] = {
    "sys": _python,
    "decimal": _decimal,
    "numpy": _numpy,
    "torch": _torch,
    "jax": _jax,
}
