"""The distributions of actions in torch, for outputs that an ``ActionCoder`` lays out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from mpsampler.data.nest import Array, Nest, leaves, map_nest
from mpsampler.networks.actions import (
    ILLEGAL,
    LOG_ROOT_TWO_PI,
    ActionCoder,
    coder_for_logits,
    refuse_nan,
)
from mpsampler.networks.spaces import nested


class TorchNoise:
    """Noise for ``ActionCoder.choose`` from torch's generator, which the distributions use too.

    It draws into numpy's memory, which takes half as long as having torch allocate.
    """

    def gumbel(self, *, size: tuple[int, ...]) -> Array:
        draws = np.empty(size, np.float32)
        torch.from_numpy(draws).exponential_()
        logs: Array = np.log(draws)
        return -logs

    def standard_normal(self, size: tuple[int, ...], dtype: type[np.float32]) -> Array:
        draws = np.empty(size, dtype)
        torch.from_numpy(draws).normal_()
        return draws


class Composite(Distribution):
    """Independent distributions in the dicts and tuples of an action space."""

    def __init__(self, parts: Nest) -> None:
        self.parts = parts
        first: Any = next(leaves(parts))
        super().__init__(first.batch_shape, validate_args=False)

    @property
    def mode(self) -> Nest:
        return map_nest(lambda part: part.mode, self.parts)

    def sample(self, sample_shape: Any = ()) -> Nest:
        return map_nest(lambda part: part.sample(sample_shape), self.parts)

    def log_prob(self, value: Nest) -> Tensor:
        return _total(map_nest(lambda part, own: part.log_prob(own), self.parts, value))

    def entropy(self) -> Tensor:
        return _total(map_nest(lambda part: part.entropy(), self.parts))


def _total(terms: Nest) -> Tensor:
    tensors: list[Any] = list(leaves(terms))
    return torch.stack(tensors).sum(0)


def distribution(
    coder: ActionCoder, outputs: Tensor, legal: Tensor | None, log_std: Tensor | None
) -> Distribution:
    """A distribution for each row. Its discrete choices count from zero."""
    scores, numbers = outputs.split_with_sizes([coder.n_scores, coder.n_numbers], 1)
    if coder.n_scores:
        scores = _by_choice(coder, scores, legal)
    parts: list[Distribution] = []
    for _, leaf, columns in coder.leaves:
        part: Distribution
        if isinstance(leaf, spaces.Box):
            assert log_std is not None
            means = numbers[:, columns].reshape(-1, *leaf.shape)
            part = Normal(means, log_std[columns].exp().reshape(leaf.shape), False)
        else:
            width = max(coder.sizes[columns])
            logits = scores[:, columns, :width].reshape(-1, *leaf.shape, width)
            part = Categorical(logits=logits, validate_args=False)
        is_one = isinstance(leaf, spaces.Discrete)
        parts.append(part if is_one else Independent(part, len(leaf.shape), False))
    nest = nested(coder.space, iter(parts))
    return nest if isinstance(nest, Distribution) else Composite(nest)


def checked_sample(given: Distribution) -> Nest:
    """``given.sample()``. torch meets NaN logits with an assertion, which leaves a GPU unusable."""
    if isinstance(given, Composite):
        return map_nest(checked_sample, given.parts)
    base = given.base_dist if isinstance(given, Independent) else given
    if isinstance(base, Categorical):
        refuse_nan(base.logits.sum().item())
    return given.sample()


def masked(given: Distribution, masks: Nest) -> Distribution:
    """A user's ``Categorical``, or ``Independent`` of one, with the illegal actions ruled out."""
    base = given.base_dist if isinstance(given, Independent) else given
    if not isinstance(base, Categorical):
        raise TypeError("An action_mask needs a head that gives a Categorical.")
    logits = base.logits
    coder = coder_for_logits(tuple(logits.shape[1:]))
    legal = torch.as_tensor(coder.legal(masks), device=logits.device)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return distribution(coder, wide.flatten(1), legal, None)


def log_prob_and_entropy(
    coder: ActionCoder, outputs: Tensor, log_std: Tensor | None, steps: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Under ``distribution``, the log-probability of each step's ``Choices``, and the mean entropy.

    The terms are written out, because ``torch.distributions`` takes as long as a small network.
    """
    if not coder.n_numbers:
        return _categorical(coder, outputs, steps)
    assert log_std is not None
    if not coder.n_scores:
        return _gaussian(outputs, log_std, steps["numbers"])
    discrete = _categorical(coder, outputs[:, : coder.n_scores], steps)
    real = _gaussian(outputs[:, coder.n_scores :], log_std, steps["numbers"])
    return discrete[0] + real[0], discrete[1] + real[1]


def squashed_gaussian(means: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """``tanh(means + std * noise)`` for standard normal noise, and each row's log-density."""
    draws = torch.addcmul(means, log_std.exp(), noise)
    # log(1 - tanh(x) ** 2) is 2 * (log 2 - x - softplus(-2x)), which does not round to log 0.
    slopes = draws + nn.functional.softplus(-2 * draws)
    constant = -0.5 * noise.square() - (LOG_ROOT_TWO_PI + 2 * math.log(2))
    return draws.tanh(), (constant - log_std).add(slopes, alpha=2).sum(-1)


def _by_choice(coder: ActionCoder, scores: Tensor, legal: Tensor | None) -> Tensor:
    """Scores with shape ``(row, choice, option)``."""
    if legal is not None:
        scores = scores.masked_fill(~legal, ILLEGAL)
    if not coder.is_padded:
        return scores.reshape(len(scores), *coder.options.shape)
    options = torch.as_tensor(coder.options, device=scores.device)
    return scores[:, options] + scores.new_tensor(coder.padding)


def _categorical(
    coder: ActionCoder, scores: Tensor, steps: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    log_probs = _by_choice(coder, scores, steps.get("mask")).log_softmax(2)
    entropy = -(log_probs.exp() * log_probs).sum() / len(scores)
    return log_probs.gather(2, steps["indices"].unsqueeze(2)).sum((1, 2)), entropy


def _gaussian(means: Tensor, log_std: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """``log_std`` has a row for each step, or is the same for all."""
    size = log_std.shape[-1]
    constant = log_std.sum(-1) + size * LOG_ROOT_TWO_PI
    squares = nn.functional.mse_loss(means, numbers, reduction="none")
    if log_std.ndim == 2:
        log_probs = -0.5 * (squares * (-2 * log_std).exp()).sum(1) - constant
        return log_probs, constant.mean() + 0.5 * size
    # -0.5 * squares @ (1 / variances) - constant
    log_probs = torch.addmv(constant, squares, (-2 * log_std).exp(), beta=-1, alpha=-0.5)
    return log_probs, constant + 0.5 * size
