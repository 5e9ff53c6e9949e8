"""Checks of the numbers and options that callers pass."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping

from mpsampler.ipc.signals import ignoring


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int. Floats such as ``1e4`` pass if they are whole."""
    if isinstance(value, bool) or not isinstance(value, int | numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not isinstance(value, int | numbers.Integral) and not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    number = int(value)  # type: ignore[arg-type]
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}.")
    return number


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")
    return float(value)


def optional_limit(name: str, value: object) -> int | None:
    """Like ``whole_number``, with None and infinity both meaning no limit."""
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    return whole_number(name, value)


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter] | None:
    """A callable's parameters by name, or None for a builtin that has no signature."""
    with ignoring(TypeError, ValueError):
        return inspect.signature(function).parameters
    return None


def takes_keyword(function: Callable[..., object], name: str) -> bool:
    parameters = parameters_of(function) or {}
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def one_of(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
