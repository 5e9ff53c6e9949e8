"""A worker sees what the script has done to its own modules, and the rest of its set-up."""

import importlib
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import mpsampler as mps
from mpsampler.caller import variables
from mpsampler.integrations.torch import ActorCriticPolicy
from tests.doubles import CodedEnv, contents, zero_policy
from tests.failures.helpers import run_python

GAME = """
import dataclasses, enum, os, socket, threading
from os import environ
import numpy as np
import rules
from rules import CONFIG, PAY as FIRST_PAY

MISSING, LOCK, TABLE = object(), threading.Lock(), np.zeros(3)
LEVELS = {"easy": {"size": 1}, "hard": {"size": 9}}
LEVEL = LEVELS["easy"]
HOOKS = {"level": lambda key="size": LEVEL[key]}
connection, connected = None, False

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Maze:
    size: int = 3
    walls = 0

    class Door:
        open = False

    def reward(self):
        return 1

def bonus():
    return 0

def connect():
    global connection, connected
    connection, connected = threading.Lock(), True

def look(absent=MISSING, config=CONFIG):
    return [
        rules.PAY, FIRST_PAY, CONFIG, config, CONFIG is rules.CONFIG, absent is MISSING,
        TABLE.tolist(), LEVEL, LEVELS, Maze.walls, Maze.Door.open, Maze().reward(), bonus(),
        rules.NEW, rules.MAZE, environ is os.environ, Colour(1) is Colour.RED,
        HOOKS["level"](), HOOKS["level"].__globals__ is globals(), len(HOOKS),
    ]
"""


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Writes a module of the user's, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, text):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in names:
        del sys.modules[name]


def in_worker(sampler, module, expression):
    return sampler.call(lambda env: eval(expression, vars(importlib.import_module(module))))[0]


def test_what_the_script_assigned_or_changed(make_any, write_module):
    rules = write_module("rules", "PAY, CONFIG, MAZE = 1, {'speed': 1}, None")
    game = write_module("game", GAME)
    rules.PAY, rules.NEW, rules.CONFIG["speed"], game.TABLE[1] = 5, "new", 2, 7
    game.LEVEL, game.Maze.walls, game.Maze.Door.open = game.LEVELS["hard"], 4, True
    game.bonus, game.Maze.reward = lambda: 8, lambda self: self.size
    rules.MAZE = game.Maze(6)  # of a class that does not exist yet when rules has been imported
    game.HOOKS["more"] = None
    game.connect()
    sampler = make_any(zero_policy, CodedEnv, n_workers=1)
    assert in_worker(sampler, "game", "look()") == game.look()
    assert in_worker(sampler, "game", "connected == (connection is not None)")


def test_a_module_that_is_imported_later_goes_with_an_env_update(make_processes, write_module):
    early = write_module("early", "COUNT = 0")
    sampler = make_processes(zero_policy, CodedEnv, n_workers=1)
    in_worker(sampler, "early", "globals().update(COUNT=3)")
    write_module("late", "PAY = 1").PAY = early.COUNT = 5
    sampler.obtain_samples(0, 1, None, CodedEnv)
    assert (in_worker(sampler, "late", "PAY"), in_worker(sampler, "early", "COUNT")) == (5, 3)


def test_a_large_variable_is_refused_only_where_it_differs(
    make_processes, write_module, monkeypatch
):
    monkeypatch.setattr(variables, "MOST_BYTES", 1 << 20)
    for name in "same", "changed":
        module = write_module(name, "import numpy\nDATA = numpy.arange(200_000)")
    module.DATA[0] = 1
    sampler = make_processes(zero_policy, CodedEnv, n_workers=1)
    assert in_worker(sampler, "same", "DATA[-1]") == 199_999
    for _ in range(2):
        with pytest.raises(mps.WorkerError, match=r"changed.DATA has another value.*larger than"):
            in_worker(sampler, "changed", "DATA[0]")


def test_a_sampler_or_a_pipe_in_a_module_stays_behind(make_processes, make_local, write_module):
    held = write_module("held", "sampler = pipe = None")
    held.sampler, held.pipe = make_local(zero_policy, CodedEnv), multiprocessing.Pipe()
    sampler = make_processes(zero_policy, CodedEnv, n_workers=1)
    assert in_worker(sampler, "held", "sampler, pipe") == (None, None)


def test_argv_logging_and_a_managers_proxies():
    Path("chatty.py").write_text(
        "import logging\n"
        "log = logging.getLogger('chatty')\n"
        "log.addHandler(logging.FileHandler('chatty.log'))\n"
    )
    script = """
import logging, multiprocessing, sys
import mpsampler as mps, chatty
from tests.doubles import CodedEnv, zero_policy

logging.basicConfig(filename="all.log", filemode="w", level="INFO", format="<%(message)s>")
logging.root.addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("quiet").setLevel("ERROR")
logging.info("before")

def speak(env, shared):
    chatty.log.info("%s %s", sys.argv[1:], shared["level"])
    chatty.log.debug("hidden")
    logging.getLogger("quiet").warning("hidden")
    shared["seen"] = True

with multiprocessing.Manager() as manager:
    shared = manager.dict(level=1)
    with mps.MultiprocessingSampler(zero_policy, CodedEnv, n_workers=1) as sampler:
        shared["level"] = 2
        sampler.call(speak, shared)
    env = CodedEnv()
    env.shared = shared
    with mps.LocalSampler(zero_policy, env, n_workers=1, n_envs=2) as sampler:
        shared["level"] = 3
        assert sampler.call(lambda env: env.shared["level"]) == [3, 3]
    assert shared["seen"]
"""
    done = run_python("-c", script, "--hard")
    assert done.stdout == "before\n['--hard'] 2\n"
    assert Path("all.log").read_text() == "<before>\n<['--hard'] 2>\n"
    assert Path("chatty.log").read_text() == "['--hard'] 2\n"


def test_a_log_line_of_the_callers_never_overwrites_a_workers():
    script = """
import logging, mpsampler as mps
from tests.doubles import CodedEnv, zero_policy

logging.basicConfig(filename="all.log", filemode="w", format="%(message)s")
with mps.MultiprocessingSampler(zero_policy, CodedEnv, n_workers=1) as sampler:
    sampler.call(lambda env: logging.warning("worker"))
    logging.warning("caller")
"""
    run_python("-c", script)
    assert Path("all.log").read_text().split() == ["worker", "caller"]


class NotesModes(ActorCriticPolicy):
    def get_actions(self, observations):
        actions, infos = super().get_actions(observations)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return actions, {**infos, "modes": np.array([modes] * len(actions))}


@pytest.mark.parametrize("inference", ["workers", "parent"])
def test_the_callers_autocast_and_grad_mode_make_no_difference_between_samplers(
    make_local, make_processes, inference
):
    policy = NotesModes(torch.nn.Linear(4, 2), torch.nn.Linear(4, 1))
    options = {"n_workers": 1, "inference": inference}
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        local, forked = (
            make(policy, "CartPole-v1", **options, **more).obtain_episodes(1, seed=0)
            for make, more in ((make_local, {}), (make_processes, {"start_method": "fork"}))
        )
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    for key in "modes", "value":
        assert local.agent_infos[key][0].tolist() == forked.agent_infos[key][0].tolist()
    if inference == "workers":
        plain = make_local(policy, "CartPole-v1", **options).obtain_episodes(1, seed=0)
        assert contents(local) == contents(forked) == contents(plain)
