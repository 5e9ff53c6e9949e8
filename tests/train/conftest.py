import pytest

from mpsampler.envs import resolver
from mpsampler.train import get_trainer_class, registry
from tests.train.doubles import QUICK


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    monkeypatch.setattr(resolver, "_creators", {})
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_models", {})


@pytest.fixture(params=QUICK)
def run(request):
    return request.param


@pytest.fixture
def make(closing):
    """Builds a seeded trainer whose iterations are tiny."""

    def build(run, env="CartPole-v1", **config):
        return closing(get_trainer_class(run)({"seed": 0, **QUICK.get(run, {}), **config}, env))

    return build
