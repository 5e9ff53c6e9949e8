"""The usual forms of parameters as frames: one array, or a dict of arrays or CPU tensors.

Pickle takes longer to describe and rebuild a small array than to copy it. Here the first frame
lists the names, shapes and dtypes, and each further frame is one array's bytes.
"""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from mpsampler.ipc.frames import Frame
from mpsampler.ipc.signals import raised_by_signal_handler

if TYPE_CHECKING:
    from torch import Tensor

#: The first byte of the first frame. No pickle starts with it.
MARK = b"A"


def dump(obj: Any, *, tensors: bool) -> list[Frame] | None:
    """The frames, which view the arrays; None if ``obj`` has any other form."""
    kind, metadata = type(obj), None
    if kind is OrderedDict and vars(obj).keys() <= {"_metadata"}:
        metadata = vars(obj).get("_metadata", {})  # a state_dict has its modules' versions there
        if not _are_versions(metadata):
            return None
    elif kind is not dict and kind is not np.ndarray:
        return None
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None) if tensors else None
    described: list[tuple[str, tuple[int, ...], str, bool]] = []
    frames: list[Frame] = [b""]
    for key, value in [("", obj)] if kind is np.ndarray else obj.items():
        array = view_of_tensor(value) if type(value) is tensor_class and value.is_cpu else value
        if type(key) is not str or type(array) is not np.ndarray:
            return None
        if array.dtype.kind not in "biuf" or not array.flags.c_contiguous:
            return None
        described.append((key, array.shape, array.dtype.str, array is not value))
        frames.append(pickle.PickleBuffer(array.data).raw())
    if kind is not np.ndarray and len(set(map(id, obj.values()))) < len(obj):
        return None  # pickle keeps two names for one array as that
    versions = metadata and list(metadata.items())
    frames[0] = MARK + pickle.dumps((kind.__name__, described, versions), 5)
    return frames


def load(frames: Sequence[Frame]) -> object:
    kind, described, versions = pickle.loads(frames[0][1:])
    result: Any = OrderedDict() if kind == "OrderedDict" else {}
    for (key, shape, dtype, is_tensor), frame in zip(described, frames[1:], strict=True):
        array = np.ndarray(shape, dtype, frame).copy()
        result[key] = _torch().from_numpy(array) if is_tensor else array
    if versions:
        result._metadata = OrderedDict(versions)
    return result[""] if kind == "ndarray" else result


def view_of_tensor(tensor: "Tensor") -> np.ndarray | None:
    """An array on a CPU tensor's memory, for brief use; None if it cannot stand for the tensor.

    Unlike ``Tensor.numpy``, this leaves the tensor resizable, which quantisation needs.
    """
    if vars(tensor) or tensor.requires_grad or tensor.is_neg():
        return None
    try:
        return np.from_dlpack(tensor)
    except (BufferError, TypeError, RuntimeError) as error:  # bfloat16, sparse, quantised
        if raised_by_signal_handler(error):
            raise
        return None


def _are_versions(metadata: object) -> bool:
    return isinstance(metadata, dict) and all(
        type(own) is dict and own.keys() == {"version"} and type(own["version"]) is int
        for own in metadata.values()
    )


def _torch() -> ModuleType:
    import torch

    return torch
