"""The built wheel works from any folder, with only the five core packages."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests.failures.helpers import ROOT

SCRIPT = """
import importlib.util, pathlib, sys
import mpsampler as mps

assert mps.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
assert pathlib.Path(mps.__file__).with_name("py.typed").exists()
with mps.MultiprocessingSampler(lambda obs: [0], "CartPole-v1", n_workers=2) as sampler:
    print(len(sampler.obtain_episodes(3).lengths))
try:
    mps.RaySampler(None, "CartPole-v1")
except ImportError as error:
    print(error)
"""


def link_with_requirements(name, folder):
    """Make an installed package visible in another environment, without the network."""
    distribution = importlib.metadata.distribution(name)
    for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(distribution.locate_file(top))
    for requirement in required(distribution):
        link_with_requirements(requirement, folder)


def required(distribution):
    requirements = map(Requirement, distribution.requires or ())
    return [r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})]


def test_wheel_works_with_only_the_core_packages(tmp_path):
    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "mpsampler", source / "mpsampler", ignore=lambda *_: ["__pycache__"])
    for name in "setup.py", "setup.cfg", "README.rst":
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    [wheel] = source.glob("dist/*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )

    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    [installed] = importlib.metadata.distributions(name="mpsampler", path=[str(packages)])
    assert set(required(installed)) == {"numpy", "gymnasium", "cloudpickle", "psutil", "click"}
    for name in required(installed):
        link_with_requirements(name, packages)
    count, hint = run(python, "-c", SCRIPT).splitlines()
    assert count == "3" and 'pip install ".[ray]"' in hint
    assert "rollout" in run(home / "bin/mpsampler", "--help")
    assert "--workload" in run(python, "-m", "mpsampler.bench", "--help")
