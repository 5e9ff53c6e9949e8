"""Torch's fused Adam, with gradient clipping and a state that checkpoints can hold."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.dlpack import from_dlpack

from mpsampler.data.nest import Array
from mpsampler.train.algorithms.adam import check_size


class Optimiser:
    """Adam for one network, whose gradients it makes views of one flat tensor.

    On the CPU it does so with the weights too, since with small networks a few operations on one
    tensor are much faster than many on each layer's. Elsewhere the weights stay where they are:
    cuDNN needs them aligned, and those of a recurrent layer in a block of their own.

    Args:
        group_of: Labels a weight by its name. The gradient of each run of weights with one label
            is clipped separately.
    """

    def __init__(
        self, network: nn.Module, epsilon: float, group_of: Callable[[str], object] = lambda _: None
    ) -> None:
        named = {name: x for name, x in network.named_parameters() if x.requires_grad}
        self._weights, self._epsilon = list[Tensor](named.values()), epsilon
        self._sizes = [weight.numel() for weight in self._weights]
        self._gradient, self._mean, self._square = (
            self._weights[0].new_zeros(sum(self._sizes)) for _ in range(3)
        )
        self._gradients, self._means = self._split(self._gradient), self._split(self._mean)
        self._values: list[Tensor] = []  # the weights' places in a flat tensor, if they have any
        if _is_flattened(self._gradient.device):
            values = torch.zeros_like(self._gradient)
            self._values = self._split(values)
            self._tensors = [values], [self._gradient], [self._mean], [self._square]
        else:
            self._tensors = self._weights, self._gradients, self._means, self._split(self._square)
        self._steps = [self._gradient.new_zeros(()) for _ in self._tensors[0]]
        runs = itertools.groupby(named, group_of)
        group_sizes = [sum(named[name].numel() for name in names) for _, names in runs]
        self._groups = self._gradient.split_with_sizes(group_sizes)
        self._count = 0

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
        self._link()
        self._gradient.copy_(torch.tensor(gradient, device="cpu"))
        self._step(lr, max_norm)

    def get_state(self) -> dict[str, Any]:
        """The number of steps, and each moment as one flat array in the order of the weights."""
        mean, square = (moment.cpu().numpy().copy() for moment in (self._mean, self._square))
        return {"steps": self._count, "mean": mean, "square": square}

    def set_state(self, state: Mapping[str, Any]) -> None:
        check_size(state, len(self._gradient))
        self._link()  # now, as the place of the weights in memory can change how sums round
        self._count = state["steps"]
        for steps in self._steps:
            steps.fill_(self._count)
        self._mean.copy_(torch.tensor(state["mean"], device="cpu"))
        self._square.copy_(torch.tensor(state["square"], device="cpu"))

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = zip(flat.split_with_sizes(self._sizes), self._weights, strict=True)
        views = [part.view(weight.shape) for part, weight in parts]
        # DLPack gives each view a storage of its own size, so that pickling one copies no more.
        return list(map(from_dlpack, views)) if flat.is_cpu else views

    def _link(self) -> None:
        """Checked at each step, since a user may have cast or frozen weights, or cleared grads."""
        for weight, value in zip(self._weights, self._values, strict=False):
            if weight.data_ptr() != value.data_ptr():
                weight.data = value.copy_(weight.data)
        for weight, gradient, mean in zip(self._weights, self._gradients, self._means, strict=True):
            if weight.grad is None or weight.grad.data_ptr() != gradient.data_ptr():
                weight.grad = gradient.detach()
            if not weight.requires_grad:  # momentum would go on moving it
                mean.zero_()

    def _backward(self, loss: Tensor) -> None:
        self._link()
        self._gradient.zero_()
        torch.autograd.backward(loss, inputs=[x for x in self._weights if x.requires_grad])

    @torch.no_grad()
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
        # The functional form: it has none of the class's hooks, which slow a small network.
        adam(
            *self._tensors,
            [],
            self._steps,
            fused=True,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=self._epsilon,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        self._count += 1
        if self._count % 100 == 0:  # dead units decay to subnormal numbers, which are very slow
            self._mean.masked_fill_(self._mean.abs() < 1e-25, 0)
            self._square.masked_fill_(self._square < 1e-35, 0)


def _is_flattened(device: torch.device) -> bool:
    return device.type == "cpu"
