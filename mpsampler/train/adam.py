"""Adam (Kingma and Ba, 2015) on one flat array, which serves numpy and torch networks alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler.train.encoding import Array

_BETA1, _BETA2 = 0.9, 0.999


class Adam:
    """With small networks, a few operations on one array beat many on each layer's."""

    def __init__(self, size: int, lr: float, epsilon: float = 1e-8) -> None:
        self._lr, self._epsilon = lr, epsilon
        self._mean, self._square = np.zeros((2, size), np.float32)
        self._steps = 0

    def step(self, values: Array, gradient: Array, max_norm: float | None = None) -> None:
        """Move ``values``, in place, against ``gradient``, which is first cut to ``max_norm``.

        Raises:
            FloatingPointError: If the gradient is not finite. Nothing has changed then.
        """
        squares = gradient * gradient
        norm = math.sqrt(squares.sum())
        if not math.isfinite(norm):
            raise FloatingPointError(
                "The gradient is NaN or infinite. Check the env's observations and rewards, "
                "or lower lr."
            )
        scale = max_norm / norm if max_norm is not None and norm > max_norm else 1.0
        self._steps += 1
        self._mean *= _BETA1
        self._mean += (1 - _BETA1) * scale * gradient
        self._square *= _BETA2
        self._square += (1 - _BETA2) * scale**2 * squares
        root = math.sqrt(1 - _BETA2**self._steps)
        size = self._lr * root / (1 - _BETA1**self._steps)
        values -= size * self._mean / (np.sqrt(self._square) + self._epsilon * root)
        if self._steps % 100 == 0:  # dead units decay to subnormal numbers, which are very slow
            self._mean[np.abs(self._mean) < 1e-25] = 0
            self._square[self._square < 1e-35] = 0

    def get_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "mean": self._mean.copy(), "square": self._square.copy()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["mean"].shape != self._mean.shape:
            raise ValueError(
                f"its optimiser has {state['mean'].size} weights, and this one {self._mean.size}."
            )
        self._steps = state["steps"]
        self._mean, self._square = state["mean"].copy(), state["square"].copy()


def get_states(optimisers: Mapping[str, Adam]) -> dict[str, Any]:
    return {policy_id: own.get_state() for policy_id, own in optimisers.items()}


def set_states(optimisers: Mapping[str, Adam], states: Mapping[str, Any]) -> None:
    """A policy that was not being trained at the save keeps its optimiser as it is."""
    for policy_id in optimisers.keys() & states.keys():
        optimisers[policy_id].set_state(states[policy_id])
