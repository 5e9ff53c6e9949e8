"""Loading a checkpoint runs none of its code, unless the user allows that."""

import os
import sys
from pathlib import Path

import pytest

from mpsampler import train
from mpsampler.train.saving.saved import saved_env
from tests.train.doubles import Counter
from tests.train.test_command import train as command


class Marker:
    def __reduce__(self):
        return os.makedirs, ("ran", 0o777, True)


def test_a_pickle_in_the_config_waits_for_permission_unless_it_is_replaced(make):
    trainer = make("ES", model={"hidden_sizes": [2]}, evaluation_config={"env_config": {}})
    trainer.config["evaluation_config"]["env_config"]["x"] = Marker()
    trainer._watcher.apply = lambda: None
    path = trainer.save("out")
    with pytest.raises(ValueError, match=r"'Marker'.*allow_pickle=True"):
        train.load_agent(path)
    train.load_agent(path, config={"evaluation_config": {"env_config": {"x": 1}}})
    assert not os.path.exists("ran")
    train.load_agent(path, allow_pickle=True)
    assert os.path.exists("ran")


def test_a_pickle_in_the_learners_state_waits_for_permission(make):
    trainer, other = make("MockParameter"), make("MockParameter")
    trainer.get_state = lambda: {"note": Marker()}
    path = trainer.save("out")
    for load in other.restore, train.load_agent:
        with pytest.raises(ValueError, match="--allow-pickle"):
            load(path)
    assert "--allow-pickle" in command("--restore out --stop-timesteps 10").output
    assert not os.path.exists("ran")
    assert command("--restore out --stop-timesteps 10 --allow-pickle").exit_code == 0
    assert os.path.exists("ran")


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("ES", {"env": "theirs:Counter"}),
        ("ES", {"env": [["theirs:Counter"]]}),
        ("ES", {"env": "theirs:CartPole-v1"}),
        ("script", {"function": "theirs:loop"}),
    ],
)
def test_a_named_module_is_not_imported_without_permission(make, monkeypatch, run, config):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("theirs.py").write_text("from tests.train.doubles import Counter\nloop = print")
    path = make(run, **config).save("out")
    del sys.modules["theirs"]
    assert len(train.describe_checkpoint(path)["imports"]) == 1
    with pytest.raises(ValueError, match=r"'theirs:.*allow_pickle"):
        train.load_agent(path)
    assert "theirs" not in sys.modules
    train.load_agent(path, allow_pickle=True)
    del sys.modules["theirs"]


def test_an_env_that_the_user_gives_or_has_registered_needs_no_permission(make):
    train.register_env("counter", lambda env_config: Counter())
    named, built = make("ES", "counter").save("a"), make("ES", Counter).save("b")
    assert saved_env(named) == ("counter", {})
    assert isinstance(train.load_agent(named).env(), Counter)
    assert isinstance(train.load_agent(built, env=Counter).env(), Counter)
    with pytest.raises(ValueError, match="allow_pickle"):
        saved_env(built)
