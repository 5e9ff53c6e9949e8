"""Text and ragged values have one type in every row, however the steps were divided."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpsampler.data.columns import column, join

TOKENS = st.lists(st.integers(0, 9), max_size=2)
LOG_PROBS = st.lists(st.sampled_from([0.0, -0.5, -1e30, -np.inf]), max_size=2)
WORDS = st.lists(st.sampled_from(["a", "bc"]), max_size=2)


def in_pieces(values, size):
    return join([column(values[start : start + size]) for start in range(0, len(values), size)])


@pytest.mark.parametrize(("lists", "dtype"), [(TOKENS, np.int64), (LOG_PROBS, np.float64)])
@given(data=st.data(), size=st.integers(1, 6))
def test_lists_of_numbers_are_arrays_of_one_dtype(lists, dtype, data, size):
    values = data.draw(st.lists(lists, min_size=1, max_size=6).filter(any))
    rows = in_pieces(values, size)
    assert [row.tolist() for row in rows] == values
    assert {(type(row), row.dtype) for row in rows} == {(np.ndarray, np.dtype(dtype))}


@pytest.mark.parametrize(
    ("lists", "last"), [(WORDS, ["a"]), (st.lists(TOKENS, max_size=2), [[1], [2, 3]])]
)
@given(data=st.data(), size=st.integers(1, 6))
def test_lists_stay_lists_if_any_of_them_is_no_array(lists, last, data, size):
    values = [*data.draw(st.lists(lists, max_size=5)), last]
    assert repr(in_pieces(values, size).tolist()) == repr(values)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_gaps_and_large_integers_are_kept(size):
    first, gap, last = in_pieces([[1, 2], None, [3]], size)
    assert (first.tolist(), gap, last.tolist()) == ([1, 2], None, [3])
    values = [[2**53 + 1], [0.5], [1, 2]]
    assert [row.tolist() for row in in_pieces(values, size)] == values


class Chat(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return self.np_random.choice(["hi", "hello"]), {}

    def step(self, action):
        self.turn += 1
        info = {"heard": action, "tools": ["add"] * (self.turn - 1)}
        return "more" * self.turn, 0.0, self.turn == 3, False, info


class Speller:
    def get_actions(self, observations):
        tokens = [list(text.encode()) for text in observations]
        return np.array([text.upper() for text in observations]), {"tokens": tokens}


@pytest.mark.parametrize("inference", ["workers", "parent"])
@pytest.mark.parametrize("concurrent", [False, True])
def test_a_batch_of_text_has_one_type_for_each_key(make_processes, inference, concurrent):
    options = {"n_envs": 2, "inference": inference, "concurrent_envs": concurrent}
    batch = make_processes(Speller(), Chat, **options).obtain_episodes(9)
    for texts in batch.observations, batch.actions, batch.env_infos["heard"]:
        assert set(map(type, texts)) == {str}
    assert list(batch.actions) == [text.upper() for text in batch.observations]
    tokens = batch.agent_infos["tokens"]
    assert [bytes(row.tolist()).decode() for row in tokens] == list(batch.observations)
    assert {row.dtype for row in tokens} == {np.dtype(np.int64)}
    assert batch.env_infos["tools"].tolist() == [[], ["add"], ["add", "add"]] * 9
