"""torch's modes, which belong to a thread. Every worker acts in those of a fresh one."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

_DEVICES = "cpu", "cuda", "mps", "xpu"


class TorchModes(NamedTuple):
    inference: bool
    grad: bool
    #: The device types that autocast is on for.
    autocast: frozenset[str]


FRESH_THREAD = TorchModes(inference=False, grad=True, autocast=frozenset())


def current_modes() -> TorchModes:
    if (torch := sys.modules.get("torch")) is None:
        return FRESH_THREAD
    autocast = frozenset(filter(torch.is_autocast_enabled, _DEVICES))
    return TorchModes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast)


@contextlib.contextmanager
def torch_modes(modes: TorchModes) -> Iterator[None]:
    before = current_modes()
    if modes == before:
        yield
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(modes.inference), torch.set_grad_enabled(modes.grad):
        try:
            for device in _DEVICES:
                torch.set_autocast_enabled(device, device in modes.autocast)
            yield
        finally:
            for device in _DEVICES:
                torch.set_autocast_enabled(device, device in before.autocast)
