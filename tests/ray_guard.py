"""Ray looks outside the machine when it starts, so tests start it only where it cannot."""

import os
import socket
import sys

import pytest


def require_loopback_only():
    if sys.platform != "linux":
        pytest.skip("Ray's tests need a network namespace, which only Linux has")
    isolated = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not (isolated and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"):
        assert not os.environ.get("CI"), "CI must run the tests under scripts/loopback-only"
        pytest.skip("Ray's tests run only under scripts/loopback-only, which needs a namespace")
