"""Waiting for descriptors without going to sleep, when the wait is likely to be short."""

import os
import select
from collections.abc import Callable
from time import perf_counter

_SPINS_PER_MOVE = 32
_YIELDS_PER_POLL = 4  # few, because on a busy machine each can take a whole time slice
# A yield that takes this long shows that others need the core. They then get it for a while.
_LONG_YIELD_SECONDS, _GIVE_WAY_SECONDS = 0.0005, 0.25


class Waiter:
    """A poll set that first yields the core in a loop, and blocks only after a bounded time.

    Waking a process on a core that has gone idle costs more than a step of a cheap env. Yielding
    keeps the core awake, and hands it at once to any process that has work.

    Args:
        may_spin: False where processes outnumber cores, and would only yield to each other.
    """

    def __init__(self, *, may_spin: bool = False) -> None:
        self.may_spin = may_spin
        self.spin_seconds = 0.002
        #: Whether ``wait`` stops spinning while other processes need the core. One that has blocked
        #: runs as soon as it is woken, but one that has yielded only when they are done.
        self.gives_way = False
        self._crowded_until = 0.0
        self._poller = select.poll()
        self._was_short = False
        #: A CPU to return to now and then. Processes that spin are always runnable, so the kernel
        #: would leave two on one CPU for as long as a third spins on the other.
        self.home: int | None = None
        self._spins = 0

    def watch(self, fd: int) -> None:
        self._poller.register(fd, select.POLLIN)

    def forget(self, fd: int) -> None:
        self.watch(fd)  # so that it can be repeated after an interrupt
        self._poller.unregister(fd)

    @property
    def will_spin(self) -> bool:
        return self.may_spin and self._was_short

    def spin(self, done: Callable[[], bool]) -> bool:
        """Yield until ``done()``. False if a descriptor is ready or the bounded time ends first."""
        deadline = self._start_spinning()
        while not done():
            for _ in range(_YIELDS_PER_POLL):
                os.sched_yield()
                if done():
                    return True
            if self._poller.poll(0):
                return False
            if perf_counter() > deadline:
                self._was_short = False
                return False
        return True

    def wait(self, timeout: float | None = None, hoped_for: int = 1) -> list[tuple[int, int]]:
        """The descriptors that are ready, with their events; none if ``timeout`` seconds pass.

        Args:
            hoped_for: It spins until this many are ready, but blocks only for the first.
        """
        poll, deadline = self._poller.poll, self._start_spinning()
        crowded = self.gives_way and perf_counter() < self._crowded_until
        if self.will_spin and timeout != 0 and not crowded:
            while len(ready := poll(0)) < hoped_for and (now := perf_counter()) < deadline:
                os.sched_yield()
                if self.gives_way and perf_counter() > now + _LONG_YIELD_SECONDS:
                    self._crowded_until, deadline = now + _GIVE_WAY_SECONDS, now
            if ready:
                return ready
        ready = poll(None if timeout is None else 1000 * timeout)
        self._was_short = bool(ready) and perf_counter() < deadline
        self._spins = 0  # it may have woken on another CPU
        return ready

    def _start_spinning(self) -> float:
        """Returns when to give up."""
        if self.home is not None and self.will_spin:
            if self._spins % _SPINS_PER_MOVE == 0:
                _move_to(self.home)
            self._spins += 1
        return perf_counter() + self.spin_seconds


def _move_to(cpu: int) -> None:
    """Run on this CPU from now on, without being bound to it."""
    allowed = os.sched_getaffinity(0)
    if cpu in allowed:
        os.sched_setaffinity(0, (cpu,))
        os.sched_setaffinity(0, allowed)
