"""Starting, watching and stopping a pool's workers, whatever their jobs are."""

import logging
import os
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from mpsampler.caller.context import CallerContext
from mpsampler.errors import SamplerError
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import BYTES, CANCEL, DONE, PHASE, PID, UPDATE
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.ipc.process.resources import available_memory
from mpsampler.ipc.waiting import ORDERED, Doorbell
from mpsampler.pool import protocol
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.desired_state import DesiredState
from mpsampler.pool.exchange import Exchange, Letter
from mpsampler.pool.options import Options
from mpsampler.pool.protocol import (
    Command,
    Failure,
    Reply,
)
from mpsampler.pool.records import WorkerRecord
from mpsampler.pool.watchdog import Watchdog
from mpsampler.seeding.generators import derive

_log = logging.getLogger("mpsampler")

_CLOSE_SECONDS = 5.0  # for a running call to notice that the pool is closed


class Supervisor:
    """The lower half of ``WorkerPool``: it knows who runs and who is busy, but not what they hold.

    Attributes:
        busy: The workers that owe a reply.
        serving: Those that are in the job ``Serve``.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        segments: SegmentPool,
        make_driver: Callable[[Any, int, WorkerContext], protocol.Driver],
        factory: Payload,
        state: DesiredState,
        seed: int,
        owner: str,
    ) -> None:
        n_workers = len(state.workers)
        self.backend = backend
        self.options = options
        self.segments = segments
        self.factory = factory
        self.seed = seed
        self.busy: set[int] = set()
        self.serving: set[int] = set()
        self.closed = False
        self.max_batch_bytes = options.max_batch_bytes or available_memory() // 2
        # Re-entrant, so that a thread can go on after an interrupt that left it held.
        self.lock = threading.RLock()
        self.counters = backend.open(n_workers, {factory, *state.payloads()})
        by_letter = not (ORDERED and backend.parallel and backend.shares_memory)
        self.exchange = Exchange(self.counters, backend, by_letter=by_letter)
        self.pid = os.getpid()
        backend.on_letter = self.exchange.receive
        self._owner = owner
        self._records = [WorkerRecord(worker, worker) for worker in range(n_workers)]
        self._make_driver = make_driver
        self.context = CallerContext.capture() if backend.parallel else None
        self._watchdog = Watchdog(self.counters)
        self._settling = False

    def _send(self, worker: int, command: Command, pin: object = None) -> None:
        record = self._records[worker]
        record.sequence += 1
        record.command, record.pinned = command, pin
        self.serving.discard(worker)
        self.busy.add(worker)
        self.backend.send(worker, record.sequence, command)

    def _receive(
        self, timeout: float, bell: Doorbell | None, stall_seconds: float | None
    ) -> list[tuple[int, Reply | Failure]]:
        outcomes: list[tuple[int, Reply | Failure]] = []
        arrivals = self.backend.receive(self.busy, timeout, bell)
        if self.closed:
            self.check_open()
        for worker, outcome in arrivals:
            if isinstance(outcome, Letter):
                self.exchange.receive(worker, outcome)
            else:
                self._end_job(worker, outcome)
                outcomes.append((worker, outcome))
        if perf_counter() >= self._watchdog.next_look and self.backend.parallel:
            outcomes += self._stop_stalled(stall_seconds)
        return outcomes

    def _end_job(self, worker: int, outcome: Reply | Failure) -> None:
        record = self._records[worker]
        if isinstance(outcome, Reply):
            record.holdings, record.next_episode_id, seconds, _, _ = outcome
            self.backend.meter.add(seconds)
            self.counters.rows[worker][PHASE] = protocol.RUNNING  # a freeze from here on is timed
        else:
            record.running = False
        record.pinned = None
        self.exchange.leave(worker)
        self.serving.discard(worker)
        self.busy.discard(worker)

    def _stop_stalled(self, timeout: float | None) -> list[tuple[int, Failure]]:
        workers = self.busy if self._settling else self.exchange.awaited(self.busy)
        marks = {worker: self._records[worker].sequence for worker in workers}
        failures = []
        for worker, seconds in self._watchdog.stalled(marks, timeout):
            stack = self.backend.stack(worker)
            what = f" made no progress for {seconds:g} s"
            if timeout is None:
                advice = "Set step_timeout to have such a worker replaced"
                _log.warning("Worker %d%s. %s. Its stack:\n%s", worker, what, advice, stack)
            else:
                self._stop(worker, stuck=True)
                cause = "step_timeout" if self.options.step_timeout else "in a cancelled call"
                failure = Failure(f"{what} ({cause}) and was killed.", stack, died=True)
                self._end_job(worker, failure)
                failures.append((worker, failure))
        return failures

    def _start(self, worker: int) -> protocol.Setup:
        record = self._records[worker]
        record.holdings, record.registry = protocol.NOTHING, None
        self.backend.start(worker)
        self.exchange.leave(worker, forget_tables=True)
        cells = self.counters.rows[worker]
        cells[PHASE], cells[UPDATE], cells[PID] = protocol.LOADING, self.factory.serial, 0
        # Without the incarnation in its seed, a rebuilt worker would replay old episodes.
        count, record.incarnations = record.incarnations, record.incarnations + 1
        return protocol.Setup(
            self._make_driver,
            self.factory,
            worker,
            len(self._records),
            derive(self.seed, "restart", count) if count else self.seed,
            record.next_episode_id,
            self.backend.counters_segment,
            self.context,
            self.max_batch_bytes,
            self.options,
            self.exchange.by_letter,
            rebuilt=count > 0,
        )

    def _stop(self, worker: int, *, stuck: bool = False) -> None:
        self._records[worker].running = False
        self.backend.stop(worker, stuck=stuck)

    def clear_progress(self, worker: int) -> None:
        cells = self.counters.rows[worker]
        cells[DONE] = cells[BYTES] = 0

    def cancel(self) -> None:
        """Have all workers drop their jobs. It does not wait, and is safe on any thread."""
        for cells, record in zip(self.counters.rows, self._records, strict=True):
            cells[CANCEL] = record.sequence
        self.backend.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise SamplerError(f"The {self._owner} is closed.")

    @property
    def pids(self) -> list[int | None]:
        pids = zip(self._records, self.counters.columns[PID], strict=True)
        return [pid or None if record.running and not self.closed else None for record, pid in pids]

    def close(self, wake: Callable[[], None] | None = None) -> None:
        """End the workers, from any thread. A running call raises, and ``wake`` is to help it."""
        if os.getpid() != self.pid:  # a forked child's exit must not stop its parent's workers
            return
        self.closed = True
        self.cancel()
        self.backend.interrupt()
        if wake is not None:
            wake()
        acquired = self.lock.acquire(timeout=_CLOSE_SECONDS)
        try:
            self.backend.close()
            for record in self._records:
                record.command, record.state, record.pinned = None, None, None
            self.segments.clear()
        finally:
            if acquired:
                self.lock.release()
