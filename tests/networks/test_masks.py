"""The mask reader, against what gymnasium's own spaces sample under the same mask."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from mpsampler.data.nest import map_nest
from mpsampler.networks.actions import ActionCoder
from mpsampler.networks.masks import read_mask, read_masks

A, B = np.int8([0, 1, 1]), np.int8([1, 0])
PARTS = spaces.MultiDiscrete([3, 2], start=[4, -1])
NESTED = spaces.Dict(a=spaces.Box(0, 1), b=spaces.Tuple([spaces.MultiBinary(2), PARTS]))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3, start=2), A),
        (PARTS, (A, B)),
        (spaces.MultiDiscrete([[3, 2], [2, 3]]), ((A, B), (B, A))),
        (spaces.MultiBinary((2, 2)), np.int8([[0, 1], [2, 0]])),
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1), PARTS]), (A, None, None)),
        (NESTED, {"a": None, "b": (np.int8([2, 1]), (A, B))}),
    ],
)
def test_the_legal_options_are_those_that_gymnasium_samples(space, mask):
    space.seed(0)
    coder = ActionCoder(space, scaled=False)
    samples = map_nest(lambda *rows: np.stack(rows), *(space.sample(mask) for _ in range(60)))
    seen = coder.as_features(samples)[:, : coder.n_scores].any(0)
    assert read_mask(space, mask).tolist() == seen.tolist()
    assert read_mask(space, seen.tolist()).tolist() == seen.tolist()  # the flat form
    rows = map_nest(lambda part: None if part is None else np.stack([part] * 5), mask)
    assert read_masks(space, rows).tolist() == [seen.tolist()] * 5


def test_a_choice_with_no_legal_option_is_free():
    legal = ActionCoder(PARTS, scaled=False).legal(np.int8([[0, 0, 0, 0, 1], [0, 1, 0, 0, 0]]))
    assert legal.tolist() == [[1, 1, 1, 0, 1], [0, 1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("space", "mask"),
    [(PARTS, A), (spaces.Box(0, 1), B), (NESTED, {"c": A}), (spaces.Discrete(3), {"a": A})],
)
def test_a_mask_that_does_not_fit_is_refused(space, mask):
    with pytest.raises(ValueError, match="does not fit the action space"):
        read_mask(space, mask)


def test_masks_and_actions_need_no_torch():
    code = "import sys, mpsampler.networks.actions; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
