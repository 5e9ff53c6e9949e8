"""Adam (Kingma and Ba, 2015) in numpy, for ES, which runs without torch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler.data.nest import Array

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Adam:
    """For one flat array of weights."""

    def __init__(self, size: int) -> None:
        self._mean, self._square = np.zeros((2, size), np.float32)
        self._steps = 0

    def step(self, values: Array, gradient: Array, lr: float) -> None:
        """Move ``values``, in place, against ``gradient``."""
        self._steps += 1
        self._mean += (1 - _BETA1) * (gradient - self._mean)
        self._square += (1 - _BETA2) * (gradient * gradient - self._square)
        root = math.sqrt(1 - _BETA2**self._steps)
        size = lr * root / (1 - _BETA1**self._steps)
        values -= size * self._mean / (np.sqrt(self._square) + _EPSILON * root)

    def get_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "mean": self._mean.copy(), "square": self._square.copy()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        check_size(state, self._mean.size)
        self._steps = state["steps"]
        self._mean, self._square = state["mean"].copy(), state["square"].copy()


def check_size(state: Mapping[str, Any], size: int) -> None:
    """Whether a checkpoint's Adam, be it numpy's or torch's, is for this many weights."""
    if state["mean"].size != size:
        raise ValueError(f"its optimiser has {state['mean'].size} weights, and this one {size}.")
