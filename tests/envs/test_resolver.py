"""Every way of naming an env."""

import sys

import gymnasium as gym
import pytest

from mpsampler.envs import resolver
from mpsampler.envs.resolver import make_env, register_env, resolve, with_render_mode
from tests.doubles import CodedEnv, zero_policy

MODULE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Helper: ...
class Pole(CartPoleEnv): ...
"""


@pytest.fixture(autouse=True)
def _nothing_stays_registered(monkeypatch):
    monkeypatch.setattr(resolver, "_creators", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


class Configured(CodedEnv):
    def __init__(self, config):
        super().__init__()
        config.setdefault("seen", []).append(config.vector_index)
        self.config, self.seen = config, config["seen"]
        self.vector_index = config.vector_index


@pytest.mark.parametrize(
    "config", [{}, {"g": 3.0}, {"max_episode_steps": 7}, {"max_episode_steps": -1}]
)
def test_an_id_with_a_config_gives_what_gymnasium_makes(config):
    assert make_env(resolve("Pendulum-v1", config)).spec == gym.make("Pendulum-v1", **config).spec


@pytest.mark.parametrize("name", ["mine", Configured, f"{__name__}:Configured", f"{__name__}:mine"])
def test_each_env_gets_its_own_config(name, make_local):
    register_env("mine", Configured)
    config = {"seen": []}
    for source in name, resolve(name, config):
        sampler = make_local(zero_policy, source, n_envs=2)
        assert sampler.call("seen") == [[0], [1], [0], [1]]
    assert config == {"seen": []}


def test_keywords_and_the_seed_reach_a_factory():
    def make(seed, longest=9):
        env = CodedEnv(longest=longest)
        env.given = seed
        return env

    env = make_env(resolve(make, {"longest": 4}), seed=5)
    assert (env.given, env.longest) == (5, 4)
    assert make_env(resolve(make, {"seed": 1}), seed=5).given == 1


def test_an_env_that_exists_is_copied_and_takes_no_config():
    env = CodedEnv(longest=3)
    copied = make_env(resolve(env, {}))
    assert copied is not env and copied.longest == 3
    with pytest.raises(ValueError, match="env_config cannot change the CodedEnv"):
        resolve(env, {"longest": 4})


def test_render_mode_is_set_where_it_can_be():
    rendering = [
        with_render_mode(resolve(env, {}), "ansi") for env in ("Taxi", Configured, CodedEnv)
    ]
    taxi, configured, plain = map(make_env, rendering)
    assert (taxi.render_mode, configured.config["render_mode"]) == ("ansi", "ansi")
    assert plain.render_mode is None


@pytest.mark.parametrize("path", ["own/poles.py", "./own/poles.py:Pole", "own/poles:Pole"])
def test_a_path_gets_the_spelling_that_works(path, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/poles.py").write_text(MODULE)
    with pytest.raises(ValueError, match=r"Write own\.poles:Pole\.$"):
        resolve(path)
    assert type(make_env("own.poles:Pole")).__name__ == "Pole"


def test_a_path_that_cannot_be_imported_from_here(tmp_path):
    (tmp_path / "my envs").mkdir()
    for name in "poles.py", "my-poles.py":
        (tmp_path / "my envs" / name).write_text(MODULE)
    with pytest.raises(ValueError, match=r"Write poles:Pole, with PYTHONPATH='/.*/my envs'\."):
        resolve("my envs/poles.py")
    with pytest.raises(ValueError, match="Rename the file"):
        resolve("my envs/my-poles.py")


def test_a_creator_knows_where_its_env_is(make_local):
    sampler = make_local(zero_policy, Configured, n_envs=2)
    places = [(config.worker_index, config.vector_index) for config in sampler.call("config")]
    assert places == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert make_env(Configured).config.worker_index == 0
