"""What the server and the client agree on: refusals, and arrays and spaces as JSON."""

import base64
import dataclasses
import enum
import json
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array
from mpsampler.data.space_arguments import build_space, space_arguments

Message = dict[str, Any]

PATH = "/v1/"
#: The longest that the server holds a request while its queue is full.
HOLD_SECONDS = 5.0
#: The most steps in one request.
MOST_STEPS = 64

_STATUS = {
    "bad_request": 400,
    "bad_token": 401,
    "unknown_method": 404,
    "unknown_episode": 404,
    "post_only": 405,
    "episode_exists": 409,
    "on_policy": 409,
    "remote_only": 409,
    "episode_timed_out": 410,
    "body_too_large": 413,
    "episode_too_long": 413,
    "too_many_episodes": 429,
    "queue_full": 429,
    "server_error": 500,
    "stopped": 503,
}
_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bhiqBHIQefd"}
_LITERALS = (str, int, float, type(None))
_ARRAY_KEYS = {"dtype", "shape", "base64"}


class RequestError(ValueError):
    """The trainer refused a call, which therefore changed nothing.

    Attributes:
        code: The cause, such as "unknown_episode".
    """

    def __init__(self, message: str, code: str = "bad_request") -> None:
        super().__init__(message)
        self.code = code

    @property
    def status(self) -> int:
        """The HTTP status that goes with ``code``."""
        return _STATUS.get(self.code, 500)


def dumps(message: Any) -> bytes:
    """JSON, with arrays in their binary form."""
    return json.dumps(message, default=_write_array, separators=(",", ":")).encode()


def loads(body: bytes) -> Message:
    try:
        message = json.loads(body, object_hook=_read_array)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(message, dict):
        raise RequestError(f"The body must be a JSON object, not {reprlib.repr(message)}.")
    return message


def as_received(value: Any) -> Any:
    """What the other side would get if ``value`` were sent."""
    return loads(dumps({"value": value}))["value"]


def as_plain(value: Any) -> Any:
    """An info, or a part of one, that can be sent. What JSON has no form for becomes its text."""
    if isinstance(value, enum.Enum):
        return as_plain(value.value)
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, Mapping):
        return {_as_key(key): as_plain(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        array = np.asarray(to_numpy(value))
        if array.dtype.name in _DTYPES:
            return array if array.ndim else array.item()
        return as_plain(array.tolist()) if array.ndim else str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {own.name: as_plain(getattr(value, own.name)) for own in dataclasses.fields(value)}
    if isinstance(value, Collection):
        return [as_plain(item) for item in value]
    return str(value)


def _as_key(key: Any) -> Any:
    plain = as_plain(key)
    return plain if isinstance(plain, _LITERALS) else str(key)


def _write_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "__array__"):
        raise TypeError(f"{reprlib.repr(value)} cannot be sent: it is not JSON or an array.")
    array = np.asarray(to_numpy(value))
    if array.ndim == 0 or array.dtype.name not in _DTYPES:
        return array.tolist()
    data = base64.b64encode(array.astype(_DTYPES[array.dtype.name], copy=False).tobytes())
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": data.decode()}


def _read_array(fields: Message) -> Message | Array:
    if fields.keys() != _ARRAY_KEYS:
        return fields
    name = fields["dtype"]
    if not isinstance(name, str) or name not in _DTYPES:
        raise RequestError(f"An array's dtype is {reprlib.repr(name)}, not one of {[*_DTYPES]}.")
    try:
        data = base64.b64decode(fields["base64"], validate=True)
        # A bool of any byte but 0 or 1 would be undefined, so those are read as numbers.
        flat = np.frombuffer(data, np.uint8 if name == "bool" else _DTYPES[name])
        return flat.reshape(fields["shape"]).astype(name)
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"An array's base64 does not fit its dtype and shape: {error}") from None


def write_space(space: Space[Any]) -> Message:
    """The name of the space's class as ``type``, and the arguments that build it."""
    kind, arguments = space_arguments(space)
    if kind == "Tuple":
        arguments["spaces"] = [write_space(item) for item in arguments["spaces"]]
    elif kind == "Dict":
        if not all(isinstance(key, str) for key, _ in arguments["spaces"]):
            raise ValueError(f"JSON has only strings as keys, so it cannot hold values of {space}.")
        arguments["spaces"] = [[key, write_space(item)] for key, item in arguments["spaces"]]
    return {"type": kind, **{key: as_lists(value) for key, value in arguments.items()}}


def read_space(fields: Message) -> Space[Any]:
    arguments = dict(fields)
    kind = arguments.pop("type")
    if kind == "Tuple":
        arguments["spaces"] = [read_space(item) for item in fields["spaces"]]
    elif kind == "Dict":
        arguments["spaces"] = [(key, read_space(item)) for key, item in fields["spaces"]]
    return build_space(kind, arguments)


def as_lists(value: Any) -> Any:
    """``value`` with lists for its arrays. JSON has no infinity, so that becomes "inf"."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_lists(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
