"""EpisodeBatch against plain Python loops."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from mpsampler import EnvSpec, EpisodeBatch, FragmentWorker, StepType
from mpsampler.data.infos import InfoLog, concatenate_infos
from tests.doubles import STEP, CodedEnv, CodedPolicy, contents

BOX = spaces.Box(-9, 9, (2,), np.float64)
SPEC = EnvSpec(spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(9)])), BOX)


@st.composite
def paths(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    result = []
    for number in range(draw(st.integers(1, 5))):
        n, ending = draw(st.integers(1, 20)), draw(st.sampled_from(["cut", "end", "timeout"]))
        is_last = np.arange(n) == n - 1
        path = {
            "observations": {"a": rng.normal(size=(n + 1, 2)), "b": (rng.integers(9, size=n + 1),)},
            "actions": rng.normal(size=(n, 2)),
            "rewards": rng.normal(size=n),
            "terminations": is_last & (ending == "end"),
            "truncations": is_last & (ending == "timeout"),
            "env_infos": {"x": rng.normal(size=n)},
            "episode_infos": {"goal": np.array([number])},
            "start_step": draw(st.sampled_from([0, 4])),
        }
        result.append(path)
    return result


@given(paths())
def test_split_list_and_pickle_round_trips(paths):
    batch = EpisodeBatch.from_list(SPEC, paths)
    assert contents(EpisodeBatch.concatenate(*batch.split())) == contents(batch)
    assert contents(EpisodeBatch.from_list(SPEC, batch.to_list())) == contents(batch)
    assert contents(pickle.loads(pickle.dumps(batch))) == contents(batch)
    assert [path["episode_infos"]["goal"][0] for path in batch.to_list()] == list(range(len(paths)))


@given(paths())
def test_views_match_each_path(paths):
    batch = EpisodeBatch.from_list(SPEC, paths)
    start, width = 0, max(batch.lengths)
    for i, path in enumerate(paths):
        n, seen = len(path["rewards"]), path["observations"]
        rows = slice(start, start := start + n)
        assert (batch.next_observations["b"][0][rows] == seen["b"][0][1:]).all()
        assert (batch.observations_list[i]["a"] == seen["a"][:-1]).all()
        assert (batch.actions_list[i] == path["actions"]).all()
        assert (batch.episode_infos["goal"][rows] == i).all()
        assert batch.valids[i].tolist() == [1] * n + [0] * (width - n)
        for padded, expected in [
            (batch.padded_observations["a"], seen["a"][:-1]),
            (batch.padded_next_observations["a"], seen["a"][1:]),
            (batch.padded_actions, path["actions"]),
            (batch.padded_rewards, path["rewards"]),
            (batch.padded_env_infos["x"], path["env_infos"]["x"]),
            (batch.padded_step_types, batch.step_types[rows]),
        ]:
            assert (padded[i, :n] == expected).all() and not padded[i, n:].any()
        kinds = [StepType.MID if t or path["start_step"] else StepType.FIRST for t in range(n)]
        if path["terminations"][-1] or path["truncations"][-1]:
            kinds[-1] = StepType.TERMINAL if path["terminations"][-1] else StepType.TIMEOUT
        assert batch.step_types[rows].tolist() == kinds


@given(paths(), st.floats(0, 1), st.floats(0, 1))
def test_returns_and_advantages_match_the_recursion(paths, discount, gae_lambda):
    batch = EpisodeBatch.from_list(SPEC, paths)
    expected, returns = [], []
    for path in paths:
        values = path["observations"]["a"][:, 0].tolist()
        if path["terminations"][-1]:
            values[-1] = 0
        advantages, total = [0], 0
        for t, reward in reversed(list(enumerate(path["rewards"]))):
            error = reward + discount * values[t + 1] - values[t]
            advantages.insert(0, error + discount * gae_lambda * advantages[0])
            total = reward + discount * total
        expected += advantages[:-1]
        returns.append(total)
    terminated = [path["terminations"][-1] for path in paths]
    last_values = np.where(terminated, np.nan, batch.last_observations["a"][:, 0])
    got = batch.advantages(batch.observations["a"][:, :1], last_values, discount, gae_lambda)
    np.testing.assert_allclose(got, expected, atol=1e-9)
    np.testing.assert_allclose(batch.returns(discount), returns, atol=1e-9)


VALUES = st.one_of(
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False),
    st.booleans(),
    st.text(max_size=2),
    st.integers(0, 255).map(np.uint8),
    st.integers(2**53, 2**63).map(np.uint64),
    st.floats(allow_nan=False, width=32).map(np.float32),
    st.lists(st.integers(0, 2**60) | st.floats(0, 1), min_size=1, max_size=2),
)


@given(
    st.lists(
        st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=1), min_size=1, max_size=3
    )
)
def test_infos_keep_every_value_exactly(groups):
    parts = []
    for group in groups:
        log = InfoLog()
        for position, info in enumerate(group):
            log.add(position, info)
            if position % 3 == 2:
                log.pack()
        parts.append(log.arrays(len(group)))
    arrays = concatenate_infos(parts, [len(group) for group in groups])

    def exact(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    for row, info in enumerate(info for group in groups for info in group):
        present = [
            k for k in "ab" if k in arrays and (f"_{k}" not in arrays or arrays[f"_{k}"][row])
        ]
        assert {k: exact(arrays[k][row]) for k in present} == {k: exact(v) for k, v in info.items()}


def test_time_major_has_a_column_for_each_env(make_local):
    sampler = make_local(CodedPolicy(), CodedEnv, n_envs=3, worker_class=FragmentWorker)
    first, second = (sampler.obtain_samples(0, 60) for _ in range(2))
    view = first.time_major()
    assert view.observations.shape == (10, 6, 5) and view.agent_infos["saw"].shape == (10, 6, 5)
    assert np.shares_memory(view.rewards, first.rewards)
    steps = np.concatenate([view.observations, second.time_major().observations[:1]])[..., STEP]
    done = view.terminations | view.truncations
    assert (steps[1:] == np.where(done, 0, steps[:-1] + 1)).all()
    assert (view.last_observations[:, STEP] == steps[9] + 1).all()
    with pytest.raises(ValueError, match="each env's entries together"):
        EpisodeBatch.concatenate(first, second).time_major()
    with pytest.raises(ValueError, match="equal steps"):
        sampler.obtain_exact_episodes(3).time_major()


GOOD = {"observations": np.zeros(3), "actions": [0, 0], "rewards": [1, 1], "dones": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros(2)}, "no last observation"),
        ({"actions": [0]}, r"actions has shape \(1,\), but needs 2 rows"),
        ({"dones": [1, 0]}, "ends before the last step"),
        ({"dones": None}, "does not say how it ends"),
        ({"env_infos": {"x": [1]}}, "env_infos has shape"),
    ],
)
def test_inconsistent_data_is_refused(changes, message):
    path = {key: value for key, value in {**GOOD, **changes}.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        EpisodeBatch.from_list(SPEC, [path])


def test_advantages_check_their_arguments():
    batch = EpisodeBatch.from_list(SPEC, [GOOD])
    with pytest.raises(ValueError, match="one value per entry: 1"):
        batch.advantages([0, 0], [0, 0], 0.9, 0.9)
    with pytest.raises(ValueError, match="discount must be between 0 and 1"):
        batch.advantages([0, 0], [0], 99, 0.9)


def test_from_list_refuses_endings_that_disagree():
    [path] = EpisodeBatch.from_list(SPEC, [GOOD]).to_list()
    path["terminations"] = ~path["terminations"]
    with pytest.raises(ValueError, match="'terminations' that disagree with its 'step_types'"):
        EpisodeBatch.from_list(SPEC, [path])
