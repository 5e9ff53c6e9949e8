"""Torch's fused Adam, with gradient clipping and a state that checkpoints can hold."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler.data.nest import Array
from mpsampler.train.adam import check_size

# A checkpoint's name for each of Adam's moments, and torch's.
_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq"}


class Optimiser:
    """Adam for one network.

    Args:
        groups: Parts of the network whose gradients are clipped separately; by default the whole.
    """

    def __init__(
        self,
        network: nn.Module,
        epsilon: float,
        groups: Sequence[Sequence[nn.Parameter]] | None = None,
    ) -> None:
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._groups, self._epsilon = groups or [self._weights], epsilon
        self._steps = 0
        self._state: dict[Tensor, dict[str, Tensor]] = {
            weight: {"step": weight.new_zeros(())}
            | {name: torch.zeros_like(weight) for name in _MOMENTS.values()}
            for weight in self._weights
        }

    @functools.cached_property
    def _adam(self) -> torch.optim.Adam:
        """Built on first use, as that imports seconds' worth of torch, which acting never needs."""
        adam = torch.optim.Adam(self._weights, eps=self._epsilon, fused=True)
        adam.state.update(self._state)
        return adam

    def minimise(self, loss: Tensor, lr: float, max_norm: float | None) -> None:
        """Take one step down ``loss``."""
        for weight in self._weights:
            weight.grad = None
        torch.autograd.backward(loss)
        self.step(lr, max_norm)

    def gradient(self, loss: Tensor) -> Array:
        """The gradient of ``loss`` as one flat array, for ``apply`` in any process."""
        parts = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        return torch.cat([part.ravel() for part in parts]).cpu().numpy()

    def apply(self, gradient: Array, lr: float, max_norm: float | None) -> None:
        """Take one step against what ``gradient`` returned."""
        flat = torch.tensor(gradient, device=self._weights[0].device)
        sizes = [weight.numel() for weight in self._weights]
        for weight, part in zip(self._weights, flat.split(sizes), strict=True):
            weight.grad = part.view_as(weight)
        self.step(lr, max_norm)

    def step(self, lr: float, max_norm: float | None) -> None:
        """Take one step against the weights' ``grad``, with each group's cut to ``max_norm``.

        Raises:
            FloatingPointError: If a gradient is not finite. The weights are then as they were.
        """
        for group in self._groups:
            gradients = [weight.grad for weight in group if weight.grad is not None]
            norm = nn.utils.get_total_norm(gradients, foreach=True)
            if not math.isfinite(size := norm.item()):
                raise FloatingPointError(
                    "The gradient is NaN or infinite. Check the env's observations and rewards, "
                    "or lower lr."
                )
            if max_norm is not None and size > max_norm:
                nn.utils.clip_grads_with_norm_(group, max_norm, norm, foreach=True)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._steps += 1
        if self._steps % 100 == 0:  # dead units decay to subnormal numbers, which are very slow
            for own in self._state.values():
                own["exp_avg"].masked_fill_(own["exp_avg"].abs() < 1e-25, 0)
                own["exp_avg_sq"].masked_fill_(own["exp_avg_sq"] < 1e-35, 0)

    def get_state(self) -> dict[str, Any]:
        """The number of steps, and each moment as one flat array in the order of the weights."""
        return {"steps": self._steps} | {
            key: np.concatenate([own[name].cpu().numpy().ravel() for own in self._state.values()])
            for key, name in _MOMENTS.items()
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        check_size(state, sum(weight.numel() for weight in self._weights))
        self._steps, end = state["steps"], 0
        for weight, own in self._state.items():
            rows = slice(end, end := end + weight.numel())
            own["step"].fill_(self._steps)
            for key, name in _MOMENTS.items():
                own[name].copy_(torch.tensor(state[key][rows]).view(weight.shape))
