"""Mistakes that training must report, and inputs that it must take."""

import os
import signal
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from mpsampler.train import ParameterTrainer, describe_checkpoint, load_agent
from tests.train.test_command import train


class Dial(gymnasium.Env):
    def __init__(self, high=1.0, dtype="float32", value=1):
        self.observation_space = gymnasium.spaces.Box(0, 255, (2,), np.dtype(dtype).type)
        self.action_space = gymnasium.spaces.Box(-high, high, (1,))
        self.seen = np.full(2, value, dtype)

    def reset(self, **_):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("change", "text"), [({"high": 2.0}, "from -2 to 2"), ({"dtype": "uint8"}, "of pixels")]
)
def test_other_bounds_or_scaling_are_refused(make, change, text):
    with pytest.raises(ValueError, match=text):
        load_agent(make("ES", Dial).save("out"), env=Dial, config={"env_config": change})


def test_check_finite_reaches_the_sampler(make):
    with pytest.raises(Exception, match="expects finite"):
        make("ES", Dial, env_config={"value": np.nan}, check_finite=True).train()


def test_a_tuple_is_a_box_observation(make):
    trainer, seen = make("ES"), (0.0, 0.1, 0.0, 0.1)
    assert trainer.compute_action(seen) == trainer.compute_action(np.array(seen))


def test_a_factory_in_the_working_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("own_dial.py").write_text(f"from {__name__} import Dial as make")
    train("--run MockParameter --env own_dial:make --out out --stop-timesteps 1")
    assert load_agent("out", allow_pickle=True).config["env"] == "own_dial:make"


@pytest.mark.parametrize(
    ("run", "config", "text"),
    [
        ("MockFailing", '{"fail_at": 1}', "as asked"),
        ("MockParameter", '{"env_config": {"wind": 1}}', "c.json: Cannot make"),
        ("MockParameter", '{"model": {"hidden_sizes": [1e16]}}', "Out of memory"),
    ],
)
def test_failures_take_one_line(run, config, text):
    Path("c.json").write_text(config)
    result = train(f"--run {run} --out out --config c.json --stop-timesteps 1")
    assert text in result.output.splitlines()[-1]


def test_a_curve_of_the_users_is_kept():
    Path("curve.png").write_text("mine")
    assert train("--run MockParameter --out . --stop-timesteps 1").exit_code == 1
    assert Path("curve.png").read_text() == "mine"


@pytest.mark.parametrize("stop", ["--stop-timesteps 10", "--stop-reward 10"])
def test_a_finished_run_is_left_alone(stop):
    path = train(f"--run MockParameter --out out {stop}").output.splitlines()[-1]
    assert train(f"--restore out --out out {stop}").output == f"{path}\n"


@pytest.mark.parametrize(
    ("handler", "expected"), [(lambda *_: None, (129, 1)), (signal.SIG_IGN, (0, 3))]
)
def test_a_hangup_saves_unless_ignored(monkeypatch, handler, expected):
    monkeypatch.setattr(
        ParameterTrainer, "_reward", lambda *_: os.kill(os.getpid(), signal.SIGHUP) or 0.0
    )
    before = signal.signal(signal.SIGHUP, handler)
    try:
        status = train("--run MockParameter --out out --stop-timesteps 30").exit_code
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (status, describe_checkpoint("out")["training_iteration"]) == expected
