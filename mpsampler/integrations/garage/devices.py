"""Keeping a worker's copy of a policy on the device where garage puts the observations."""

import sys
from typing import Any

from mpsampler.envs.reachable import find_instances


class DeviceFollower:
    """Moves a policy's modules to garage's ``global_device`` whenever either has changed.

    garage's examples build the sampler first, and then call ``set_gpu_mode`` and ``algo.to``,
    which moves only the caller's policy. In a fresh worker process no device is ever set.
    """

    def __init__(self) -> None:
        self._policy: Any = None
        self._device: Any = None

    def follow(self, policy: Any) -> None:
        garage_torch = sys.modules.get("garage.torch")
        device = garage_torch and garage_torch.global_device()
        if device is not None and (policy is not self._policy or device != self._device):
            # An exploration policy is not a module, but holds one.
            for module in find_instances(policy, (sys.modules["torch"].nn.Module,)):
                module.to(device)
            self._policy, self._device = policy, device
