"""Noticing that an agent has changed, and other guards of a rollout."""

import json
import signal
import sys
from functools import partial
from pathlib import Path

import click
import gymnasium
import numpy as np
import pytest

from mpsampler import MultiAgentBatch, SamplerError
from mpsampler.rollout import commands, load_episodes, running
from mpsampler.rollout.compare import compare_agents
from mpsampler.rollout.summary import RolloutStats
from mpsampler.train import ESTrainer
from tests.failures.helpers import run_python
from tests.rollout.doubles import Walk
from tests.train.doubles import Duel
from tests.train.test_guards import Dial

MODULE = """
import time, types, numpy as np
RNG, STARTED = np.random.default_rng(), time.time()
W = np.load("w.npy")
HELD = {}
del W
def act(seen): return np.zeros(len(seen), int)
"""


@pytest.fixture(autouse=True)
def _forget_module():
    yield
    forget("own_policy", "lab")


def forget(*packages):
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


@pytest.mark.parametrize("held", ["W", "[{'a': W.tolist()}]", "types.SimpleNamespace(w=W, r=RNG)"])
def test_resume_notices_global_weights(roll, held):
    Path("own_policy.py").write_text(MODULE.format(held))

    def run(weight, episodes):
        np.save("w.npy", [weight])
        sys.modules.pop("own_policy", None)
        return roll("own_policy:act", env="CartPole-v1", out="s", episodes=episodes, resume=True)

    run(1, 1)
    assert run(1, 2).episodes == 2
    with pytest.raises(ValueError, match="other weights"):
        run(2, 3)


def check_resume_notices(roll, options):
    """``options(n)`` gives new objects each time, which are alike for the same ``n``."""
    for episodes in 1, 2:
        assert roll(**options(1), out="s", episodes=episodes, resume=True).episodes == episodes
    with pytest.raises(ValueError, match="other weights"):
        roll(**options(0), out="s", episodes=3, resume=True)


@pytest.mark.parametrize(
    "env",
    [
        lambda n: partial(Walk, longest=5 + n),
        lambda n: lambda: Walk(longest=5 + n),
        lambda n: (lambda: Walk(longest=5)) if n else (lambda: Walk(longest=6)),
        lambda n: gymnasium.make("Pendulum-v1", g=5 + n, max_episode_steps=2).spec,
    ],
)
def test_resume_notices_an_envs_arguments(roll, env):
    check_resume_notices(roll, lambda n: {"env": env(n)})


class Constant:
    def __init__(self, action):
        self.action = action

    def get_action(self, observation):
        return self.action, {}


@pytest.mark.parametrize(
    "multiagent",
    [
        lambda n: {"policies": {"fixed": Constant(n)}},
        lambda n: {"policy_mapping_fn": lambda agent: "fixed" if agent == "ab"[n] else "own"},
    ],
)
def test_resume_notices_other_opponents(roll, multiagent):
    policies = {"own": None, "fixed": Constant(0)}
    team = {"policies": policies, "policy_mapping_fn": {"a": "own", "b": "fixed", "c": "own"}}
    ESTrainer({"multiagent": team}, Duel).save("run")
    check_resume_notices(
        partial(roll, "run", env=Duel, allow_pickle=True),
        lambda n: {"config": {"multiagent": multiagent(n)}},
    )


def test_resume_notices_other_sb3_normalisation(roll):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([Walk]))
    PPO("MlpPolicy", env, device="cpu").save("model")

    def options(n):
        env.obs_rms.mean[:] = n
        env.save("scaling.pkl")
        return {"config": {"vec_normalize": "scaling.pkl"}}

    check_resume_notices(partial(roll, "model.zip"), options)


def test_compare_refuses_an_edited_module():
    np.save("w.npy", [1])
    agents, errors = [{"name": "a", "path": "own_policy:act", "env_name": "CartPole-v1"}], []
    for held in "W", "[W]":
        Path("own_policy.py").write_text(MODULE.format(held))
        errors.append(compare_agents(agents, "out", episodes=1, workers=1, video=False)[0]["error"])
    assert errors == [None, "own_policy.py has changed since it was imported. Restart Python."]


TASK = """
import gymnasium
{}
class Paying(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {{}}
    def step(self, action):
        {}
        return 0, physics.PAY, True, False, {{}}
"""


@pytest.mark.parametrize(
    ("env", "imports"),
    [
        ("lab.task:Paying", ("from lab.laws import physics", "")),
        ("lab.task:Paying", ("", "from .laws import physics")),
        ("Paying-v0", ("", "import lab.laws.physics as physics")),
    ],
)
def test_an_edit_to_what_the_env_imports_is_noticed(roll, env, imports, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    spec = gymnasium.envs.registration.EnvSpec("Paying-v0", "lab.task:Paying")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    Path("lab/laws").mkdir(parents=True)
    Path("lab/task.py").write_text(TASK.format(*imports))

    def compare(pay):
        forget("lab")
        Path("lab/laws/physics.py").write_text(f"PAY = {pay}")
        Path("lab/unused.py").write_text(f"RAN = {np.random.default_rng().random()}")
        (row,) = compare_agents("random", "out", env=env, episodes=1, backend="local", video=False)
        return row["mean_return"], row["reused"]

    assert [compare(1), compare(1)] == [(1, False), (1, True)]
    for episodes in 1, 2:
        roll(env=env, episodes=episodes, out="s", resume=True)
    assert compare(250) == (250, False)
    with pytest.raises(ValueError, match=r"other code in the module lab\.laws\.physics"):
        roll(env=env, episodes=3, out="s", resume=True)


def test_a_script_may_be_edited_to_resume_but_not_its_env():
    def run(pay, episodes):
        script = (
            TASK.format(f"PAY = {pay}", "").replace("physics.", "")
            + f"""
from mpsampler.rollout import run_rollout
try:
    run_rollout("random", env=Paying, episodes={episodes}, out="s", resume=True, backend="local")
except ValueError as error:
    assert "other code in the module __main__" in str(error)
"""
        )
        run_python("-c", script)
        return load_episodes("s").rewards.tolist()

    assert [run(1, 1), run(1, 2), run(5, 3)] == [[1], [1, 1], [1, 1]]


def test_compare_runs_again_after_an_upgrade(monkeypatch):
    Path("site/simulator.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend("site")
    options = {"env": "CartPole-v1", "episodes": 1, "backend": "local", "video": False}
    for record, reused in ("old", False), ("old", True), ("new", False):
        Path("site/simulator.dist-info/RECORD").write_text(record)
        assert compare_agents("random", "out", **options)[0]["reused"] == reused


def test_a_store_resumes_after_an_upgrade_that_added_config_keys(roll):
    ESTrainer({}, "CartPole-v1").save("run")
    roll("run", env=None, episodes=1, out="s")
    manifest = json.loads(Path("s/manifest.json").read_text())
    settings = manifest["settings"]
    del settings["code"], settings["config"]["check_finite"], settings["config"]["horizon"]
    Path("s/manifest.json").write_text(json.dumps(manifest))
    assert roll("run", env=None, episodes=2, out="s", resume=True).episodes == 2
    with pytest.raises(ValueError, match=r"config\.horizon null, not 3"):
        roll("run", env=None, episodes=3, out="s", resume=True, config={"horizon": 3})


def test_resume_without_a_store_does_not_skip_the_video(roll):
    Path("keep.gif").touch()
    with pytest.raises(ValueError, match="gif exists"):
        roll(out="s", resume=True, video="keep.gif", episodes=1)


def test_a_video_inside_the_store_can_be_resumed(roll, monkeypatch):
    def film(path, *_, **__):
        path.touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "record_one_episode", film)
    with pytest.raises(KeyboardInterrupt):
        roll(out="s", video="s/a.gif", episodes=1)
    assert roll(out="s", video="s/a.gif", resume=True).episodes == 1


def test_a_hangup_interrupts():
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(click.exceptions.Exit), commands.reporting():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_checkpoints_check_finite_is_obeyed(roll):
    ESTrainer({"env_config": {"value": np.nan}}, Dial).save("run")
    with pytest.raises(SamplerError, match="returned NaN"):
        roll("run", env=Dial, episodes=1)
    with pytest.raises(SamplerError, match="expects finite"):
        roll("run", env=Dial, episodes=1, config={"check_finite": True})


def test_a_bad_env_config_is_named(roll):
    with pytest.raises(ValueError, match="'env_config' must be a dict"):
        roll(config={"env_config": 5})


def test_idle_rewards_count_towards_the_return(roll):
    alone = roll(out="s", episodes=1).mean_return
    part = load_episodes("s")
    game = MultiAgentBatch({"p": part}, [0], part.lengths, [{"idle": 7.0}])
    stats = RolloutStats()
    stats.add(game)
    assert stats.summary(0).mean_return == pytest.approx(alone + 7)
