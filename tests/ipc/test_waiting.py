"""When a waiter yields, and when it blocks."""

import os
import socket
import types

import pytest

from mpsampler.ipc import waiting


@pytest.fixture
def rig(closing, monkeypatch):
    """A waiter on a socket, with a clock that only yields move, each by ``rig.seconds``."""
    rig = types.SimpleNamespace(now=100.0, yields=0, seconds=0.0003, waiter=waiting.Waiter())

    def yield_cpu():
        rig.yields += 1
        rig.now += rig.seconds

    def yields_after_a_short_wait():
        rig.theirs.send(b"x")
        assert [fd for fd, _ in rig.waiter.wait(1)] == [rig.ours.fileno()]
        rig.ours.recv(1)
        rig.yields = 0
        assert rig.waiter.wait(0.001) == []
        return rig.yields

    monkeypatch.setattr(waiting, "perf_counter", lambda: rig.now)
    monkeypatch.setattr(waiting, "yield_cpu", yield_cpu)
    rig.ours, rig.theirs = map(closing, socket.socketpair())
    rig.waiter.watch(rig.ours.fileno())
    rig.waiter.may_spin, rig.yields_after_a_short_wait = True, yields_after_a_short_wait
    return rig


@pytest.mark.parametrize("may_spin", [True, False])
def test_it_yields_only_after_a_short_wait_and_only_for_a_while(rig, may_spin):
    rig.waiter.may_spin = may_spin
    assert rig.waiter.wait(0.001) == [] and not rig.yields
    assert rig.yields_after_a_short_wait() == 7 * may_spin
    assert rig.waiter.wait(0.001) == [] and rig.yields == 7 * may_spin


def test_it_blocks_for_a_while_once_yields_have_cost_it_time_slices(rig):
    rig.seconds = 0.004
    yields = [rig.yields_after_a_short_wait() for _ in range(20)]
    assert yields == sorted(yields, reverse=True) and 2 <= sum(yields) <= 8
    rig.now += 1
    assert rig.yields_after_a_short_wait() == 1


def test_a_bell_ends_the_wait_and_asks_for_a_wake_up_only_during_sleep(rig):
    cells, seen = memoryview(bytearray(1)), []

    def is_met():
        seen.append(cells[0])
        return len(seen) > 1

    assert rig.waiter.wait(None, waiting.Doorbell(is_met, cells, 0, 7)) == []
    assert seen[:2] == [0, 7] and cells[0] == 0


def test_a_bell_that_is_always_met_does_not_keep_a_message_unread(rig):
    bell = waiting.Doorbell(lambda: True, memoryview(bytearray(1)), 0, 7)
    assert rig.waiter.wait(None, bell) == rig.waiter.wait(None, bell) == []
    rig.theirs.send(b"x")
    rig.now += 0.003
    assert not rig.waiter.spin(bell)
    assert [fd for fd, _ in rig.waiter.wait(None, bell)] == [rig.ours.fileno()]


def test_returning_to_its_cpu_binds_it_to_none(rig):
    allowed = os.sched_getaffinity(0)
    rig.waiter.home = min(allowed)
    rig.theirs.send(b"x")
    assert all(rig.waiter.wait(1) for _ in range(40))
    assert os.sched_getaffinity(0) == allowed
