"""The fork server imports torch exactly when its workers would."""

import subprocess
import sys

import pytest

MODULES = {
    "direct.py": "import torch\ndef make(): ...",
    "by_name.py": "from torch.nn import Linear\ndef make(): ...",
    "indirect.py": "from direct import make as other\ndef make(): ...",
    "inside.py": "def make():\n    pass",
    "heavy/__init__.py": "import torch",
    "heavy/env.py": "def make(): ...",
    "light/__init__.py": "",
    "light/net.py": "import torch",
    "light/env.py": "import light\ndef make(): ...",
}

SCRIPT = """
import by_name, direct, heavy.env, indirect, inside, light.env, light.net, torch
import gymnasium as gym
import mpsampler as mps
import mpsampler.integrations.torch
from mpsampler.ipc.memory.payload import freeze
from mpsampler.pool.backends.preloading import needs_torch


for name, sent in {
    "direct": direct.make,
    "by_name": by_name.make,
    "indirect": indirect.make,
    "package": heavy.env.make,
    "entry_point": gym.envs.registration.EnvSpec("Own-v0", "direct:make"),
    "script": lambda: torch.zeros(1),
    "plain": inside.make,
    "sibling": light.env.make,
    "text": {"backend": "torch", "direct": 1},
    "core": (mps.WorkerFactory(n_workers=1), gym.make("CartPole-v1")),
}.items():
    if needs_torch([freeze(sent, name)]):
        print(name)
"""


@pytest.mark.slow
def test_torch_is_foreseen_through_the_modules_that_a_pickle_names(tmp_path):
    for name, text in MODULES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (script := tmp_path / "main.py").write_text(SCRIPT)
    found = subprocess.check_output([sys.executable, script], text=True).split()
    assert found == ["direct", "by_name", "indirect", "package", "entry_point", "script"]
