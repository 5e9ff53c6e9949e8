import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.rollout import describe, load_episodes, run_rollout
from mpsampler.store import EpisodeStore, StoreWriter, salvage
from tests import games
from tests.rollout.doubles import HERE, Sampled, Walk, check_against_env, contents, lean

SAMPLES = Path(__file__).parent / "samples"
LOCAL = {"seed": 0, "backend": "local"}


@dataclasses.dataclass
class Order:
    size: int


class Custom(gym.Space):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def sample(self, mask=None):
        return self.make(int(self.np_random.integers(1000)))

    def contains(self, x):
        return True

    def __eq__(self, other):
        return isinstance(other, Custom)


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr("mpsampler.store.writer._FILE_EPISODES", 3)


def test_episodes_are_found_by_number_while_a_writer_adds_more(small_files):
    with mps.LocalSampler(lean, Walk, n_workers=1) as sampler, StoreWriter("s") as writer:
        writer.add(sampler.obtain_episodes(7, seed=0))
        writer.flush()
        early = EpisodeStore("s")
        assert (len(early), early.n_batches) == (7, 3)
        writer.add(sampler.obtain_episodes(4, seed=0, first=7))
    assert len(list(early)) == 7
    store = EpisodeStore("s")
    check_against_env(Walk(), [store[k] for k in range(10, -1, -1)][::-1], 0)
    assert store[-1].episode_ids.tolist() == [10]
    assert store.env_spec.action_space == spaces.Discrete(3)
    with pytest.raises(IndexError):
        store[11]
    Path("s/episode-000003.npz").unlink()
    with pytest.raises(ValueError, match="episode 3 is missing"):
        list(EpisodeStore("s"))


def test_fragments_are_appended_across_writers(small_files):
    with mps.LocalSampler(lean, Walk, n_workers=2, worker_class=mps.FragmentWorker) as sampler:
        batches = [sampler.obtain_samples(0, 14, None) for _ in range(3)]
    for batch in batches:
        with StoreWriter("s", resume=True) as writer:
            writer.add(batch)
            writer.finish()
    expected, stored = mps.EpisodeBatch.concatenate(*batches), load_episodes("s")
    for name in "observations", "last_observations", "lengths", "start_steps", "step_types":
        np.testing.assert_array_equal(getattr(stored, name), getattr(expected, name))
    with pytest.raises(ValueError, match="no seeds of their own"):
        run_rollout("random", env=Walk, out="s", resume=True, **LOCAL)


def episodes_of(env, n=1, policy=lambda seen: np.zeros(len(seen), int)):
    with mps.LocalSampler(policy, env, n_workers=1) as sampler:
        return sampler.obtain_episodes(n, seed=0)


def test_a_store_with_a_gap_is_refused_and_can_be_salvaged(small_files):
    batch = episodes_of(Walk, 9)
    with StoreWriter("s") as writer:
        writer.add(batch)
    Path("s/episode-000003.npz").unlink()
    before = contents("s")
    for write in lambda w: w.add(batch), StoreWriter.finish, StoreWriter.describe:
        with StoreWriter("s", resume=True) as writer:
            with pytest.raises(ValueError, match=r"episode 3 is missing.*salvage"):
                write(writer)
            assert writer.gaps == [range(3, 6)]
    assert contents("s") == before
    with StoreWriter("rest") as writer:
        for left in salvage("s"):
            writer.add(left)
    assert load_episodes("rest").lengths.tolist() == batch.lengths[[0, 1, 2, 6, 7, 8]].tolist()


def test_a_rollout_makes_only_the_missing_files_again(small_files):
    options = {"env": Walk, "episodes": 11, "out": "s", **LOCAL}
    whole, before = run_rollout("random", **options), contents("s")
    for first in 0, 6:
        Path(f"s/episode-{first:06}.npz").unlink()
    written = Path("s/episode-000003.npz").stat().st_mtime_ns
    assert run_rollout("random", resume=True, **options) == whole
    assert contents("s") == before
    assert Path("s/episode-000003.npz").stat().st_mtime_ns == written


def test_a_store_takes_no_episodes_of_another_env():
    def box(high):
        return episodes_of(lambda: Sampled(spaces.Box(0, high, (2,))))

    run_rollout("random", env=games.simple_spread, episodes=1, out="game", **LOCAL)
    for _ in range(2):  # in a new store, and in one that is continued
        with StoreWriter("s", resume=True) as writer:
            writer.add(box(1))
            with pytest.raises(ValueError, match=r"observes Box\(0.0, 1.0.*have Box\(0.0, 2.0"):
                writer.add(box(2))
    with StoreWriter("s", resume=True) as writer, pytest.raises(ValueError, match="cannot mix"):
        writer.add(load_episodes("game"))
    assert len(EpisodeStore("s")) == 2


def test_a_store_is_continued_only_with_its_own_settings():
    def write(**settings):
        with StoreWriter("s", resume=True) as writer:
            writer.describe(settings=settings)
            writer.add(episodes_of(Walk))

    write(env_config={"size": (1, 2)})
    write(env_config={"size": (1, 2)}, added_by_an_upgrade=1)
    with pytest.raises(ValueError, match=r"env_config\.g null, not 5"):
        write(env_config={"size": (1, 2), "g": 5}, added_by_an_upgrade=1)
    assert len(EpisodeStore("s")) == 2


def test_a_private_store_stays_private(small_files):
    run_rollout("random", env=Walk, episodes=2, out="s", **LOCAL)
    for file in Path("s").iterdir():
        file.chmod(0o600)
    run_rollout("random", env=Walk, episodes=5, out="s", resume=True, **LOCAL)
    assert [file.stat().st_mode & 0o777 for file in Path("s").iterdir()] == [0o600] * 3


def test_recurrent_states_are_kept():
    batch = episodes_of(Walk, 2)
    batch.initial_states, batch.final_states = {"h": np.eye(2)}, {"h": np.eye(2) + 1}
    with StoreWriter("s") as writer:
        writer.add(batch)
    assert load_episodes("s").final_states["h"].tolist() == [[2, 1], [1, 2]]


def test_keys_stay_text():
    info = {"x": 1, "x.npy": 2, "../../k": 3, "X": 4, "a/b": 5, "": 6, "header.json": 7}
    options = {"episodes": 1, "out": "s", "save_info": True, **LOCAL}
    run_rollout("random", env=lambda: Sampled(spaces.Discrete(2), info), **options)
    assert {key: own[0] for key, own in load_episodes("s").env_infos.items()} == info
    with zipfile.ZipFile("s/episode-000000.npz") as archive:
        assert not any(".." in name or name.startswith("/") for name in archive.namelist())


@pytest.mark.parametrize("make", [str, Order])
def test_custom_spaces_are_stored_and_resumed(make):
    def env():
        return Sampled(spaces.Dict(own=Custom(make), box=spaces.Box(0, 1)))

    for out, episodes in ("s", 1), ("s", 3), ("whole", 3):
        run_rollout("random", env=env, episodes=episodes, out=out, resume=True, **LOCAL)
    assert contents("s") == contents("whole")
    assert "CustomSpace(tests.store.test_store.Custom)" in describe("s")["observation_space"]
    if make is Order:
        with pytest.raises(ValueError, match="allow_pickle"):
            load_episodes("s")
    first = EpisodeStore("s", allow_pickle=make is Order)[0]
    seed = json.loads(Path("s/manifest.json").read_text())["seed"]
    with mps.LocalSampler(lambda _: [0], env, n_workers=1) as sampler:
        expected = sampler.obtain_episodes(1, seed=seed)
    assert first.observations["own"].tolist() == expected.observations["own"].tolist()


def test_infos_are_pickled_on_request():
    def env():
        return Sampled(spaces.Discrete(2), {"odd": Order(1)})

    run_rollout("random", env=env, episodes=1, out="s", save_info=True, allow_pickle=True, **LOCAL)
    assert load_episodes("s", allow_pickle=True).env_infos["odd"].tolist() == [Order(1)] * 3


def test_store_of_format_1_resumes():
    shutil.copytree(SAMPLES / "resumable_1", "s")
    options = {"env": f"{HERE}:Walk", "episodes": 5, **LOCAL}
    assert run_rollout("random", out="s", resume=True, **options) == run_rollout(
        "random", out="whole", **options
    )
    check_against_env(Walk(), EpisodeStore("s"), 0)
    assert (load_episodes("s").actions == load_episodes("whole").actions).all()
    assert describe("s")["format_version"] == 2


def test_store_of_format_2_opens():
    store = EpisodeStore(SAMPLES / "store_2")
    check_against_env(Walk(), store, 0)
    assert len(store) == 3
    assert store[0].env_infos["t"].tolist() == list(range(1, store[0].lengths[0] + 1))
