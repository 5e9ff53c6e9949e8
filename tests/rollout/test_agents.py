import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from mpsampler.rollout import describe, iter_episodes, load_episodes
from mpsampler.train import ESTrainer
from tests import games
from tests.rollout.doubles import HERE, Walk, check_against_env, cli

FILTERED = {"observation_filter": "MeanStdFilter", "population_size": 2, "seed": 0}


def test_checkpoint_acts_as_its_trainer_and_stores_raw_observations(roll):
    with ESTrainer({**FILTERED, "horizon": 20}, "Pendulum-v1") as trainer:
        trainer.train()
        path = trainer.save("run")
        roll(path, env=None, run="es", episodes=2, out="store", backend="multiprocessing")
        batch = load_episodes("store")
        expected = [trainer.compute_action(observation) for observation in batch.observations]
        np.testing.assert_allclose(batch.actions, expected, atol=1e-6)
        check_against_env(gym.make("Pendulum-v1", max_episode_steps=20), iter_episodes("store"), 0)

        roll(path, env=None, episodes=2, out="noisy", explore=True, config={"horizon": 5})
        assert load_episodes("noisy").lengths.tolist() == [5, 5]
        assert load_episodes("noisy").actions[0] != batch.actions[0]
        assert describe(path)["algorithm"] == describe("store")["algorithm"] == "ES"
        trainer.train()
        trainer.save("run")
    with pytest.raises(ValueError, match="other weights"):
        roll("run", env=None, episodes=3, out="store", resume=True)
    assert roll(path, env=None, episodes=3, out="store", resume=True).episodes == 3
    with pytest.raises(ValueError, match="trained by ES, not DQN"):
        roll(path, env=None, run="DQN")
    with pytest.raises(ValueError, match=r"Cannot load .*observations"):
        roll(path, env="CartPole-v1")


def test_multi_agent_checkpoint_applies_its_filter(roll):
    with ESTrainer(FILTERED, games.simple_spread) as trainer:
        trainer.train()
        roll(trainer.save("run"), env=None, allow_pickle=True, episodes=2, out="store")
        for policy_id, batch in load_episodes("store").items():
            expected = [trainer.compute_action(o, policy_id=policy_id) for o in batch.observations]
            assert batch.actions.tolist() == expected


@pytest.mark.slow
def test_sb3_zip_acts_as_its_model(roll):
    import stable_baselines3

    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    model.save("model")
    roll("model", env="CartPole-v1", run="PPO", episodes=2, out="store")
    batch = load_episodes("store")
    assert (batch.actions == model.predict(batch.observations, deterministic=True)[0]).all()
    assert describe("model.zip")["observation_shape"] == [4]
    with pytest.raises(ValueError, match=r"(?s)observes Box.*\(4,\).*env gives Box.*\(3,\)"):
        roll("model.zip", env="Pendulum-v1")
    with pytest.raises(ValueError, match="which SAC does not train"):
        roll("model.zip", env="CartPole-v1", run="SAC")


def test_callable_in_the_working_directory_may_build_the_policy():
    Path("my_agents.py").write_text(
        "def make(action_space, explore):\n"
        "    print('chatter')\n"
        "    return lambda observations: [action_space.n - 1 - explore] * len(observations)\n"
    )
    options = "--env", f"{HERE}:Walk", "--backend", "local", "--episodes", 3, "--explore"
    result = cli("rollout", "my_agents:make", *options, "--no-render", "--out", "store", "--json")
    summary, batch = json.loads(result.stdout), load_episodes("store")
    assert set(batch.actions) == {1}
    assert summary["mean_return"] == pytest.approx(batch.returns().mean())
    check_against_env(Walk(), iter_episodes("store"), summary["seed"])
    assert json.loads(cli("inspect", "store", "--json").stdout).items() >= summary.items()
    assert "episode store" in cli("inspect", "store").stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rollout absent", "absent: there is no such file"),
        ("rollout broken.zip", "broken.zip: it is damaged"),
        ("rollout checkpoint_000001", "is damaged"),
        ("rollout random", "which env"),
        ("rollout random --env Nope-v0", "Nope"),
        ("rollout nowhere:act --env CartPole-v1", "No module named 'nowhere'"),
        (f"rollout {HERE}:crash --env CartPole-v1 --backend local", "no luck"),
        (f"rollout {HERE}:lean --env Pendulum-v1 --backend local", "action has shape"),
        (f"rollout {HERE}:lean --env CartPole-v1 --explore", "cannot be told to explore"),
        ("rollout random --env CartPole-v1 --config {bad", "not valid JSON"),
        ('rollout random --env CartPole-v1 --config {"lr":1}', "no key 'lr'"),
        ("rollout random --steps -1", "steps must be at least 0"),
        ("rollout model.onnx", "it is an ONNX model"),
        ("rollout random --reset-seeds 1,2 --episodes 3", "listed for only 2"),
        ("rollout random --reset-options [1]", "must be a dict"),
        ("rollout random --reset-options {", "--reset-options is not valid JSON"),
        ("rollout random --save-frames", "--save-frames needs --out"),
        ("rollout random --env CartPole-v1 --backend local --out s --save-state no", "'no'"),
        ("rollout random --env maze.py", "Write maze:Maze"),
        ("rollout random --seed -1", "seed must be at least 0"),
        ("rollout random --track-progress", "needs --out"),
        ("rollout random --out a.pkl --resume", "needs a store"),
        ("rollout random --min-frames 5", "needs --video"),
        ("rollout random --video a.avi", ".mp4 or .gif"),
        ("rollout random --monitor --overlay speed", "not 'speed'"),
        ("rollout random --render --workers 2", "one local worker"),
        ("inspect absent", "no file or folder absent"),
        ("inspect broken.zip", "damaged"),
        ("inspect .", "damaged"),
    ],
)
def test_bad_input_gets_one_line(command, cause, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    Path("model.onnx").touch()
    Path("maze.py").write_text("class Maze(gymnasium.Env): ...")
    Path("broken.zip").write_bytes(b"PK")
    Path("checkpoint_000001").mkdir()
    result = cli(*command.split())
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert cause in line


def three_carts():
    return gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")


def test_vector_env_and_its_checkpoint_are_run(roll):
    ESTrainer({"population_size": 2}, three_carts).save("run")
    for agent, env in ("random", three_carts), ("run", None):
        summary = roll(agent, env=env, steps=600, allow_pickle=True, out="store", overwrite=True)
        batch = load_episodes("store")
        assert summary.steps == len(batch.observations) == 600
        assert (batch.terminations | batch.truncations).sum() == summary.episodes > 0
        assert batch.env_spec.max_episode_length == 500


def test_each_env_of_a_list_has_a_worker(roll):
    roll(env=[lambda: Walk(2, 2), lambda: Walk(5, 5)], episodes=6, out="store")
    assert sorted(load_episodes("store").lengths) == [2, 2, 2, 5, 5, 5]


@pytest.mark.parametrize(
    "command",
    ["rollout run --backend local", "compare run random --backend local --no-video"],
)
def test_a_checkpoints_code_runs_only_if_allowed(command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("received.py").write_text(f"from {HERE} import Walk\nopen('ran', 'w').close()\n")
    ESTrainer({}, "received:Walk").save("run")
    Path("ran").unlink()
    del sys.modules["received"]
    refused = cli(*command.split(), "--episodes", 1)
    assert (refused.exit_code, Path("ran").exists()) == (1, False)
    assert cli(*command.split(), "--episodes", 1, "--allow-pickle").exit_code == 0
    assert Path("ran").exists()
    del sys.modules["received"]
