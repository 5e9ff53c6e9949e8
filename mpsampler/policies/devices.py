"""Moving a tick's values to and from a GPU without waiting for each. It never imports torch."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from mpsampler.ipc.memory.segments import Segment


def _cuda() -> ModuleType | None:
    """``torch.cuda``, if this process has used it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def pin(segment: Segment) -> bool:
    """Register a segment as pinned memory for the rest of its life. False if CUDA is not in use.

    The device can then read it in place, and a copy from it need not block.
    """
    if (cuda := _cuda()) is None:
        return False
    runtime, address = cuda.cudart(), ctypes.addressof(ctypes.c_char.from_buffer(segment.memory))
    if int(runtime.cudaHostRegister(address, segment.size, 0)) == 0:
        weakref.finalize(
            segment, _unpin, runtime, address, segment.memory, os.getpid()
        ).atexit = False
    else:
        # It stays ordinary memory. CUDA would report the refusal at the user's next kernel.
        with contextlib.suppress(RuntimeError):
            sys.modules["torch"].zeros(1, device="cuda")
    return True


def _unpin(runtime: Any, address: int, memory: mmap.mmap, pid: int) -> None:
    """``memory`` is held until here, because it must not be unmapped while it is registered."""
    if os.getpid() == pid:  # any CUDA call fails in a forked child
        runtime.cudaHostUnregister(address)


def to_host(result: object) -> Any:
    """A policy's result with its CUDA tensors on the CPU, after one wait for each device."""
    if (cuda := _cuda()) is None:
        return result
    devices = set()

    def fetch(value: Any) -> object:
        if getattr(value, "is_cuda", False):
            devices.add(value.device)
            return value.detach().to("cpu", non_blocking=True)  # into pinned memory of torch's
        if type(value) in (tuple, list):
            return type(value)(map(fetch, value))
        if isinstance(value, Mapping):
            return {key: fetch(item) for key, item in value.items()}
        return value

    result = fetch(result)
    for device in devices:
        cuda.current_stream(device).synchronize()
    return result
