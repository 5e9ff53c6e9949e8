"""Ids and global defaults follow the caller into its workers, which end as it would."""

import atexit
import sys
import threading
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests.doubles import CodedEnv, contents, zero_policy
from tests.failures.helpers import run_python

PACKAGE = """
import gymnasium as gym
from tests.doubles import CodedEnv

class Env(CodedEnv):
    def __init__(self, length, lock=None):
        super().__init__(length, length)

gym.register("{name}/Text-v0", "{name}:Env", kwargs={{"length": 2}})
gym.register("{name}/Class-v0", Env, kwargs={{"length": 3}})
gym.register("{name}/Lock-v0", Env, kwargs={{"length": 4, "lock": __import__("threading").Lock()}})
"""


@pytest.fixture(autouse=True)
def _registry():
    before = dict(gym.registry)
    yield
    for env_id in [env_id for env_id in gym.registry if env_id.startswith("mine")]:
        del gym.registry[env_id]
    gym.registry.update(before)


def lengths(sampler, env_ids):
    """The episode length of each id's env, which a factory makes."""
    factories = [[lambda env_id=env_id: gym.make(env_id) for env_id in env_ids]]
    return sampler.obtain_samples(0, 1, None, factories).lengths.tolist()


def test_ids_registered_by_packages_and_after_construction(make_any, monkeypatch, tmp_path):
    sampler = make_any(zero_policy, CodedEnv, n_workers=1, n_envs=5)
    Path("mine.py").write_text(PACKAGE.format(name="mine"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    __import__("mine")
    monkeypatch.setitem(sys.modules, "mine", sys.modules["mine"])
    gym.spec("mine/Text-v0").kwargs["length"] = 6  # which importing it again must not undo
    gym.register("mine/Lambda-v0", lambda: CodedEnv(9, 9), max_episode_steps=5)
    gym.register("mine/Unused-v0", lambda lock: CodedEnv(), kwargs={"lock": threading.Lock()})
    names = ["Text", "Class", "Lambda", "Text", "Class"]
    assert lengths(sampler, [f"mine/{name}-v0" for name in names]) == [6, 3, 5, 6, 3]


def test_id_that_cannot_be_sent_is_named_or_inherited(make_processes):
    lock = threading.Lock()
    with warnings.catch_warnings(action="ignore"):
        gym.register("CartPole-v1", lambda: lock and CodedEnv(4, 4))
    with pytest.raises(mps.WorkerError, match=r"'CartPole-v1' is registered with.*lock"):
        make_processes(zero_policy, lambda: gym.make("CartPole-v1"), n_workers=1)
    forked = make_processes(zero_policy, lambda: gym.make("CartPole-v1"), start_method="fork")
    assert forked.obtain_episodes(2).lengths.tolist() == [4, 4]


def test_ids_of_a_script_of_a_file_and_of_pettingzoo():
    Path("elsewhere").mkdir()
    Path("elsewhere/file.py").write_text(PACKAGE.format(name="by_file"))
    Path("heavy.py").write_text(PACKAGE.format(name="heavy"))
    script = """
import importlib.util, sys
import gymnasium as gym, pettingzoo, mpsampler as mps
import heavy
from tests.doubles import CodedEnv, zero_policy

spec = importlib.util.spec_from_file_location("by_file", "elsewhere/file.py")
spec.loader.exec_module(sys.modules.setdefault("by_file", importlib.util.module_from_spec(spec)))

class Mine(CodedEnv):
    def __init__(self):
        super().__init__(7, 7)

    def look(self):
        unused = {"heavy", "pettingzoo", "torch", "jax"} & set(sys.modules)
        import pettingzoo
        locked = gym.spec("heavy/Lock-v0").kwargs["length"]
        return unused, pettingzoo.spec("aec", "game-v0").entry_point(), locked

gym.register("Mine-v0", "__main__:Mine")
gym.register("Mine-v1", "__main__:Mine", max_episode_steps=1)
del gym.registry["CartPole-v1"]
pettingzoo.register("aec", "game-v0", lambda: "a game")
with mps.MultiprocessingSampler(zero_policy, "Mine-v0", n_workers=1) as sampler:
    print(sampler.obtain_episodes(1).lengths, sampler.call("look"))
    for env_id in "Mine-v1", "by_file/Text-v0", "by_file/Class-v0":
        print(sampler.obtain_samples(0, 1, None, lambda: gym.make(env_id)).lengths)
    sampler.obtain_samples(0, 1, None, lambda: gym.make("CartPole"))
    print(sampler.call("spec")[0].id)
"""
    done = run_python("-Werror:.*Overriding", "-c", script)
    assert done.stdout == "[7] [(set(), 'a game', 4)]\n[1]\n[2]\n[3]\nCartPole-v0\n"
    assert "Overriding" not in done.stderr


def test_numpys_defaults_give_the_same_bytes(make_any, make_local):
    class Policy:
        def get_actions(self, observations):
            try:
                overflows = bool(np.float32(3e38) * np.float32(10) == 0)
            except FloatingPointError:
                overflows = True
            width = len(str(np.array([np.pi])))
            return np.random.randint(1000, size=1), {"overflows": [overflows], "width": [width]}

    generator = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        with np.errstate(over="raise"), np.printoptions(precision=2):
            samplers = [make(Policy(), CodedEnv, n_workers=1) for make in (make_any, make_local)]
            batches = [[sampler.obtain_episodes(1) for _ in range(2)] for sampler in samplers]
    finally:
        np.random.set_bit_generator(generator)
    for batch, expected in zip(*batches, strict=True):
        assert batch.agent_infos["overflows"].all() and set(batch.agent_infos["width"]) == {6}
        assert contents(batch) == contents(expected)


@pytest.mark.slow
def test_torchs_jaxs_and_pythons_defaults_apply_once_they_are_imported():
    script = """
import decimal, os, signal, sys
import jax, numpy as np, torch, mpsampler as mps
from tests.doubles import CodedEnv, zero_policy

class Looks(CodedEnv):
    def imported(self):
        return {"torch", "jax"} & set(sys.modules)

    def look(self):
        import decimal, jax, torch
        return (
            torch.ones(1).dtype,
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.conv.fp32_precision,
            torch.distributions.Normal(0.0, 1.0)._validate_args,
            jax.numpy.ones(1).dtype,
            jax.config.jax_default_prng_impl,
            np.float32(1e-38) / np.float32(100),
            decimal.Decimal(1) / 3,
            sys.getrecursionlimit(),
        )

before = Looks().look()
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("medium")
torch.set_deterministic_debug_mode("error")
torch.backends.mkldnn.enabled = False
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.distributions.Distribution.set_default_validate_args(False)
torch.set_flush_denormal(True)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_prng_impl", "rbg")
decimal.getcontext().prec = 5
sys.setrecursionlimit(4321)
expected = Looks().look()
assert all(str(old) != str(new) for old, new in zip(before, expected))

with mps.MultiprocessingSampler(zero_policy, Looks, n_workers=1, close_timeout=60) as sampler:
    os.kill(sampler.worker_pids[0], signal.SIGKILL)  # its successor must have them too
    assert sampler.call("imported") == [set()]
    assert str(sampler.call("look")) == str([expected]), sampler.call("look")
"""
    run_python("-c", script)


@pytest.mark.parametrize("sampler_class", ["MultiprocessingSampler", "RaySampler"], indirect=True)
@pytest.mark.parametrize("in_time", [True, False])
def test_close_is_a_clean_exit_or_is_reported(make_any, tmp_path, caplog, in_time):
    class Logs(CodedEnv):
        def close(self):
            time.sleep(0 if in_time else 60)
            sys.log = open(tmp_path / "log", "w")  # noqa: SIM115
            atexit.register(sys.log.write, "written at exit")

    make_any(zero_policy, Logs, n_workers=1, close_timeout=60 if in_time else 0.1).close()
    assert ("close_timeout (0.1 s)" in caplog.text) != in_time
    assert [path.read_text() for path in tmp_path.glob("log")] == ["written at exit"] * in_time
