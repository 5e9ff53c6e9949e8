"""From an actor's outputs to actions: in torch for learning, and in numpy for acting quickly."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

from mpsampler.data.nest import Array

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class CategoricalActions:
    """One choice from a row of logits or, for a MultiDiscrete space, one from each of its parts."""

    def __init__(self, space: spaces.Discrete[Any] | spaces.MultiDiscrete | None) -> None:
        self._space = space
        self._width = None if space is None else spaces.flatdim(space)
        #: What the env's actions count from; None for zero.
        self.start: Any = space.start if space is not None and space.start.any() else None
        # Parts of unequal sizes are padded with a last column, whose logit is minus infinity.
        self._columns: Array | None = None
        if isinstance(space, spaces.MultiDiscrete):
            sizes = space.nvec.astype(np.int64)[..., None]
            offsets = np.arange(sizes.max())
            firsts = sizes.cumsum().reshape(sizes.shape) - sizes
            self._columns = np.where(offsets < sizes, firsts + offsets, sizes.sum())

    def distribution(self, logits: Tensor, mask: Tensor | None) -> Distribution:
        self._check(logits, mask)
        legal = None if mask is None else (mask != 0).reshape(logits.shape)
        if self._columns is not None:
            logits = self._by_part(logits, -math.inf)
            legal = None if legal is None else self._by_part(legal, False)
        if legal is not None:
            logits = logits.masked_fill(~legal & legal.any(-1, keepdim=True), -math.inf)
        choices = Categorical(logits=logits, validate_args=False)
        return choices if logits.ndim == 2 else Independent(choices, logits.ndim - 2, False)

    def _by_part(self, values: Tensor, padding: float) -> Tensor:
        padded = torch.nn.functional.pad(values.flatten(1), (0, 1), value=padding)
        return padded[:, torch.as_tensor(self._columns, device=values.device)]

    def sample(self, logits: Array, mask: Array | None, greedy: bool) -> tuple[Array, Array]:
        """Choices from zero and their log-probabilities, as ``distribution`` has them."""
        self._check(logits, mask)
        n = len(logits)
        legal = None if mask is None else (mask != 0).reshape(logits.shape)
        if self._columns is not None:
            logits = np.column_stack([logits, np.full(n, -np.inf, logits.dtype)])[:, self._columns]
            if legal is not None:
                legal = np.column_stack([legal, np.zeros(n, bool)])[:, self._columns]
        if legal is not None:
            logits = np.where(~legal & legal.any(-1, keepdims=True), -np.inf, logits)
        if logits.ndim == 2:
            return _choose(logits, greedy)
        choices, log_probs = _choose(logits.reshape(-1, logits.shape[-1]), greedy)
        return choices.reshape(logits.shape[:-1]), log_probs.reshape(n, -1).sum(1)

    def _check(self, logits: Array | Tensor, mask: Array | Tensor | None) -> None:
        width = math.prod(logits.shape[1:])
        if logits.ndim < 2 or self._width not in (None, width):
            raise ValueError(
                f"The actor's output has shape {tuple(logits.shape)}, but must have a row of "
                f"{self._width or 'all the'} logits for each observation."
            )
        if width == 1 and self._space is None:
            raise ValueError(
                "The actor has a single output. For Box actions, give log_std or action_space."
            )
        if mask is not None and math.prod(mask.shape[1:]) != width:
            raise ValueError(
                f"The action_mask has shape {tuple(mask.shape[1:])}, but the actor gives "
                f"{width} logits."
            )


def _choose(logits: Array, greedy: bool) -> tuple[Array, Array]:
    scores = logits
    if not greedy:  # the Gumbel-max trick, on torch's generator as in the distributions
        noise = torch.empty(logits.shape, dtype=torch.float32, device="cpu").exponential_()
        scores = logits - np.log(noise.numpy())
    choices = scores.argmax(1)
    return choices, logits[np.arange(len(choices)), choices] - np.logaddexp.reduce(logits, 1)


class GaussianActions:
    """Independent normal distributions around a row of means. Samples are not clipped."""

    start = None

    def __init__(self, space: spaces.Box | None) -> None:
        self._shape = None if space is None else space.shape

    def distribution(self, means: Tensor, log_std: Tensor) -> Distribution:
        means, log_std = self._shaped(means, log_std)
        return Independent(Normal(means, log_std.exp(), False), means.ndim - 1, False)

    def sample(self, means: Array, log_std: Array, greedy: bool) -> tuple[Array, Array]:
        """Actions and their log-probabilities, as ``distribution`` has them."""
        means, log_std = self._shaped(means, log_std)
        std, actions = np.exp(log_std), means
        if not greedy:
            noise = torch.randn(means.shape, dtype=torch.float32, device="cpu")
            actions = means + std * noise.numpy()
        # From the rounded action, not from the noise, since that is what a learner will have.
        log_probs = -0.5 * ((actions - means) / std) ** 2 - log_std - _LOG_ROOT_TWO_PI
        return actions, log_probs.reshape(len(means), -1).sum(1)

    def _shaped(self, means: Any, log_std: Any) -> tuple[Any, Any]:
        shape = means.shape[1:] if self._shape is None else self._shape
        width, n_deviations = math.prod(shape), math.prod(log_std.shape)
        if math.prod(means.shape[1:]) != width or n_deviations not in (1, width):
            raise ValueError(
                f"Actions have {width} numbers, but the actor's output has shape "
                f"{tuple(means.shape)} and log_std has shape {tuple(log_std.shape)}."
            )
        return means.reshape(-1, *shape), log_std.reshape(shape if n_deviations > 1 else ())
