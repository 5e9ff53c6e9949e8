import json
import math
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.rollout import describe, iter_episodes, load_episodes
from mpsampler.rollout import episodes as runner
from mpsampler.rollout.intervals import mean_interval
from tests import games
from tests.rollout.doubles import (
    HERE,
    Sampled,
    Swarm,
    Walk,
    check_against_env,
    contents,
    same,
    seed_of,
)

SAMPLES = Path(__file__).parent / "samples"


def test_store_holds_what_a_plain_loop_sees(roll):
    summary = roll(f"{HERE}:lean", episodes=20, steps=3, out="store", save_info=True)
    episodes, batch = list(iter_episodes("store")), load_episodes("store")
    check_against_env(Walk(), episodes, 0)
    assert isinstance(batch, mps.EpisodeBatch)
    assert (batch.actions == (batch.observations[:, 2] > 0)).all()
    assert (batch.env_infos["t"] == batch.observations[:, 0] + 1).all()
    assert (batch.env_infos["_why"] == batch.terminations).all()
    assert set(batch.env_infos["why"][batch.terminations]) == {"odd"}
    assert (batch.episode_infos_by_episode["length"] == batch.lengths).all()
    assert (summary.episodes, summary.steps) == (20, len(batch.rewards))
    assert summary.mean_return == pytest.approx(batch.rewards.sum() / 20)


def test_env_infos_are_saved_only_on_request(roll):
    roll(f"{HERE}:Counter", episodes=3, out="store")
    batch = load_episodes("store")
    assert batch.env_infos == batch.episode_infos_by_episode == {}
    assert (batch.agent_infos["value"] == (batch.observations[:, 0] + 1) / 2).all()


@pytest.mark.parametrize("env", [Walk, Swarm])
def test_files_are_the_same_at_any_worker_count(roll, env):
    options = {"env": env, "steps": 100, "save_info": True}
    roll(out="one", **options)
    roll(out="three", workers=3, **options)
    roll(out="two", workers=2, backend="multiprocessing", **options)
    roll(out="other", seed=1, **options)
    assert contents("one") == contents("two") == contents("three") != contents("other")


def test_episode_cut_by_the_budget_is_marked_and_left_out_of_the_mean(roll):
    config = {"env_config": {"shortest": 4, "longest": 4}}
    summary = roll(steps=10, config=config, out="store")
    episodes = list(iter_episodes("store"))
    check_against_env(Walk(4, 4), episodes, 0)
    assert [e.step_types[-1] for e in episodes] == [mps.StepType.TIMEOUT] * 2 + [mps.StepType.MID]
    assert (summary.episodes, summary.cut_episodes, summary.steps) == (2, 1, 10)
    assert summary.mean_return == np.mean([e.rewards.sum() for e in episodes[:2]])
    exact = roll(steps=4, config=config)
    assert (exact.episodes, exact.cut_episodes) == (1, 0)


def test_default_budget_ends_an_endless_episode(roll):
    summary = roll(config={"env_config": {"shortest": 10**9, "longest": 10**9}}, out="store")
    assert (summary.episodes, summary.cut_episodes, summary.steps) == (0, 1, 10_000)
    assert math.isnan(summary.mean_return)
    assert load_episodes("store").env_spec.max_episode_length is None


@pytest.mark.parametrize("make", [Swarm, games.tictactoe])
def test_multi_agent_episodes_replay_in_pettingzoo(roll, make):
    summary = roll(env=make, episodes=5, out="store")
    batch = load_episodes("store")
    assert games.replay(make, [batch], [[seed_of(0, k) for k in range(5)]]) == summary.steps
    assert summary.mean_return == pytest.approx(sum(p.rewards.sum() for p in batch.values()) / 5)
    assert summary.policy_returns.keys() == batch.keys()


@pytest.mark.parametrize("steps", [1, 4])
def test_cut_game_keeps_the_moves_before_the_cut(roll, steps):
    roll(env=games.tictactoe, episodes=1, out="whole")
    summary = roll(env=games.tictactoe, steps=steps, out="cut")
    whole, cut = load_episodes("whole"), load_episodes("cut")
    assert (summary.episodes, summary.cut_episodes, cut.env_steps) == (0, 1, steps)
    for player, first in zip(cut, range(2), strict=False):
        turns = list(range(first, steps, 2))
        assert cut[player].env_infos["env_step"].tolist() == turns
        assert (cut[player].actions == whole[player].actions[: len(turns)]).all()
        assert (cut[player].step_types < mps.StepType.TERMINAL).all()


def test_every_kind_of_space_and_plain_info_survives(roll):
    space = spaces.Dict(
        [
            ("z/..", spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf]))),
            ("image", spaces.Box(0, 255, (4, 4, 3), np.uint8)),
            ("flags", spaces.Box(0, 1, (2,), bool)),
            ("pair", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary([2, 2])])),
            ("start", spaces.Discrete(3, start=-1)),
            ("text", spaces.Text(5)),
            ("list", spaces.Sequence(spaces.Box(0, 1, (2,)))),
            ("graph", spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2))),
            ("either", spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)])),
        ]
    )
    value = {1: (None, b"\xff", {2}), "big": 2**70, "list": [np.float32(0.1), -np.inf, "é"]}
    roll(env=lambda: Sampled(space, {7: value}), episodes=2, out="store", save_info=True)
    check_against_env(Sampled(space), iter_episodes("store"), 0)
    batch = load_episodes("store")
    assert batch.env_spec.observation_space == space
    assert list(batch.env_spec.observation_space) == list(space)
    assert same(batch.env_infos[7][-1], value)


def test_info_that_needs_pickle_is_refused_by_name(roll):
    def make():
        return Sampled(spaces.Discrete(2), {"odd": Path()})

    with pytest.raises(ValueError, match=r"env_infos/odd.* is a PosixPath"):
        roll(env=make, episodes=1, out="store", save_info=True)
    assert roll(env=make, episodes=1, out="store").episodes == 1


def test_memory_does_not_grow_with_the_episodes(roll, monkeypatch):
    monkeypatch.setattr(runner, "_CALL_BYTES", 1 << 20)
    space, peaks = spaces.Box(0, 1, (4096,)), []
    for episodes in 40, 120:
        tracemalloc.start()
        roll(env=lambda: Sampled(space), episodes=episodes, out=f"store{episodes}")
        assert sum(1 for _ in iter_episodes(f"store{episodes}")) == episodes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 80 * 4 * 4096 * 4 / 5


def test_files_are_plain_npz(roll):
    roll(episodes=1, out="store")
    with np.load("store/episode-000000.npz", allow_pickle=False) as arrays:
        assert (arrays["rewards"] == arrays["observations"][:, 0] + 1 + arrays["actions"] / 4).all()


def test_stores_of_format_1_open():
    batch = load_episodes(SAMPLES / "store_1")
    assert batch.lengths.tolist() == [3, 2]
    assert batch.observations[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert batch.env_infos["why"].tolist() == [None, None, "odd", None, None]
    assert batch.env_spec.action_space == spaces.Discrete(3)
    game = load_episodes(SAMPLES / "game_store_1")
    assert game["player_2"].env_infos["env_step"].tolist() == [1]
    assert describe(SAMPLES / "store_1")["cut_episodes"] == 1


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", lambda data: data[:30], "manifest.json is damaged"),
        ("manifest.json", lambda data: data.replace(b'on": 1', b'on": 3'), "Upgrade"),
        ("manifest.json", lambda data: data.replace(b"seed", b"deed"), "no valid 'seed'"),
        ("episode-000001.npz", lambda data: data[:-40], "000001.npz is damaged"),
        ("episode-000000.npz", lambda data: data.replace(b"\xf0?", b"\xf1?"), "CRC"),
        ("episode-000001.npz", None, "episode 1 is missing"),
    ],
)
def test_damage_is_named(name, damage, message):
    file = Path(shutil.copytree(SAMPLES / "store_1", "store"), name)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(ValueError, match=message):
        load_episodes("store")


def test_manifest_saved_by_another_editor_reads_the_same():
    file = Path(shutil.copytree(SAMPLES / "store_1", "store"), "manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text())), encoding="utf-16")
    assert load_episodes("store").lengths.tolist() == [3, 2]


@pytest.mark.parametrize(("n", "t"), [(2, 12.706), (3, 4.303), (11, 2.228), (100_001, 1.960)])
def test_interval_matches_the_t_table(n, t):
    values = np.random.default_rng(0).normal(size=n)
    mean, low, high = mean_interval(values)
    margin = t * values.std(ddof=1) / math.sqrt(n)
    assert (mean - low, high - mean) == pytest.approx((margin, margin), rel=3e-4)
    assert mean == values.mean()
