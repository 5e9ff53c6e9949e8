"""Parameters arrive as pickle would deliver them, whichever form they travel in."""

import pickle

import numpy as np
import pytest
import torch

from mpsampler.ipc import pickling
from mpsampler.ipc.memory import flat_arrays

SQUARE = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("params", "flat"),
    [
        ({"w": SQUARE, "scalar": np.array(True), "none": np.zeros((0, 2), ">i2")}, True),
        ({"w": np.asfortranarray(SQUARE)}, False),
        ({"w": SQUARE, "tied": SQUARE}, False),
        ({"w": np.array(["text"])}, False),
    ],
)
def test_arrays_keep_their_values_and_layout(params, flat):
    frames = pickling.dump(params)
    assert frames[0].startswith(flat_arrays.MARK) == flat
    loaded, expected = pickling.load(frames), pickle.loads(pickle.dumps(params, 5))
    assert list(loaded) == list(expected)
    for key, array in loaded.items():
        np.testing.assert_array_equal(array, expected[key], strict=True)
        assert array.flags.f_contiguous == expected[key].flags.f_contiguous
        assert array.flags.writeable and not np.shares_memory(array, params[key])
    assert (loaded.get("tied") is loaded["w"]) == ("tied" in params)


def test_state_dict_keeps_its_tensors_and_versions():
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    frames = pickling.dump(state, fast_tensors=True)
    loaded = pickling.load(frames)
    assert frames[0].startswith(flat_arrays.MARK)
    assert type(loaded) is type(state) and loaded._metadata == state._metadata
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
