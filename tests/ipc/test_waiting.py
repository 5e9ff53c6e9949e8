"""When a waiter yields, and when it blocks."""

import os
import socket

import pytest

from mpsampler.ipc import waiting


@pytest.mark.parametrize("may_spin", [True, False])
def test_it_yields_only_after_a_short_wait_and_only_for_a_while(closing, monkeypatch, may_spin):
    clock, yields = [0.0], []

    def yield_cpu():
        yields.append(None)
        clock[0] += 0.0003

    monkeypatch.setattr(waiting, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(os, "sched_yield", yield_cpu)
    ours, theirs = map(closing, socket.socketpair())
    waiter = waiting.Waiter(may_spin=may_spin)
    waiter.watch(ours.fileno())
    assert waiter.wait(0.001) == [] and not yields
    theirs.send(b"x")
    assert [fd for fd, _ in waiter.wait(1)] == [ours.fileno()]
    ours.recv(1)
    for _ in range(2):  # the second follows a wait in which nothing came
        assert waiter.wait(0.001) == [] and len(yields) == 7 * may_spin


def test_one_that_gives_way_stops_for_a_while_after_a_long_yield(closing, monkeypatch):
    clock, yields = [0.0], []

    def yield_cpu():
        yields.append(None)
        clock[0] += 0.0006

    def yields_after_a_short_wait():
        theirs.send(b"x")
        waiter.wait(1), ours.recv(1), yields.clear(), waiter.wait(0.001)
        return len(yields)

    monkeypatch.setattr(waiting, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(os, "sched_yield", yield_cpu)
    ours, theirs = map(closing, socket.socketpair())
    waiter = waiting.Waiter(may_spin=True)
    waiter.watch(ours.fileno())
    assert yields_after_a_short_wait() == 4
    waiter.gives_way = True
    assert [yields_after_a_short_wait() for _ in range(2)] == [1, 0]
    clock[0] += 1
    assert yields_after_a_short_wait() == 1


def test_returning_to_its_cpu_binds_it_to_none(closing):
    allowed = os.sched_getaffinity(0)
    ours, theirs = map(closing, socket.socketpair())
    waiter = waiting.Waiter(may_spin=True)
    waiter.home = min(allowed)
    waiter.watch(ours.fileno())
    theirs.send(b"x")
    assert all(waiter.wait(1) for _ in range(40))
    assert os.sched_getaffinity(0) == allowed
