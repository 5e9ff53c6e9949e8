import sys

import pytest

from mpsampler.rollout import run_rollout
from tests.rollout.doubles import Walk


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    """``module:name`` adds the working directory to the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def roll():
    def run(checkpoint="random", **options):
        return run_rollout(checkpoint, **{"env": Walk, "seed": 0, "backend": "local", **options})

    return run
