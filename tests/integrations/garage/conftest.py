import pytest
from garage.experiment import deterministic

from mpsampler.integrations.garage import LocalSampler


@pytest.fixture(autouse=True)
def _forget_garage_seed(monkeypatch):
    monkeypatch.setattr(deterministic, "seed_", None)


@pytest.fixture
def make_garage_sampler():
    """Builds seeded samplers with two workers, and shuts them down after the test."""
    samplers = []

    def make(agents, envs, cls=LocalSampler, **arguments):
        if "worker_factory" not in arguments:
            arguments = {"max_episode_length": 20, "n_workers": 2, "seed": 0, **arguments}
        samplers.append(cls(agents, envs, **arguments))
        return samplers[-1]

    yield make
    for sampler in samplers:
        sampler.shutdown_worker()
