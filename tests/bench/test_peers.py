"""Every peer, in every setting that its trial may choose, does the same job as mpsampler."""

import pickle
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

import numpy as np
import pytest

from mpsampler.bench import peers
from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.process import BenchProcess
from mpsampler.bench.harness.results import Result, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Window
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.peers.base import PeerRunner
from mpsampler.bench.peers.trial import fastest
from mpsampler.bench.workloads.limit import BareLoop
from mpsampler.bench.workloads.selection import WORKLOADS
from mpsampler.bench.workloads.workload import limit

from .doubles import LoggingEnv, VersionPolicy


@pytest.fixture(scope="module")
def remotely():
    """Peers fork and change global settings, so they run in one other process."""
    with pytest.MonkeyPatch.context() as patch:
        # Tianshou would spend ten seconds compiling.
        patch.setenv("NUMBA_DISABLE_JIT", "1")
        process = BenchProcess(object)
    with process:
        process.receive()

        def run(function, *args):
            process.send(lambda _: function(*args))
            return process.receive()

        yield run


def tiny(name):
    return replace(WORKLOADS[name].task, workers=1, envs_per_worker=2, steps=8)


def runner_class(name):
    return resolve_name(f"{peers.__name__}.{PEERS[name].runner}")


def logged_calls(name, log):
    """For each setting: the steps claimed by three calls, and the actions that the envs got."""
    task = Task(partial(LoggingEnv, log), VersionPolicy, workers=2, envs_per_worker=2, steps=12)
    peer = runner_class(name)
    choices = peer.choices(task)
    first = {key: values[0] for key, values in choices.items()}
    others = [first | {key: value} for key, values in choices.items() for value in values[1:]]
    outcomes = []
    for settings in [first, *others]:
        runner = peer(task, **settings)
        # TorchRL steps its envs while it starts, to learn the shapes.
        runner.collect()
        calls = []
        for _ in range(3):
            log.write_bytes(b"")
            calls.append((runner.collect(), list(log.read_bytes())))
        runner.close()
        outcomes.append((settings, calls))
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PEERS if name not in ("EnvPool", "PufferLib")])
def test_peer_counts_real_steps_and_uses_new_parameters_in_each_call(remotely, tmp_path, name):
    for settings, calls in remotely(logged_calls, name, tmp_path / "log"):
        first_version = calls[0][1][0]
        for call, (claimed, actions) in enumerate(calls):
            assert actions == [first_version + call] * claimed, settings
            assert claimed > 0, settings


def envpool_counts(groups):
    task = replace(tiny("default"), envs_per_worker=4, steps=400)
    runner = runner_class("EnvPool")(task, groups, pool_threads=1)
    counts = [(runner.collect(), runner.rollout.rewards.sum()) for _ in range(3)]
    runner.close()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
def test_envpool_does_not_count_its_reset_steps(remotely, groups):
    # CartPole pays 1 for each real step, and EnvPool 0 for a reset.
    for claimed, rewards in remotely(envpool_counts, groups):
        assert 300 < claimed == rewards < 400


@pytest.mark.slow
def test_envpool_says_why_it_cannot_run_a_python_env(remotely):
    with pytest.raises(BenchError, match="only its own C"):
        remotely(PEERS["EnvPool"].build, tiny("pixels"))


def test_missing_peer_names_its_install_command():
    absent = replace(PEERS["EnvPool"], package="a_package_that_is_absent")
    with pytest.raises(BenchError, match=r'pip install "\.\[bench\]"'):
        absent.build(tiny("default"))


@pytest.mark.parametrize("importable", [False, True])
def test_peer_outside_the_extra_takes_part_only_where_it_is_found(monkeypatch, importable):
    package = "gymnasium" if importable else "a_package_that_is_absent"
    peer = replace(PEERS["PufferLib"], package=package, runner="with_gymnasium:Sync")
    monkeypatch.setitem(PEERS, peer.name, peer)
    workload = replace(
        WORKLOADS["default"],
        task=tiny("default"),
        contenders=lambda task: [limit(task)],
        peers=(peer.name,),
    )
    rows = workload.run(1, peers=True, seconds=0.01).rows
    assert [row.name for row in rows if row.rates] == ["limit", peer.name][: 1 + importable]
    assert len(rows) == 1 + importable


def one_call_each(name):
    task = tiny(name)
    return BareLoop(task, 0).collect(), runner_class("SB3 DummyVecEnv")(task).collect()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cartpole", "cheetah", "pixels", "pong"])
def test_torch_policy_drives_the_workloads_env(remotely, name):
    assert remotely(one_call_each, name) == (2, 8)


def copied_policy_actions():
    policy = pickle.loads(pickle.dumps(tiny("cartpole").make_policy()))
    observations = np.zeros((200, 4), np.float32)
    sampled = set(policy.get_actions(observations)[0].tolist())
    params = policy.get_param_values()
    params[-1] = 100
    policy.set_param_values(params)
    return sampled, set(policy.get_actions(observations)[0].tolist())


@pytest.mark.slow
def test_pickled_torch_policy_samples_and_follows_its_parameters(remotely):
    assert remotely(copied_policy_actions) == ({0, 1}, {1})


class Tunable(PeerRunner):
    policy_in_parent = False

    @staticmethod
    def choices(task):
        return {"a": [1, 3, 2], "b": [5, 4]}

    def __init__(self, task, a, b):
        self.steps, self.closed = a * b, False

    def collect(self):
        return self.steps

    def window(self, start, seconds):
        return Window(self.collect(), 1, 1.0, 0.0)

    def close(self):
        self.closed = True


@pytest.mark.parametrize(("fixed", "chosen"), [({}, "a=3, b=5"), ({"b": 4}, "a=3, b=4")])
def test_trial_keeps_the_fastest_setting(fixed, chosen):
    best = fastest(Tunable, tiny("default"), fixed)
    assert (best.configuration, best.closed) == (chosen, False)


@pytest.mark.parametrize(("workers", "chosen"), [(2, "a=2, b=4"), (3, "a=3, b=5")])
def test_earlier_trial_is_reused_only_for_the_same_layout(workers, chosen):
    peer = Contender("P", [partial(fastest, Tunable, tiny("default"), {})], peer=True)
    workload = replace(
        WORKLOADS["vector-env-cartpole"].laid_out(2, 16), contenders=lambda _: [peer], needs=()
    )
    earlier = Result("cartpole", "", workers, 16, 1, [Row("P", True, configuration="a=2, b=4")])
    (row,) = workload.run(1, seconds=0.01, earlier=[earlier]).rows
    assert row.configuration == chosen
