"""Torch's fused Adam, with gradient clipping and a state that checkpoints can hold."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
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

    Gradients are views of one flat tensor, so that zeroing or clipping them takes one operation.

    Args:
        group_of: Labels a weight by its name. The gradient of each run of weights with one label
            is clipped separately.
    """

    def __init__(
        self, network: nn.Module, epsilon: float, group_of: Callable[[str], object] = lambda _: None
    ) -> None:
        named = {name: x for name, x in network.named_parameters() if x.requires_grad}
        self._weights, self._epsilon = list(named.values()), epsilon
        sizes = [weight.numel() for weight in self._weights]
        self._gradient = self._weights[0].new_zeros(sum(sizes))
        parts = zip(self._gradient.split_with_sizes(sizes), self._weights, strict=True)
        self._views = [part.view_as(weight) for part, weight in parts]
        runs = itertools.groupby(named, group_of)
        group_sizes = [sum(named[name].numel() for name in names) for _, names in runs]
        self._groups = self._gradient.split_with_sizes(group_sizes)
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
        """Take one step down ``loss``, with each group's gradient cut to ``max_norm``.

        Raises:
            FloatingPointError: If a gradient is not finite. The weights are then as they were.
        """
        self._backward(loss)
        self._step(lr, max_norm)

    def gradient(self, loss: Tensor) -> Array:
        """The gradient of ``loss`` as one flat array, for ``apply`` in any process."""
        self._backward(loss)
        return self._gradient.cpu().numpy().copy()

    def apply(self, gradient: Array, lr: float, max_norm: float | None) -> None:
        """Take one step against what ``gradient`` returned."""
        self._attach_gradients()
        self._gradient.copy_(torch.tensor(gradient))
        self._step(lr, max_norm)

    def get_state(self) -> dict[str, Any]:
        """The number of steps, and each moment as one flat array in the order of the weights."""
        return {"steps": self._steps} | {
            key: np.concatenate([own[name].cpu().numpy().ravel() for own in self._state.values()])
            for key, name in _MOMENTS.items()
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        check_size(state, len(self._gradient))
        self._steps, end = state["steps"], 0
        for weight, own in self._state.items():
            rows = slice(end, end := end + weight.numel())
            own["step"].fill_(self._steps)
            for key, name in _MOMENTS.items():
                own[name].copy_(torch.tensor(state[key][rows]).view(weight.shape))

    def _attach_gradients(self) -> None:
        """Done for each step, since a user may have cleared or cast them, or frozen a layer."""
        for weight, view in zip(self._weights, self._views, strict=True):
            weight.grad = view.detach() if weight.requires_grad else None

    def _backward(self, loss: Tensor) -> None:
        self._attach_gradients()
        self._gradient.zero_()
        torch.autograd.backward(loss)

    def _step(self, lr: float, max_norm: float | None) -> None:
        for group in self._groups:
            norm = torch.linalg.vector_norm(group).item()
            if not math.isfinite(norm):
                raise FloatingPointError(
                    "The gradient is NaN or infinite. Check the env's observations and rewards, "
                    "or lower lr."
                )
            if max_norm is not None and norm > max_norm:
                group.mul_(max_norm / norm)
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self._steps += 1
        if self._steps % 100 == 0:  # dead units decay to subnormal numbers, which are very slow
            for own in self._state.values():
                own["exp_avg"].masked_fill_(own["exp_avg"].abs() < 1e-25, 0)
                own["exp_avg_sq"].masked_fill_(own["exp_avg_sq"] < 1e-35, 0)
