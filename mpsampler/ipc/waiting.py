"""Waiting for descriptors or for shared memory, without going to sleep when the wait is short."""

import functools
import os
import threading
import time
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import sockets
from mpsampler.ipc.system.host import ORDERED as ORDERED
from mpsampler.ipc.system.poller import READABLE

yield_cpu = getattr(os, "sched_yield", functools.partial(time.sleep, 0))

_SPIN_SECONDS = 0.002
_SPINS_PER_MOVE = 32
# A yield that outlasts a whole spin has given a time slice to another program. Such yields may
# take this share of the time, and a little more in a burst. Past that, waits block.
_MOST_LOST_SHARE, _BURST_SECONDS = 0.01, 0.02


def fence() -> None:
    """Have earlier writes seen before later reads are made, which even x86 does not promise.

    Without it, one side could miss the other's "asleep" while that side misses its "done".
    """
    threading.Lock().acquire()  # an atomic instruction, which is a full barrier where ORDERED


class Doorbell(NamedTuple):
    """A condition on shared memory to wait for, and how to ask for a wake-up when it is met.

    While the waiter sleeps, ``cells[cell]`` holds ``code``. Whoever meets the condition then
    rings its bell, or sends a message to one of its descriptors.
    """

    is_met: Callable[[], bool]
    cells: memoryview
    cell: int
    code: int


class Waiter:
    """A poll set that first yields the core in a loop, and blocks only after a bounded time.

    Waking a process on a core that has gone idle costs more than a step of a cheap env. Yielding
    keeps the core awake, and hands it at once to any process that has work.

    Attributes:
        may_spin: False where there are no cores to spare.
        bell: Where there is one, what other processes can write to in order to wake it.
        home: A CPU to return to now and then. Processes that spin are always runnable, so the
            kernel would leave two on one CPU for as long as a third spins on the other.
    """

    def __init__(self, *, for_many: bool = True) -> None:
        self.may_spin = False
        self.home: int | None = None
        self._poller, self._ticks_per_second = sockets.poller(for_many=for_many)
        self.bell = sockets.open_bell(self._poller)
        self._rung = (self.bell.fileno(), READABLE) if self.bell else None
        self._was_short = False
        self._blocks_until = self._next_poll = 0.0
        self._spins = 0

    def watch(self, fd: int) -> None:
        self._poller.register(fd, READABLE)

    def forget(self, fd: int) -> None:
        """It can be repeated after an interrupt."""
        with ignoring(KeyError, FileNotFoundError):
            self._poller.unregister(fd)

    def close(self) -> None:
        """Give up the descriptors, which close as soon as no thread uses them."""
        self._poller, self._ticks_per_second = sockets.poller()
        self.bell = None

    def spin(self, bell: Doorbell | None, hoped_for: int = 1) -> bool:
        """Yield until ``bell`` is met, if the last wait was short. Returns whether it was met.

        It stops early once ``hoped_for`` descriptors are ready.
        """
        now = perf_counter()
        if not (self._was_short and self.may_spin and now > self._blocks_until):
            return False
        if self.home is not None:
            if self._spins % _SPINS_PER_MOVE == 0:
                _move_to(self.home)
            self._spins += 1
        deadline, poll = now + _SPIN_SECONDS, self._poller.poll
        # With a bell it seldom polls first, since the other side may be waiting for this core. But
        # busy workers can meet a bell every time, and the others' messages must still be read.
        if bell is None or now > self._next_poll:
            if len(poll(0)) >= hoped_for:
                return False
            self._next_poll = deadline
        if bell is not None and bell.is_met():
            return True
        while True:
            yield_cpu()
            before, now = now, perf_counter()
            if now - before > _SPIN_SECONDS:
                start = max(self._blocks_until, now - _BURST_SECONDS / _MOST_LOST_SHARE)
                self._blocks_until = start + min(now - before, _BURST_SECONDS) / _MOST_LOST_SHARE
            if bell is not None and bell.is_met():
                return True
            if len(poll(0)) >= hoped_for:
                return False
            if now > deadline:
                self._was_short = False
                return False

    def wait(
        self, timeout: float | None = None, bell: Doorbell | None = None, hoped_for: int = 1
    ) -> list[tuple[int, int]]:
        """The descriptors that are ready, once there is one, ``bell`` is met or the time is up.

        Args:
            hoped_for: It spins until this many are ready, but blocks only for the first.
        """
        started, spins = perf_counter(), self._spins
        if timeout == 0:
            ready = self._poller.poll(0)
        elif self.may_spin and self.spin(bell, hoped_for):
            return []
        else:
            ready = self._block(timeout, bell)
            woken = bool(ready) or (bell is not None and bell.is_met())
            self._was_short = woken and perf_counter() < started + _SPIN_SECONDS
            if spins == self._spins:
                self._spins = 0  # it has slept, and may have woken on another CPU
        if self._rung in ready:
            ready.remove(self._rung)
        return ready

    def _block(self, timeout: float | None, bell: Doorbell | None) -> list[tuple[int, int]]:
        ticks = None if timeout is None else self._ticks_per_second * timeout
        if bell is None:
            return self._poller.poll(ticks)
        if bell.is_met():
            return self._poller.poll(0)
        bell.cells[bell.cell] = bell.code
        fence()
        try:
            return self._poller.poll(0 if bell.is_met() else ticks)
        finally:
            bell.cells[bell.cell] = 0


def _move_to(cpu: int) -> None:
    """Run on this CPU from now on, without being bound to it."""
    allowed = os.sched_getaffinity(0)
    if cpu in allowed:
        os.sched_setaffinity(0, (cpu,))
        os.sched_setaffinity(0, allowed)
