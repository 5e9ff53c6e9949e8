import pytest

from tests.ipc.helpers import Workers


@pytest.fixture(params=["exec", "fork"])
def method(request):
    return request.param


@pytest.fixture
def workers():
    workers = Workers()
    yield workers
    workers.kill_all()
