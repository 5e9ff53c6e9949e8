import contextlib
import gc
import sys

import hypothesis
import pytest

import mpsampler as mps
from mpsampler.caller import imports
from mpsampler.ipc.process import launcher
from mpsampler.ipc.process.fork_server import ForkServer
from mpsampler.ipc.process.launcher import Launcher
from mpsampler.ipc.system import host
from mpsampler.pool.backends.process_worker import serve
from tests import systems
from tests.ray_guard import require_loopback_only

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

#: What learns, measures, or runs another library or whole scripts. Single tests have the mark.
SLOW = (
    "tests/bench/",
    "tests/integrations/",
    "tests/train/algorithms/",
    "tests/external/test_learning.py",
    "tests/failures/test_sequences.py",
    "tests/pool/test_ray.py",
    "tests/rollout/compare/test_command.py",
    "tests/rollout/compare/test_variants.py",
    "tests/rollout/test_export.py",
    "tests/rollout/test_trainers.py",
    "tests/rollout/test_videos.py",
    "tests/test_docs.py",
    "tests/test_examples.py",
    "tests/test_packaging.py",
    "tests/test_types.py",
)
#: How scripts/test chooses the quick tier.
QUICK = "not slow and not bench"

collect_ignore = systems.FILES_NOT_UNDER_WINE if systems.WINE else []

RAY_NODE = {"num_gpus": 0, "object_store_memory": 300 << 20}

LAYOUTS = {
    "default": {},
    "vec": {"n_envs": 3},
    "fragment": {"n_envs": 3, "worker_class": mps.FragmentWorker},
}


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    """MuJoCo and others write logs into the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp()))  # for tokens
    monkeypatch.setattr(sys, "path", sys.path.copy())  # commands add that folder to it


@pytest.fixture(scope="module", autouse=True)
def _own_test_file_only(request):
    """Or each sampler would copy and search the variables of every test file that is collected."""
    users_modules = imports.users_modules

    def without_other_test_files():
        return {
            name: module
            for name, module in users_modules().items()
            if module is request.module or not (name.startswith("tests.") and ".test_" in name)
        }

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(imports, "users_modules", without_other_test_files)
        yield


@pytest.fixture(scope="session")
def _kept_servers():
    servers, is_passed_on, shared = [], launcher._is_passed_on, ForkServer.shared

    def with_test_libraries(recipe, user):
        """Or each worker would import them anew, along with the file that defines its env."""
        if serve.__module__ in recipe.modules:
            recipe = recipe._replace(modules=(*recipe.modules, "pytest", "hypothesis.strategies"))
        return shared(recipe, user)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ForkServer, "shared", staticmethod(with_test_libraries))
        patch.setattr(  # or each test would have its own environment
            launcher,
            "_is_passed_on",
            lambda name: name != "PYTEST_CURRENT_TEST" and is_passed_on(name),
        )
        yield servers
    for server in servers:
        server.release("tests")


@pytest.fixture(autouse=True)
def _share_fork_servers(_kept_servers, _scratch_folder):
    """Keep the clean interpreters that workers fork from, as an open sampler would."""
    if not host.FORKS:
        return
    earlier = _kept_servers.copy()
    _kept_servers[:] = [
        ForkServer.shared(Launcher(serve, "exec", 1, modules=modules)._recipe, "tests")
        for modules in ([[], ["torch"]] if "torch" in sys.modules else [[]])
    ]
    for server in set(earlier) - set(_kept_servers):
        server.release("tests")


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def pytest_ignore_collect(collection_path, config):
    """The quick tier need not import the libraries that only slow files use."""
    is_slow = any(collection_path == config.rootpath / path for path in SLOW)
    return True if is_slow and config.option.markexpr == QUICK else None


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that has been imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ray's tests run together, last, and in one process, so that they share one cluster."""

    def uses_ray(item):
        sampler = getattr(item, "callspec", None) and item.callspec.params.get("sampler_class")
        return "ray_cluster" in item.fixturenames or sampler == "RaySampler"

    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if reason := systems.reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))
    items.sort(key=uses_ray)
    for item in filter(uses_ray, items):
        item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session")
def ray_cluster():
    """Two real nodes, which claim more CPUs than a small machine has."""
    require_loopback_only()
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=4, include_dashboard=False, **RAY_NODE)
        cluster.add_node(num_cpus=4, **RAY_NODE)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(params=["LocalSampler", "MultiprocessingSampler", "RaySampler"])
def sampler_class(request):
    if request.param == "RaySampler":
        request.getfixturevalue("ray_cluster")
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
