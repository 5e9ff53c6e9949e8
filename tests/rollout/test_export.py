import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces

from mpsampler.data.nest import take
from mpsampler.integrations.minari import open_dataset
from mpsampler.rollout import export_minari
from tests.rollout.doubles import HERE, Sampled, Swarm, cli, same


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    return tmp_path / "datasets"


@pytest.mark.parametrize("horizon", [None, 8])
def test_dataset_replays_in_the_env_that_minari_recovers(roll, horizon):
    roll(env="CartPole-v1", steps=70, out="store", config={"horizon": horizon})
    assert cli("export", "store", "--minari", "me/pole-v0").exit_code == 0
    dataset = minari.load_dataset("me/pole-v0")
    assert list(minari.list_local_datasets()) == ["me/pole-v0"]
    assert dataset.total_steps == 70
    env = dataset.recover_environment()
    assert env.observation_space == dataset.observation_space
    assert env.spec.id == gym.spec("CartPole-v1").id
    notes = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
    for episode, note in zip(dataset, notes, strict=True):
        assert same(episode.observations[0], env.reset(seed=note["seed"])[0])
        for t, action in enumerate(episode.actions):
            observation, *outcome, _ = env.step(action)
            assert same(episode.observations[t + 1], observation)
            assert outcome == [episode.rewards[t], episode.terminations[t], episode.truncations[t]]
    assert "exists" in cli("export", "store", "--minari", "me/pole-v0").stderr
    assert "not a Minari id" in cli("export", "store", "--minari", "../pole").stderr


def test_images_text_and_infos_are_not_changed(roll):
    space = spaces.Dict(image=spaces.Box(0, 255, (64, 64, 3), np.uint8), word=spaces.Text(4))
    info = {"deep": {"x": np.nan}, "name": "é"}
    roll(env=lambda: Sampled(space, info), episodes=1, out="store", save_info=True)
    dataset = export_minari("store", "pictures-v0")
    env, episode = Sampled(space), dataset[0]
    seed = next(iter(dataset.storage.get_episode_metadata([0])))["seed"]
    seen = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(3))]
    assert same([take(episode.observations, t) for t in range(4)], seen)
    assert episode.infos["name"].tolist() == [b"", *["é".encode()] * 3]
    assert episode.infos["_name"].tolist() == [False, True, True, True]
    assert np.isnan(episode.infos["deep"]["x"][1:]).all()


def test_agent_infos_and_old_files_are_exported(roll):
    config = {"horizon": 2}
    roll(f"{HERE}:Counter", episodes=1, out="store", config=config)
    roll(f"{HERE}:Counter", episodes=1, out="old.pkl", config=config)
    new, old = export_minari("store", "a-v0"), export_minari("old.pkl", "b-v0", allow_pickle=True)
    assert new[0].infos["agent_infos"]["value"].tolist() == [0.5, 1.0]
    assert same(new[0].observations, old[0].observations)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Swarm, "single agent"),
        (lambda: Sampled(spaces.Sequence(spaces.Discrete(2))), "spaces.*Sequence"),
        (lambda: Sampled(spaces.Discrete(2), {"mixed": [1, "a"]}), "infos/mixed"),
    ],
)
def test_what_minari_cannot_hold_is_refused_and_leaves_nothing(roll, root, env, message):
    roll(env=env, episodes=1, out="store", save_info=True)
    with pytest.raises(ValueError, match=message):
        export_minari("store", "me/no-v0")
    assert not list(root.iterdir())


def test_a_dataset_without_spaces_makes_only_a_registered_env(roll, root):
    roll(env="CartPole-v1", episodes=1, out="store")
    export_minari("store", "pole-v0")
    file = root / "pole-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    assert open_dataset("pole-v0").action_space == spaces.Discrete(2)
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "os:mkdir", "kwargs": {"path": "ran"}}
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    with pytest.raises(ValueError, match="would run 'os:mkdir'"):
        open_dataset(root / "pole-v0")
    assert not (root.parent / "ran").exists()
