"""Between a network's outputs and the actions of any space."""

import functools
import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.nest import Array, Nest
from mpsampler.networks.masks import read_masks
from mpsampler.networks.spaces import (
    Path,
    choice_sizes,
    describe_space,
    item_at,
    leaf_spaces,
    nested,
)

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

#: The score of an illegal option. Minus infinity would make the entropy NaN.
ILLEGAL = -1e30

# Envs write "no bound" as infinity, and also as the largest number of their dtype.
_LARGEST_BOUND = 1e9


class Noise(Protocol):
    """What is used of a numpy ``Generator``."""

    def gumbel(self, *, size: tuple[int, ...]) -> Array: ...

    def standard_normal(self, size: tuple[int, ...], dtype: type[np.float32]) -> Array: ...


class Choices(NamedTuple):
    """A batch of actions as a network sees them. Either array may have no columns.

    Attributes:
        indices: The option taken in each discrete choice, counted from 0.
        numbers: The elements of the Boxes, before they are scaled and clipped.
    """

    indices: Array
    numbers: Array


class ActionCoder:
    """Splits an action space into discrete choices and real numbers.

    A network outputs a score for each option of each choice, and then a mean for each number.

    Args:
        scaled: Whether -1 and 1 stand for a Box's bounds. If not, numbers are in the env's units.

    Attributes:
        options: For each choice, the outputs that score its options, padded to one length.
        padding: To add to those scores, so that padding is never chosen.
        centre: With ``scale``, turns numbers into the env's units.
    """

    def __init__(self, space: Space[Any], *, scaled: bool) -> None:
        self.space = space
        self._leaves: list[tuple[Path, Any, slice]] = []
        sizes: list[int] = []
        bounds = np.empty((2, 0))
        for path, leaf in leaf_spaces(space):
            if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
                first = bounds.shape[1]
                bounds = np.hstack([bounds, [leaf.low.ravel(), leaf.high.ravel()]])
            else:
                first = len(sizes)
                sizes += _sizes(leaf)
            self._leaves.append((path, leaf, slice(first, first + math.prod(leaf.shape))))
        self.low, self.high = bounds
        self.n_scores, self.n_numbers = sum(sizes), len(self.low)
        self.n_outputs = self.n_scores + self.n_numbers
        counts, places = np.array(sizes, np.int64)[:, None], np.arange(max(sizes, default=1))
        self.options = counts.cumsum(0) - counts + np.minimum(places, counts - 1)
        self.padding = np.where(places < counts, 0, 2 * ILLEGAL).astype(np.float32)
        self.centre, self.scale = np.zeros(self.n_numbers), np.ones(self.n_numbers)
        if scaled:
            self.centre, self.scale = _scaling(self.low, self.high)

    @property
    def leaves(self) -> list[tuple[Path, Any, slice]]:
        """Each of the space's leaves, with its columns in one of the arrays of ``Choices``."""
        return self._leaves

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of options in each choice."""
        return choice_sizes(self.space)

    @functools.cached_property
    def is_padded(self) -> bool:
        return bool(self.options.size != self.n_scores)

    @property
    def is_bounded(self) -> bool:
        return bool((np.abs([self.low, self.high]) < _LARGEST_BOUND).all())

    @functools.cached_property
    def flat_size(self) -> int:
        return spaces.flatdim(self.space)

    @functools.cached_property
    def flat_columns(self) -> Array | None:
        """Where each output stands in a row that is laid out as gymnasium's ``flatten`` does.

        Such a row has one logit for a bit, so the other is -1: a zero that follows the row.
        It is None if the two layouts are the same.
        """
        scores: list[int] = []
        numbers: list[int] = []
        end = 0
        for _, leaf, _ in self._leaves:
            own = range(end, end := end + spaces.flatdim(leaf))
            if isinstance(leaf, spaces.MultiBinary):
                scores += [column for logit in own for column in (-1, logit)]
            else:
                (numbers if isinstance(leaf, spaces.Box) else scores).extend(own)
        return None if scores + numbers == list(range(end)) else np.array(scores + numbers)

    def legal(self, masks: Nest | None) -> Array | None:
        """Which scores a batch's masks allow. None stands for all.

        A choice in which nothing is allowed is free, since an episode's last observation may
        allow nothing and still needs a value.
        """
        if masks is None:
            return None
        legal = read_masks(self.space, masks)
        if not self.n_scores:
            return None
        has_option = np.logical_or.reduceat(legal, self.options[:, 0], axis=1)
        if np.count_nonzero(has_option) < has_option.size:
            legal |= ~has_option.repeat(self.sizes, axis=1)
        return legal

    def choose(
        self,
        outputs: Array,
        legal: Array | None,
        rng: Noise | None = None,
        std: Array | float = 1.0,
    ) -> Choices:
        """The best legal choices. With ``rng``, draws from the softmax and around the means."""
        if outputs.size:
            refuse_nan(outputs.item(outputs.argmax()))  # it finds any NaN, far sooner than a sum
        return self.choose_unchecked(outputs, legal, rng, std)

    def choose_unchecked(
        self, outputs: Array, legal: Array | None, rng: Noise | None, std: Array | float
    ) -> Choices:
        """``choose``, for a caller that finds any NaN in the log-probabilities."""
        scores, numbers = self._scores(outputs), outputs[:, self.n_scores :]
        if rng is not None and self.n_numbers:
            numbers = numbers + std * rng.standard_normal(numbers.shape, np.float32)
        if not self.n_scores:
            return Choices(np.empty((len(outputs), 0), np.int64), numbers)
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        indices = self._by_choice(scores, legal).argmax(1)
        return Choices(indices.reshape(-1, len(self.options)), numbers)

    def log_probs(
        self, outputs: Array, legal: Array | None, choices: Choices, log_std: Array | None
    ) -> Array:
        """The log-probability that ``choose`` draws each row of ``choices``."""
        terms = []
        if self.n_scores:
            scores = self._by_choice(self._scores(outputs), legal)
            chosen = scores[np.arange(len(scores)), choices.indices.ravel()]
            each: Array = chosen - np.logaddexp.reduce(scores, 1)
            if len(self.options) == 1 and not self.n_numbers:
                return each
            terms.append(each.reshape(len(outputs), -1))
        if self.n_numbers:
            assert log_std is not None
            # From the rounded action, not from the noise, since that is what a learner will have.
            noise = (choices.numbers - outputs[:, self.n_scores :]) / np.exp(log_std)
            terms.append(-0.5 * noise**2 - log_std - LOG_ROOT_TWO_PI)
        joined = terms[0] if len(terms) == 1 else np.hstack(terms)
        log_probs: Array = np.add.reduce(joined, 1)
        return log_probs

    def decode(self, choices: Choices) -> Nest:
        """The actions for the env."""
        if self.n_numbers:
            numbers = self.centre + self.scale * choices.numbers
            choices = Choices(choices.indices, np.minimum(np.maximum(numbers, self.low), self.high))
        return self.assemble(choices)

    def assemble(self, choices: Choices) -> Nest:
        """The actions in the space's form, with the numbers as they are."""
        arrays = []
        for _, leaf, columns in self._leaves:
            source = choices.numbers if isinstance(leaf, spaces.Box) else choices.indices
            values = source[:, columns].astype(leaf.dtype).reshape(-1, *leaf.shape)
            if self._has_starts:
                values += start_of(leaf)
            arrays.append(values)
        return arrays[0] if leaf is self.space else nested(self.space, iter(arrays))

    def encode(self, actions: Nest) -> Choices:
        """The inverse of ``decode``, but for its clipping."""
        indices: list[Array] = []
        numbers: list[Array] = []
        for path, leaf, _ in self._leaves:
            values = np.asarray(item_at(actions, path)) - start_of(leaf)
            values = values.reshape(len(values), -1)
            (numbers if isinstance(leaf, spaces.Box) else indices).append(values)
        nothing = values[:, :0]
        scaled = (np.hstack([nothing, *numbers]) - self.centre) / np.where(
            self.scale, self.scale, 1
        )
        return Choices(np.hstack([nothing, *indices]).astype(np.int64), scaled.astype(np.float32))

    def as_features(self, actions: Nest) -> Array:
        """Actions as a network's input: each choice one-hot, and then the numbers."""
        indices, numbers = self.encode(actions)
        features = np.zeros((len(indices), self.n_outputs), np.float32)
        np.put_along_axis(features, self.options[:, 0] + indices, 1, axis=1)
        features[:, self.n_scores :] = numbers
        return features

    def describe(self) -> str:
        """Equal for two spaces if a network that was trained on one can act in the other."""
        return ", ".join(
            "".join(f"{key}: " for key in path) + _describe(leaf) for path, leaf, _ in self._leaves
        )

    @functools.cached_property
    def _has_starts(self) -> bool:
        return any(np.any(start_of(leaf)) for _, leaf, _ in self._leaves)

    def _scores(self, outputs: Array) -> Array:
        return outputs[:, : self.n_scores] if self.n_numbers else outputs

    def _by_choice(self, scores: Array, legal: Array | None) -> Array:
        """A row of the options' scores for each choice of each row."""
        if legal is not None:
            scores = np.where(legal, scores, ILLEGAL)
        if len(self.options) == 1:
            return scores
        if self.is_padded:
            scores = scores[:, self.options] + self.padding
        return scores.reshape(-1, self.options.shape[1])


@functools.cache
def coder_for_logits(shape: tuple[int, ...]) -> ActionCoder:
    """For an actor whose action space is known only by the shape of a row of its logits."""
    *parts, size = shape
    space = spaces.MultiDiscrete(np.full(parts, size)) if parts else spaces.Discrete(size)
    return ActionCoder(space, scaled=False)


def refuse_nan(summary: float) -> None:
    """``summary`` is the sum or the largest of a network's outputs, which any NaN reaches."""
    if math.isnan(summary):
        raise ValueError(
            "The policy's network returned NaN. Check the observations and the weights; "
            "check_finite=True finds the step at which an env gives NaN."
        )


def start_of(space: Any) -> Any:
    """What a leaf's values count from."""
    return getattr(space, "start", 0)


def _sizes(leaf: Any) -> list[int]:
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(
            "Actions must be Discrete, MultiDiscrete, MultiBinary or a Box of floats, alone or "
            f"in a Tuple or Dict, not {leaf}."
        )
    return choice_sizes(leaf)


def _scaling(low: Array, high: Array) -> tuple[Array, Array]:
    """A missing bound counts as -1 or 1, or as lying 2 from the other bound if that is wider."""
    has_low, has_high = np.abs(low) < _LARGEST_BOUND, np.abs(high) < _LARGEST_BOUND
    low = np.where(has_low, low, np.where(has_high, np.minimum(high - 2, -1), -1))
    high = np.where(has_high, high, np.maximum(low + 2, 1))
    return (low + high) / 2, (high - low) / 2


def _describe(space: Any) -> str:
    if not isinstance(space, spaces.Box):
        return describe_space(space)

    def bound(values: Array) -> str:
        texts = [f"{value + 0.0:.7g}" for value in values.astype(np.float32).ravel().tolist()]
        return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"

    return f"{describe_space(space)} from {bound(space.low)} to {bound(space.high)}"
