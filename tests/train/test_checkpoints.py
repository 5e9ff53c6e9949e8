"""Saving, restoring and loading."""

import collections
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation

from mpsampler import train
from mpsampler.envs import resolver
from mpsampler.integrations.torch import record_activations
from mpsampler.store.files import locked
from mpsampler.train.registry import algorithms
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.saved import load_trainer
from tests.train.doubles import Counter, Spaces, comparable, flat_weights
from tests.train.test_guards import Dial

SAMPLES = Path(__file__).parent / "samples"


def test_restore_brings_back_everything_without_unpickling(make, run, monkeypatch):
    config = {"observation_filter": "MeanStdFilter", "callbacks": {"on_train_result": lambda _: 0}}
    trainer, restored = make(run, **config), make(run, **config)
    steps = trainer.train()["timesteps_total"]
    path = trainer.save("out")
    with monkeypatch.context() as patch:
        for name in "load", "loads", "Unpickler":
            patch.setattr(pickle, name, None)
        restored.restore(path)
        agent = train.load_agent("out")
    assert (flat_weights(restored) == flat_weights(trainer)).all()
    np.testing.assert_equal(restored.get_state(), trainer.get_state())
    assert restored.get_state()["optimisers"]["default"]["square"].any()
    assert agent.observation_filter.count == steps and agent.algorithm == run
    observations = np.random.default_rng(0).normal(0, 0.1, (30, 4)).astype(np.float32)
    actions, infos = pickle.loads(pickle.dumps(agent.policy)).get_actions(
        agent.observation_filter(observations)
    )
    assert actions.tolist() == [trainer.compute_action(row) for row in observations]
    assert list(infos) == ([] if run == "ES" else ["value"])

    trainer.restore(path)
    result = restored.train()
    assert comparable(result) == comparable(trainer.train())
    assert result["training_iteration"] == 2
    assert result["timesteps_total"] == steps + result["timesteps_this_iter"]
    assert train.load_agent(restored.save("out")).observation_filter.count > steps


def test_loaded_agent_runs_in_a_sampler_with_its_layers_recorded(make, make_local):
    agent = train.load_agent(make("PPO", horizon=6).save("out"))
    policy = record_activations(agent.policy, ["network.body.1"])
    batch = make_local(policy, agent.env, max_episode_length=agent.horizon).obtain_episodes(2)
    assert batch.agent_infos["activations/network.body.1"].shape == (12, 64)


def test_own_parts_are_listed_and_come_back_in_a_process_that_lacks_them(make):
    train.register_env("counter", lambda env_config: Counter(env_config["lengths"]))
    env_config = {"lengths": (3,), "$": {1: float("inf")}}
    make("ES", "counter", env_config=env_config).save("out")
    resolver._creators.clear()
    summary = json.loads(json.dumps(train.describe_checkpoint("out"), allow_nan=False))
    assert summary["env"] == "counter" and summary["pickled"][0].endswith("<lambda>")
    agent = train.load_agent("out", allow_pickle=True)
    assert agent.env().lengths == (3,) and agent.config["env_config"] == env_config
    changes = {"env_config": {"lengths": [5]}}
    assert train.load_agent("out", config=changes, allow_pickle=True).env().lengths == [5]


def test_pickled_state_of_a_learner_is_listed(make):
    trainer = make("ES")
    trainer.get_state = lambda: {"seen": [{1, 2}, range(2)]}
    assert train.describe_checkpoint(trainer.save("out"))["pickled"] == ["range"]


def test_saving_twice_replaces_nothing_and_the_latest_is_found(make):
    trainer = make("MockParameter")
    paths = [trainer.save("out") for _ in range(11)]
    assert len(set(paths)) == 11
    assert os.path.samefile(train.describe_checkpoint("out")["path"], paths[-1])
    assert train.is_checkpoint(paths[0]) and not train.is_checkpoint(".")


KILLED_WHILE_SAVING = """
import os, signal
from mpsampler.train import ParameterTrainer
trainer = ParameterTrainer()
trainer.train()
trainer.save("out")
trainer.train()
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
trainer.save("out")
"""


def test_kill_during_a_save_leaves_the_previous_checkpoint(make):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING]).returncode == -signal.SIGKILL
    trainer = make("MockParameter")
    trainer.restore("out")
    assert trainer.iteration == 1 and len(os.listdir("out")) == 2
    Path("out/.partial_old/arrays.npz").mkdir(parents=True)
    Path("out/.partial_live/arrays.npz").mkdir(parents=True)
    with locked(Path("out/.partial_live"), "busy"):
        trainer.save("out")
    assert [name for name in os.listdir("out") if name.startswith(".")] == [".partial_live"]


def test_what_cannot_be_pickled_is_named_when_it_is_saved(make, caplog):
    trainer = make("ES")
    trainer.get_state = lambda: {"source": (x for x in ())}
    trainer.save("out")
    assert "cannot hold <generator" in caplog.text


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda p: os.truncate(p / "arrays.npz", 300), "damaged: its files do not match"),
        (lambda p: os.truncate(p / "checkpoint.json", 300), "damaged"),
        (lambda p: (p / "checkpoint.json").write_text("[]"), "damaged"),
        (lambda p: (p / "checkpoint.json").unlink(), "checkpoint.json: No such file"),
        (lambda p: edit(p / "checkpoint.json", b"tanh", b"relu"), "damaged"),
        (lambda p: edit(p / "checkpoint.json", b'version": ', b'version": 9'), "Upgrade"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damage_is_named(make, harm, message):
    path = Path(make("ES").save("out"))
    harm(path)
    for use in train.load_agent, train.describe_checkpoint, make("ES").restore:
        with pytest.raises(ValueError, match=rf"\A.*checkpoint_000000.*{message}.*\Z"):
            use(path)


@pytest.mark.parametrize(
    ("run", "config", "message"),
    [
        ("PPO", {}, "algorithm ES"),
        ("ES", {"env": "Acrobot-v1"}, r"observations Box\(4,\).*Box\(6,\)"),
        ("ES", {"model": {"hidden_sizes": [5]}}, r"'w0' is \(4, 32\)"),
        ("ES", {"model": {"activation": "relu"}}, "activation tanh"),
        ("ES", {"observation_filter": "MeanStdFilter"}, "observation_filter"),
    ],
)
def test_mismatch_is_named_and_changes_nothing(make, run, config, message):
    path, trainer = make("ES", seed=1).save("out"), make(run, **config)
    before = flat_weights(trainer)
    with pytest.raises(ValueError, match=f"does not fit: .*{message}"):
        trainer.restore(path)
    assert (flat_weights(trainer) == before).all()


def test_samples_of_format_1_open(make, run):
    path = SAMPLES / f"checkpoint_v1_{run}"
    summary = train.describe_checkpoint(path)
    assert (summary["format_version"], summary["algorithm"], summary["pickled"]) == (1, run, [])
    trainer = make(run, model={"hidden_sizes": [4]}, observation_filter="MeanStdFilter")
    trainer.restore(path)
    np.testing.assert_equal(trainer.get_weights(), checkpoints.read(path)[1]["weights"])
    assert trainer.train()["training_iteration"] == 2


def test_sample_of_format_2_opens():
    trainer = load_trainer(SAMPLES / "checkpoint_v2_PPO")
    with trainer:
        saved = checkpoints.read(SAMPLES / "checkpoint_v2_PPO")[1]
        assert (saved["format_version"], trainer.config["action_space"].n) == (2, 2)
        np.testing.assert_equal(dict(trainer.get_weights()), saved["weights"])
        np.testing.assert_equal(trainer.get_state(), saved["learner"])
        assert trainer.train()["training_iteration"] == 2


@pytest.mark.parametrize(("version", "reward_scale"), [(2, 1), (3, 100)])
def test_samples_with_stacked_frames_in_replay_resume(make, version, reward_scale):
    """Each holds one episode of 8 steps that paid 100. A pixel is 50 * its channel + its time."""
    path, space = SAMPLES / f"checkpoint_v{version}_DQN", spaces.Box(0, 255, (4, 5, 5, 3), np.uint8)
    env_config = {"observations": space, "actions": spaces.Discrete(2)}
    trainer = make("DQN", Spaces, env_config=env_config, model={"hidden_sizes": [1]}, n_step=1)
    trainer.restore(path)
    assert train.describe_checkpoint(path)["format_version"] == version
    assert trainer.train()["training_iteration"] == 2
    step, frame, _, _, channel = np.indices((8, *space.shape))
    transitions = trainer._learners["default"].replay.transitions()
    np.testing.assert_array_equal(transitions.observations[:8], 50 * channel + step + frame)
    assert (
        transitions.rewards[:8] == 100
    ).all() and trainer.get_policy().value_scale == reward_scale


def test_exported_sample_of_format_1_is_what_export_still_writes(make):
    trainer = make("ES", model={"hidden_sizes": [4]}, observation_filter="MeanStdFilter")
    trainer.restore(SAMPLES / "checkpoint_v1_ES")
    with np.load(trainer.export_model(".")) as new, np.load(SAMPLES / "model_v1.npz") as old:
        np.testing.assert_equal(dict(new), dict(old))


class Settings(dict):
    pass


def test_a_subclass_of_dict_needs_no_permission_where_it_is_defined(make, monkeypatch):
    train.register_env("counter", lambda env_config: Counter())
    path = make("ES", "counter", env_config={"a": Settings(b=Settings(c=1))}).save("out")
    found = train.load_agent(path).config["env_config"]["a"]
    assert (type(found), type(found["b"]), found) == (Settings, Settings, {"b": {"c": 1}})
    monkeypatch.setitem(globals(), "Settings", collections.defaultdict)
    with pytest.raises(ValueError, match=r"'Settings'.*allow_pickle"):
        train.load_agent(path)


def test_a_run_on_a_reader_does_not_go_on_with_its_env(make):
    path = make("PPO", input=lambda ioctx: train.InputReader()).save("out")
    with pytest.raises(ValueError, match="without its 'input'"):
        load_trainer(path)
    assert train.load_agent(path).algorithm == "PPO"


def test_env_config_comes_back_with_its_types(make):
    plain = {"a": np.float32(0.1), "b": {1, 2}, "c": b"x", "d": [spaces.Discrete(3, start=1)]}
    own = {"e": Settings(pay=7, cost=1), "f": collections.defaultdict(int), "g": Path("x")}
    train.register_env("counter", lambda env_config: Counter())
    for given, allow_pickle in (plain, False), (own, True):
        path = make("ES", "counter", env_config=given).save("out")
        found = train.load_agent(path, allow_pickle=allow_pickle).config["env_config"]
        assert found == given and list(map(type, found.values())) == list(map(type, given.values()))
    changes = {"env_config": {"e": {"cost": 2}}}
    found = train.load_agent(path, config=changes, allow_pickle=True).config["env_config"]["e"]
    assert type(found) is Settings and found == {"pay": 7, "cost": 2}


@pytest.mark.parametrize("run", [name for name in algorithms() if name not in ("script", "BC")])
def test_a_built_in_trainer_on_a_registered_env_pickles_nothing(make, run):
    trainer = make(run, "Pendulum-v1" if run == "SAC" else "CartPole-v1")
    summary = train.describe_checkpoint(trainer.save("out"))
    assert summary["pickled"] == summary["imports"] == []


def test_sample_of_format_4_opens(make):
    """Its env had seen 0.5 and then ten ones, under NormalizeObservation."""
    path = SAMPLES / "checkpoint_v4_ES"
    summary = train.describe_checkpoint(path)
    assert (summary["format_version"], summary["pickled"]) == (4, ["Fraction"])
    train.register_env("sample", lambda env_config: NormalizeObservation(Dial()))
    agent = train.load_agent(path, allow_pickle=True)
    assert agent.config["env_config"] == {"a": np.float32(0.5), "b": {1}, "c": Fraction(1, 3)}
    assert agent.env().obs_rms.mean == pytest.approx([10.5 / 11] * 2, abs=1e-3)
