"""What only RaySampler has: nodes, placement, the object store and the connection."""

import os
import signal
import time

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import mpsampler as mps
from mpsampler.pool.backends.ray_cluster import Placement
from tests.conftest import RAY_NODE
from tests.doubles import CodedEnv, CodedPolicy, WideEnv, check_coded, check_no_step_lost
from tests.failures.helpers import ROOT, Cued, cue, run_python, wait_until
from tests.ray_guard import require_loopback_only

FRAGMENTS = {"n_envs": 2, "worker_class": mps.FragmentWorker}


class OnNode(CodedEnv):
    def node(self):
        return ray.get_runtime_context().get_node_id()


@pytest.fixture
def make_ray(ray_cluster, closing):
    def make(agents, envs, **kwargs):
        return closing(mps.RaySampler(agents, envs, **{"n_workers": 2, "seed": 0, **kwargs}))

    return make


def test_workers_land_on_both_nodes(make_ray):
    sampler = make_ray(CodedPolicy(), OnNode, n_workers=None, actor_options={"num_cpus": 4})
    nodes = sampler.call("node")
    assert len(nodes) == len(set(nodes)) == 2
    sampler.close()
    assert ray.is_initialized()  # the connection is the caller's


def test_default_workers_fit_what_is_free_on_each_node(make_ray):
    def fit(**options):
        return Placement(options, 1).workers_that_fit()

    assert [fit(), fit(num_cpus=3), fit(num_cpus=0.1), fit(num_cpus=0)] == [8, 2, 80, None]
    first = make_ray(CodedPolicy(), OnNode, n_workers=None, threads_per_worker=3)
    assert len(set(first.call("node"))) == 2
    wait_until(lambda: ray.available_resources().get("CPU") == 2)
    assert fit() == 2
    first.close()
    assert fit() == 8


def test_inside_a_placement_group_that_holds_the_whole_cluster(ray_cluster):
    @ray.remote(num_cpus=2)
    def trial():
        import sys

        sys.path.append(str(ROOT))
        from tests.doubles import CodedEnv, CodedPolicy, check_coded

        class InGroup(CodedEnv):
            def group(self):
                return ray.get_runtime_context().get_placement_group_id()

        with mps.RaySampler(CodedPolicy(), InGroup, actor_options={"num_cpus": 2}) as sampler:
            check_coded(sampler.obtain_samples(0, 20, None))
            return sampler.call("group")

    group = ray.util.placement_group([{"CPU": 4}, {"CPU": 3}, {"CPU": 1}])
    try:
        inside = PlacementGroupSchedulingStrategy(group)
        assert ray.get(trial.options(scheduling_strategy=inside).remote()) == [group.id.hex()] * 2
        first = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=1)
        assert Placement({"scheduling_strategy": first}, 1).workers_that_fit() == 3
    finally:
        ray.util.remove_placement_group(group)


def test_ray_address_gives_the_clusters_size_and_flags_follow(ray_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray_cluster.address)
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    script = """
import ray, sys, mpsampler as mps
from tests.doubles import *

class Looks(CodedEnv):
    def look(self):
        return hash("text"), sys.warnoptions

with mps.RaySampler(CodedPolicy(), Looks, actor_options={"num_cpus": 3}) as sampler:
    assert sampler.call("look") == [Looks().look()] * 2
assert not ray.is_initialized()
"""
    run_python("-Werror::RuntimeWarning", "-c", script)


def test_killed_actor_is_rebuilt(make_ray, tmp_path, caplog):
    sampler = make_ray(CodedPolicy(), [WideEnv, lambda: Cued(tmp_path, "kill")], **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 40, {"value": 5})]
    cue(tmp_path)
    batches.append(sampler.obtain_samples(0, 80, None))
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    batches.append(sampler.obtain_samples(0, 80, None))
    for batch in batches[1:]:
        check_coded(batch)
        assert len(batch.rewards) == 80 and set(batch.agent_infos["value"]) == {5}
    check_no_step_lost(batches)
    assert sampler.restarts == len([r for r in caplog.records if r.name == "mpsampler"]) == 2
    sampler.close()
    assert len(list(tmp_path.glob("closed-*"))) == 2


def test_stuck_actor_is_replaced(make_ray, tmp_path, caplog):
    sampler = make_ray(CodedPolicy(), lambda: Cued(tmp_path, "sleep"), n_workers=1, step_timeout=2)
    cue(tmp_path)
    check_coded(sampler.obtain_samples(0, 40, None))
    assert sampler.restarts == 1 and "in obey" in caplog.text


def test_slow_steps_within_the_timeout_are_not_a_stall(make_ray):
    class Slow(CodedEnv):
        def step(self, action):
            time.sleep(0.4)
            return super().step(action)

    sampler = make_ray(CodedPolicy(), Slow, n_workers=1, step_timeout=1.5, **FRAGMENTS)
    check_coded(sampler.obtain_samples(0, 6, None))
    assert sampler.restarts == 0


def test_removed_nodes_workers_move(make_ray, ray_cluster):
    class Slow(OnNode):
        def step(self, action):
            time.sleep(0.05 * self.task)
            return super().step(action)

    sampler = make_ray(
        CodedPolicy(),
        Slow,
        worker_class=mps.FragmentWorker,
        actor_options={"num_cpus": 2},
        n_workers=2,
    )
    [doomed] = ray_cluster.worker_nodes
    assert doomed.node_id in sampler.call("node")
    sampler.call("set_task", 1)
    future = sampler.submit(100, {"value": 3})
    time.sleep(0.3)
    try:
        ray_cluster.remove_node(doomed, allow_graceful=False)
        batch = future.result()
        check_coded(batch)
        assert len(batch.rewards) == 100 and set(batch.agent_infos["value"]) == {3}
        assert sampler.restarts >= 1
        assert set(sampler.call("node")) == {ray_cluster.head_node.node_id}
    finally:
        ray_cluster.add_node(num_cpus=4, **RAY_NODE)


def test_update_is_stored_once_and_a_slow_worker_is_covered(make_ray, monkeypatch):
    class Slow(CodedEnv):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    sampler = make_ray(CodedPolicy(), [CodedEnv, Slow], quota="balanced", **FRAGMENTS)
    put, stored = ray.put, []
    monkeypatch.setattr(ray, "put", lambda value: stored.append(1) or put(value))
    for update in {"value": 1, "weights": np.ones(10**6)}, None:
        batch = sampler.obtain_samples(0, 3000, update)
        check_coded(batch)
        assert 0 < batch.lengths[batch.worker_ids == 1].sum() < 1000
    assert len(stored) == 1


def test_what_the_cluster_lacks_is_named(make_ray):
    options = {"resources": {"simulator": 1}}
    with pytest.raises(
        mps.SamplerError, match=r"2 of 2 workers within 1 s.*2 simulator more.* 0 free"
    ):
        make_ray(CodedPolicy(), CodedEnv, actor_options=options, placement_timeout=1)
    with pytest.raises(ValueError, match="cannot set"):
        make_ray(CodedPolicy(), CodedEnv, actor_options={"max_restarts": 2})


@pytest.mark.slow
def test_ray_that_a_sampler_started_ends_with_the_last_one():
    require_loopback_only()
    script = """
import pytest, random, ray, mpsampler as mps
from tests.doubles import *

state = random.getstate()
first, second = (mps.RaySampler(CodedPolicy(), CodedEnv, n_workers=1, actor_options={"num_cpus": 0})
                 for _ in range(2))
first.close()
check_coded(second.obtain_samples(0, 50, None))
second.close()
assert not ray.is_initialized() and random.getstate() == state

orphan = mps.RaySampler(CodedPolicy(), CodedEnv, n_workers=1)
ray.shutdown()
ray.init("local", include_dashboard=False, num_gpus=0)
with pytest.raises(mps.SamplerError, match="shut down"):
    orphan.obtain_samples(0, 50, None)
orphan.close()
assert ray.is_initialized()
"""
    run_python("-c", script)
