"""A Ray that a sampler starts is out of other machines' reach."""

import os

import pytest

from tests.failures.helpers import run_python
from tests.ray_guard import require_loopback_only

SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def test_ray_is_told_to_form_no_cluster_while_it_starts(monkeypatch):
    from mpsampler.pool.backends import ray_cluster

    def settings():
        return ray_cluster.ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(SWITCH)

    seen = []
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv(SWITCH, raising=False)
    monkeypatch.setattr(ray_cluster.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray_cluster.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray_cluster.ray, "init", lambda *_, **__: seen.append(settings()))
    ray_cluster.Connection().open()
    assert [*seen, settings()] == [(False, "0"), (True, None)]


@pytest.mark.slow
def test_such_a_ray_listens_on_loopback_only():
    require_loopback_only()
    script = """
import ipaddress, psutil, mpsampler as mps
from tests.doubles import *

with mps.RaySampler(CodedPolicy(), CodedEnv, n_workers=1) as sampler:
    sampler.obtain_samples(0, 10, None)
    ours = psutil.Process(), *psutil.Process().children(recursive=True)
    sockets = [(own.name(), socket) for own in ours for socket in own.net_connections()]
ports = [(name, socket.laddr.ip) for name, socket in sockets if socket.status == "LISTEN"]
assert len(ports) > 3, ports
assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for _, ip in ports), ports
"""
    run_python("-c", script)
