"""A user's type checker sees real types."""

import re
from pathlib import Path

from tests.failures.helpers import ROOT, run_python

SCRIPT = """
import mpsampler as mps

sampler = mps.MultiprocessingSampler(None, "CartPole-v1")
batch = sampler.obtain_samples(num_samples=1)
reveal_type(batch)  # EpisodeBatch
reveal_type(batch.rewards)  # ndarray
reveal_type(batch.split()[0])  # EpisodeBatch
reveal_type(sampler.obtain_episodes(1))  # EpisodeBatch
reveal_type(sampler.obtain_exact_episodes(1))  # EpisodeBatch
reveal_type(sampler.submit(1).result())  # EpisodeBatch
with sampler as entered, entered.stream(1) as stream:
    reveal_type(next(stream))  # EpisodeBatch
    reveal_type(stream.drain()[0])  # EpisodeBatch
games = mps.LocalSampler[mps.MultiAgentBatch](None, "a game").obtain_episodes(1)
reveal_type(games)  # MultiAgentBatch
reveal_type(games["ant"])  # EpisodeBatch
reveal_type(mps.make_vec("CartPole-v1", 2))  # MultiprocessingVectorEnv
"""


def test_mypy_knows_what_public_calls_return():
    Path("user.py").write_text(SCRIPT)
    # Checking torch and Ray would take minutes, and no line above depends on them.
    Path("mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        f"cache_dir = {ROOT}/.mypy_cache/user\n"
        "[mypy-torch.*,ray.*,jax.*,pettingzoo.*,matplotlib.*,mujoco.*,scipy.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    output = run_python("-m", "mypy", "user.py").stdout
    assert re.findall(r'Revealed type is "[\w.]*?(\w+)[\["]', output) == re.findall(
        r"# (\w+)", SCRIPT
    )
