"""Workers as Ray actors."""

import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import ray

from mpsampler.errors import SamplerError
from mpsampler.ipc import pickling
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import BEAT, BYTES, CANCEL, DONE
from mpsampler.ipc.process import keeper
from mpsampler.ipc.waiting import Doorbell
from mpsampler.pool import wire
from mpsampler.pool.backends.base import Backend, Outcome
from mpsampler.pool.backends.ray_actor import (
    News,
    RayWorker,
    StoredPayload,
    as_arrays,
    unpack_reply,
)
from mpsampler.pool.backends.ray_cluster import Connection, Placement
from mpsampler.pool.exchange import Letter
from mpsampler.pool.options import Options
from mpsampler.pool.protocol import Command, Failure, Reply

# Between looks at a busy worker's progress. A look costs the parent about as much as a command.
_LOOK_SECONDS = 1.0
_BALANCED_LOOK_SECONDS = 0.01  # balanced workers learn from the looks when to stop

_Actor: Any = ray.remote(concurrency_groups={"watch": 1, "letters": 1})(RayWorker)  # type: ignore[call-overload]


def _finished(calls: list[Any], timeout: float) -> list[Any]:
    """Wait for one call, but take all that are done: each wait costs time for every call."""
    done, rest = ray.wait(calls, timeout=timeout)
    if done and len(rest) > 1:
        done += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
    return done


@dataclass
class ActorCalls:
    """One actor, and the calls to it that have not returned."""

    actor: Any
    watching: Any
    since: float = field(default_factory=time.monotonic)  # of the latest look or command
    placed: bool = False
    sequence: int = 0
    working: Any = None
    # Ray does not keep a threaded actor's calls in order, so a second command waits here.
    queued: tuple[int, Command] | None = None
    asking: Any = None  # for its next letter


class RayBackend(Backend):
    shares_memory = False

    def __init__(self, options: Options, actor_options: dict[str, Any], timeout: float) -> None:
        self._placement = Placement(actor_options, options.threads_per_worker)
        self._connection = Connection(needs_gpus="GPU" in self._placement.needs)
        self._placement_timeout, self._close_timeout = timeout, options.close_timeout
        self._parent_acts = options.inference == "parent"
        look = _BALANCED_LOOK_SECONDS if options.quota == "balanced" else _LOOK_SECONDS
        # Progress that is seen late makes a step seem longer than it was.
        self._look_seconds = min(look, (options.step_timeout or math.inf) / 20)
        self._path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._actors: dict[int, ActorCalls] = {}
        self._stored: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()

    def start(self, worker: int) -> None:
        self._connection.open()
        self.stop(worker, stuck=True)
        actor_options = self._placement.actor_options(len(self.counters.rows))
        actor = _Actor.options(**actor_options).remote(self._path)
        self._actors[worker] = ActorCalls(actor, actor.watch.remote(0, (0, 0, 0)))

    def send(self, worker: int, sequence: int, command: Command) -> None:
        self._connection.open()
        link = self._actors[worker]
        if self._parent_acts and link.asking is None:
            link.asking = link.actor.next_letter.remote()
        if link.working is not None:
            link.queued = sequence, command
            return
        if link.placed:
            link.since = time.monotonic()
        command = command.with_payloads(self._store)
        link.sequence = sequence
        link.working = link.actor.handle.remote(sequence, command, self._news(worker))
        self.meter.messages += 1

    def send_letter(self, worker: int, letter: Letter) -> None:
        link = self._actors[worker]
        link.actor.deliver.remote(link.sequence, list(map(bytes, pickling.dump(letter))))

    def _store(self, payload: Payload) -> Payload:
        if payload not in self._stored:
            reference = ray.put(as_arrays(payload.frames()))
            self._stored[payload] = StoredPayload(payload.serial, reference)
        return self._stored[payload]

    def _news(self, worker: int) -> News:
        counters, own = self.counters, self.counters.rows[worker]
        return counters.total(DONE) - own[DONE], counters.total(BYTES) - own[BYTES], own[CANCEL]

    def receive(
        self, workers: Collection[int], timeout: float, bell: Doorbell | None
    ) -> list[Outcome]:
        self._connection.open()
        calls = {}
        for worker in workers:
            own = self._look_after(worker)
            calls.update({call: worker for call in (own.working, own.watching, own.asking) if call})
        outcomes: list[Outcome] = []
        timeout = 0 if bell and bell.is_met() else min(timeout, self._look_seconds)
        for call in _finished(list(calls), timeout):
            worker = calls[call]
            link = self._actors.get(worker)
            if link is None or call not in (link.working, link.watching, link.asking):
                continue  # a look that the worker's reply or loss has overtaken
            try:
                reply = self._take(worker, call)
            except ray.exceptions.ActorUnschedulableError as error:
                self.stop(worker, stuck=True)
                raise SamplerError(f"Ray cannot place worker {worker}: {error}") from None
            except ray.exceptions.RayError as error:
                self.stop(worker, stuck=True)
                summary = f" was lost with its Ray actor ({type(error).__name__})."
                outcomes.append((worker, Failure(summary, str(error), died=True)))
                continue
            if reply is not None and link.queued is None:
                outcomes.append((worker, reply))
            if link.working is None and link.queued is not None:
                queued, link.queued = link.queued, None
                self.send(worker, *queued)
        return outcomes

    def _look_after(self, worker: int) -> ActorCalls:
        link, now = self._actors[worker], time.monotonic()
        if not link.placed:
            self.counters.rows[worker][BEAT] += 1  # waiting for room is not a stall
            if now - link.since > self._placement_timeout:
                raise SamplerError(self._what_is_missing())
        elif link.watching is None and now - link.since >= self._look_seconds:
            link.watching, link.since = (
                link.actor.watch.remote(link.sequence, self._news(worker)),
                now,
            )
        return link

    def _take(self, worker: int, call: Any) -> Reply | Letter | None:
        link, reply = self._actors[worker], None
        if call == link.asking:
            (sequence, frames), link.asking = ray.get(call), link.actor.next_letter.remote()
            is_wanted = sequence == link.sequence and link.working is not None
            return wire.decode(frames) if is_wanted else None
        if call == link.working:
            packed, cells = ray.get(call)
            link.working = link.watching = None
            reply = unpack_reply(*packed)
            self.meter.messages += 1
        else:
            cells, link.watching = ray.get(call), None
        link.placed = True
        for cell, value in enumerate(cells or ()):
            self.counters.rows[worker][cell] = value
        return reply

    def _what_is_missing(self) -> str:
        waiting = [link for link in self._actors.values() if not link.placed]
        for link in waiting:  # so that the next call waits as long again
            link.since = time.monotonic()
        n_workers = len(self.counters.rows)
        return self._placement.what_is_missing(len(waiting), n_workers, self._placement_timeout)

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._actors:
            self._stop([self._actors.pop(worker)], gently=not stuck)

    def _stop(self, links: list[ActorCalls], *, gently: bool) -> None:
        if not self._connection.is_open:
            return
        placed = [link for link in links if link.placed]
        if gently and placed and (late := self._shut_down(placed)):
            self.report_cut_short(f"{late} of the workers", self._close_timeout)
        for link in links:
            ray.kill(link.actor)

    def _shut_down(self, links: list[ActorCalls]) -> int:
        """Wait while any actor gets on with closing. Returns how many have not finished."""
        closing = {link.actor.shutdown.remote(): link for link in links}
        seconds = keeper.seconds_to_start_closing(self._close_timeout)
        progress: dict[object, int] = {}
        while True:
            timeout = None if math.isinf(seconds) else seconds
            late = ray.wait(list(closing), num_returns=len(closing), timeout=timeout)[1]
            looks = {closing[call].actor.closing_progress.remote(): call for call in late}
            before, progress = progress, {}
            for look in (
                ray.wait(list(looks), num_returns=len(looks), timeout=1.0)[0] if looks else ()
            ):
                with contextlib.suppress(ray.exceptions.RayError):
                    progress[looks[look]] = ray.get(look)
            if all(count == before.get(call, 0) for call, count in progress.items()):
                return len(late)
            seconds = self._close_timeout

    def is_intact(self, worker: int) -> bool:
        return worker in self._actors

    def stack(self, worker: int) -> str:
        try:
            return str(ray.get(self._actors[worker].actor.stack.remote(), timeout=1.0))
        except ray.exceptions.RayError:
            return "(none: the worker is stuck in code that holds the GIL)"

    def cancel(self) -> None:
        for worker, link in list(self._actors.items()):
            if link.working is not None and self._connection.is_open:
                link.actor.watch.remote(0, self._news(worker))

    def close(self) -> None:
        links, self._actors = list(self._actors.values()), {}
        self._stop(links, gently=True)
        self._stored.clear()
        self._connection.close()
