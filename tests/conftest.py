import contextlib

import hypothesis
import pytest

import mpsampler as mps

pytest.register_assert_rewrite("tests.doubles")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

LAYOUTS = {
    "default": {},
    "vec": {"n_envs": 3},
    "fragment": {"n_envs": 3, "worker_class": mps.FragmentWorker},
}


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """MuJoCo and others write logs into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(params=["LocalSampler", "MultiprocessingSampler"])
def sampler_class(request):
    return getattr(mps, request.param)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture
def make_any(sampler_class, closing):
    """Builds each kind of sampler, with two workers and a seed unless told otherwise."""

    def make(agents, envs, **kwargs):
        return closing(sampler_class(agents, envs, **{"n_workers": 2, "seed": 0, **kwargs}))

    return make


@pytest.fixture
def make_sampler(make_any, layout):
    """Builds each kind of sampler with each kind of worker."""
    return lambda agents, envs, **kwargs: make_any(agents, envs, **{**layout, **kwargs})


@pytest.fixture
def make_local(closing):
    def make(agents, envs, **kwargs):
        return closing(mps.LocalSampler(agents, envs, **{"n_workers": 2, "seed": 0, **kwargs}))

    return make


@pytest.fixture
def make_processes(closing):
    def make(agents, envs, **kwargs):
        kwargs = {"n_workers": 2, "seed": 0, **kwargs}
        return closing(mps.MultiprocessingSampler(agents, envs, **kwargs))

    return make
