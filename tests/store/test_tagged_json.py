import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import Space, spaces

from mpsampler.store.tagged_json import Pickled, decode, encode, from_tagged_lists, unpickled

VALUE = {"$": (1, [None, -np.inf]), 2: {b"\xff"}, "n": np.float32(0.5), "s": spaces.Discrete(3)}


def through_json(value):
    arrays = {}
    text = json.dumps(encode(value, arrays), allow_nan=False)
    return decode(json.loads(text), arrays)


def test_values_come_back_with_their_types():
    assert repr(through_json(VALUE)) == repr(VALUE)


def test_tagged_lists_give_the_same_values():
    space = ["space", "Discrete", ["dict", ["n"], [3]]]
    pair = ["tuple", [1, ["list", [None, ["float", "-inf"]]]]]
    values = [pair, ["set", [["bytes", "/w=="]]], ["scalar", "float32", 0.5], space]
    assert repr(decode(from_tagged_lists(["dict", ["$", 2, "n", "s"], values]), {})) == repr(VALUE)


def test_keys_neither_collide_nor_become_paths():
    keys = ["x", "X", "x.npy", "../x", "/x", "", "a/b", 1, "1", "array-1", "x\n", "k" * 999]
    value = {"a": {"b": np.array(-1)}, **{key: np.array(i) for i, key in enumerate(keys)}}
    arrays = {}
    assert decode(encode(value, arrays), arrays) == value
    assert [name for name in arrays if not name.startswith("array-")] == ["a/b", "x", "1"]


def test_objects_are_refused_by_name_or_pickled():
    value = {"a": [Path("p")]}
    with pytest.raises(ValueError, match=r"a/0 is a (Posix|Windows)Path,"):
        through_json(value)
    back = through_json({"a": [Pickled("Path", pickle.dumps(Path("p")))]})
    assert isinstance(back["a"][0], Pickled)
    assert unpickled(back) == value


def test_custom_space_keeps_its_name_shape_and_dtype():
    class Own(Space):
        pass

    back = through_json(spaces.Tuple([Own((2,), np.int8)]))[0]
    assert (back.name.endswith(".Own"), back.shape, back.dtype) == (True, (2,), np.int8)
    assert through_json(back) == back


@pytest.mark.parametrize("kind", ["pathlib\nPosixPath", "pathlib._local\nWindowsPath"])
def test_a_path_that_any_system_pickled_is_a_path_here(kind):
    pickled = Pickled("Path", f"c{kind}\n(Vmaps\nVmaze.txt\ntR.".encode())
    assert pickled.load() == Path("maps", "maze.txt")
