"""The ``script`` trainer."""

import itertools
import sys
import threading
from pathlib import Path

import pytest

from mpsampler.train import describe_checkpoint
from tests.train.test_command import column, train


def count(config, reporter):
    for i in range(reporter.state.get("next", 0), config["n"]):
        reporter.state["next"] = i + 1
        reporter(episode_reward_mean=i * config["lambda"], timesteps_this_iter=5)


def test_each_report_is_an_iteration_and_a_restore_goes_on(make):
    trainer = make("script", None, function=count, n=3, **{"lambda": 2})
    results = [trainer.train()]
    path = trainer.save("out")
    results += [trainer.train() for _ in range(3)]
    keys = "training_iteration", "timesteps_total", "episode_reward_mean", "done"
    rows = [[result[key] for key in keys] for result in results]
    assert rows == [[1, 5, 0, False], [2, 10, 2, False], [3, 15, 4, False], [3, 15, 4, True]]
    with pytest.raises(RuntimeError, match="has ended"):
        trainer.train()
    trainer.restore(path)
    assert [trainer.train()[key] for key in keys[2:3]] == [2]


def test_its_exception_reaches_the_caller(make):
    def fail(config, reporter):
        reporter()
        raise KeyError("mine")

    trainer = make("script", None, function=fail)
    trainer.train()
    with pytest.raises(KeyError, match="mine"):
        trainer.train()


def test_stop_ends_a_function_that_would_go_on(make):
    seen, threads = [], set(threading.enumerate())

    def endless(config, reporter):
        try:
            for i in itertools.count():
                try:
                    seen.append(i)
                    reporter(i=i)
                except Exception:
                    pass
        finally:
            seen.append("ended")

    trainer = make("script", None, function=endless)
    assert [trainer.train()["i"] for _ in range(2)] == [0, 1]
    trainer.stop()
    assert seen == [0, 1, "ended"] and set(threading.enumerate()) <= threads


def test_the_command_runs_it_to_its_end(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_script.py").write_text(f"from {__name__} import count")
    config = '{"function": "own_script:count", "n": 2, "lambda": 3}'
    path = train("--run script --out out --config", config).output.splitlines()[-1]
    assert describe_checkpoint(path)["training_iteration"] == 2
    assert column("episode_reward_mean") == ["0", "3"]
