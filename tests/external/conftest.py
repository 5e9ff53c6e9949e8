import pytest

from mpsampler.external import PolicyClient
from mpsampler.train import registry
from tests.external.doubles import SPACES, Keeper, listening


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("MPSAMPLER_TOKEN", raising=False)
    monkeypatch.setattr(registry, "_registered", {"Keeper": Keeper})
    monkeypatch.setattr(registry, "_models", {})


@pytest.fixture
def serve(closing):
    def build(config=(), trainer_class=Keeper, **options):
        return closing(listening(trainer_class, SPACES | dict(config), **options))

    return build


@pytest.fixture
def connect(closing):
    return lambda trainer, *args, **options: closing(
        PolicyClient(trainer.server.url, *args, **options)
    )


@pytest.fixture(params=["remote", "local"])
def mode(request):
    return request.param
