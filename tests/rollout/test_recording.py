"""Saved states, frames and activations; literal resets; and runs without a limit."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from mpsampler.cli import main
from mpsampler.rollout import describe, iter_episodes, list_episodes, load_episodes
from tests import games
from tests.rollout.doubles import HERE, Walk, check_against_env, cli, in_a_process, seed_of


class Placed(Walk):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = options["length"]
        return self.observe(), {}


def test_states_and_frames_belong_to_their_observations(roll):
    plain = roll(steps=13)
    assert roll(steps=13, out="store", save_state="t", save_frames=True) == plain
    batch = load_episodes("store")
    assert batch.env_infos.keys() == {"state", "frame"}
    assert (batch.env_infos["state"] == batch.observations[:, 0]).all()
    assert (batch.env_infos["frame"][:, 0, 0, 0] == 20 * batch.observations[:, 0]).all()
    assert Path("store/episode-000000.npz").stat().st_size < batch.env_infos["frame"].nbytes / 10
    with pytest.raises(ValueError, match="save_frames true, not null"):
        roll(steps=20, out="store", save_state="t", resume=True)


def test_each_player_of_a_game_gets_the_state_before_its_move(roll):
    def marks(env):
        return np.count_nonzero(env.unwrapped.board.squares)

    roll(env=games.tictactoe, episodes=2, out="store", save_state=marks)
    for part in load_episodes("store").values():
        assert (part.env_infos["state"] == part.env_infos["env_step"]).all()


def test_activations_are_the_layers_outputs(roll):
    import torch

    from tests.rollout.compare.networks import Noisy

    agent = f"{Noisy.__module__}:Noisy"
    roll(agent, env="Pendulum-v1", steps=5, out="store", save_activations=True)
    batch = load_episodes("store")
    expected = Noisy().hidden(torch.tensor(batch.observations)).detach()
    np.testing.assert_allclose(batch.agent_infos["activations/hidden"], expected, atol=1e-5)
    with pytest.raises(ValueError, match="random has none"):
        roll(out="other", save_activations=True)


def test_one_episode_is_replayed_from_its_listed_seed(roll):
    roll(episodes=6, out="store")
    rows = json.loads(cli("inspect", "store", "--episodes", "--json").stdout)
    assert [row["reset_seed"] for row in rows] == [seed_of(0, k) for k in range(6)]
    seeds = f"{rows[4]['reset_seed']},{rows[1]['reset_seed']}"
    options = "--env", f"{HERE}:Walk", "--backend", "local", "--reset-seeds", seeds
    assert cli("rollout", "random", *options, "--out", "again").exit_code == 0
    stored = list(iter_episodes("store"))
    for index, again in zip((4, 1), iter_episodes("again"), strict=True):
        np.testing.assert_array_equal(again.observations, stored[index].observations)
        np.testing.assert_array_equal(again.actions, stored[index].actions)
    assert list(list_episodes("again")) == [rows[4] | {"episode": 0}, rows[1] | {"episode": 1}]


def test_a_seed_gives_its_episode_each_time_that_it_is_listed(roll):
    roll(env="Pendulum-v1", episodes=7, reset_seeds=[4, 4, 5, 4, 5, 5, 4], out="s")
    played = [episode.actions.tobytes() for episode in iter_episodes("s")]
    assert [played.index(own) for own in played] == [0, 0, 2, 0, 2, 2, 0]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [('{"length": 4}', [4, 4, 4]), ('[{"length": 1}, {"length": 5}, {"length": 2}]', [1, 5, 2])],
)
def test_reset_options_reach_the_env(options, lengths):
    run = "--env", f"{__name__}:Placed", "--backend", "local", "--episodes", 3, "--out", "store"
    assert cli("rollout", "random", *run, "--reset-options", options).exit_code == 0
    assert load_episodes("store").lengths.tolist() == lengths


@pytest.mark.slow
def test_zero_steps_runs_until_it_is_stopped():
    run = "rollout", "random", "--env", f"{HERE}:Signalling", "--seed", 0, "--backend", "local"
    long = '{"env_config": {"shortest": 3000, "longest": 3000}}'
    result = in_a_process(*run, "--config", long, "--steps", 0, "--out", "store", SIGNAL="SIGINT")
    assert result.returncode == 130
    assert "Mean return" in result.stderr
    assert describe("store")["steps"] > 10_000
    check_against_env(Walk(3000, 3000), iter_episodes("store"), 0)


def test_version_and_examples():
    assert cli("--version").stdout == f"mpsampler {version('mpsampler')}\n"
    for command in main.list_commands(None):
        assert f"  mpsampler {command} " in cli(command, "--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize("env", [["FrozenLake-v1", "--monitor"], ["HalfCheetah-v5"]])
def test_simulators_print_nothing(monkeypatch, env):
    for name in "DISPLAY", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER", "PYGAME_HIDE_SUPPORT_PROMPT":
        monkeypatch.delenv(name, raising=False)
    run = "--env", *env, "--episodes", 1, "--workers", 1, "--json"
    result = in_a_process("rollout", "random", *run)
    assert (result.stderr, json.loads(result.stdout)["episodes"]) == ("", 1)
    assert not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.slow
def test_sb3_contrib_model_is_refused_by_name(roll):
    from sb3_contrib import ARS

    ARS("MlpPolicy", "Pendulum-v1", seed=0).save("model")
    with pytest.raises(ValueError, match=r"sb3_contrib\.ars\.policies, cannot be played"):
        roll("model.zip", env="Pendulum-v1", episodes=1)
