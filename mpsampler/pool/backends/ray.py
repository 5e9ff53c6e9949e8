"""Workers as Ray actors."""

import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from mpsampler.envs.seeding import GlobalRandomState
from mpsampler.errors import SamplerError
from mpsampler.ipc.keeper import GRACE_SECONDS
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.progress_counters import BEAT, BYTES, CANCEL, DONE, PHASE
from mpsampler.ipc.resources import usable_cpus
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.backends.ray_actor import News, RayHost, StoredPayload, as_arrays, unpack_reply
from mpsampler.pool.options import Options
from mpsampler.workers.messages import RUNNING, Command, Failure, Reply

# Between looks at a busy worker's progress. A look costs the parent about as much as a command.
_LOOK_SECONDS = 1.0
_BALANCED_LOOK_SECONDS = 0.01  # balanced workers learn from the looks when to stop

_Actor: Any = ray.remote(concurrency_groups={"watch": 1})(RayHost)  # type: ignore[call-overload]

_connection_lock = threading.RLock()
_users_of_our_ray: Counter[tuple[str, str] | None] = Counter()


@contextlib.contextmanager
def _sparing_random_state() -> Iterator[None]:
    """Ray draws from Python's global generator when it starts and when it stops."""
    callers = GlobalRandomState()
    try:
        yield
    finally:
        callers.restore()


def workers_that_fit(cpus_each: float) -> int | None:
    if not cpus_each:
        return None
    cpus = ray.cluster_resources().get("CPU", 0) if ray.is_initialized() else usable_cpus()
    return max(1, int(cpus // cpus_each))


def _connection() -> tuple[str, str] | None:
    """What tells one connection to Ray from the next."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _finished(calls: list[Any], timeout: float) -> list[Any]:
    """Wait for one call, but take all that are done: each wait costs time for every call."""
    done, rest = ray.wait(calls, timeout=timeout)
    if done and len(rest) > 1:
        done += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
    return done


@dataclass
class Link:
    """One actor, and the calls to it that have not returned."""

    actor: Any
    watching: Any
    since: float = field(default_factory=time.monotonic)  # of the latest look or command
    placed: bool = False
    number: int = 0
    working: Any = None
    # Ray does not keep a threaded actor's calls in order, so a second command waits here.
    queued: tuple[int, Command] | None = None


class RayBackend(Backend):
    shares_memory = False

    def __init__(self, options: Options, actor_options: dict[str, Any], timeout: float) -> None:
        self._actor_options = {
            "num_cpus": options.threads_per_worker,
            "scheduling_strategy": "SPREAD",
            **actor_options,
        }
        self._placement_timeout = timeout
        look = _BALANCED_LOOK_SECONDS if options.quota == "balanced" else _LOOK_SECONDS
        # Progress that is seen late makes a step seem longer than it was.
        self._look_seconds = min(look, (options.step_timeout or math.inf) / 20)
        self._path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._links: dict[int, Link] = {}
        self._stored: weakref.WeakKeyDictionary[Payload, Payload] = weakref.WeakKeyDictionary()
        self._connection: tuple[str, str] | None = None

    @property
    def _connected(self) -> bool:
        return self._connection is not None and self._connection == _connection()

    def _connect(self) -> None:
        if self._connection is not None:
            if not self._connected:  # any use of Ray now might silently start a new one
                raise SamplerError("Ray has been shut down under this sampler.")
            return
        with _connection_lock:
            if not ray.is_initialized():
                with _sparing_random_state():
                    if address := os.environ.get("RAY_ADDRESS"):
                        ray.init(address)
                    else:  # without "local", Ray would join any cluster on this machine
                        gpus = None if self._actor_options.get("num_gpus") else 0
                        ray.init("local", include_dashboard=False, num_gpus=gpus)
                _users_of_our_ray[_connection()] = 1
            elif _connection() in _users_of_our_ray:
                _users_of_our_ray[_connection()] += 1
            self._connection = _connection()

    def start(self, worker: int) -> None:
        self._connect()
        self.stop(worker, stuck=True)
        actor = _Actor.options(**self._actor_options).remote(self._path)
        self._links[worker] = Link(actor, actor.watch.remote(0, (0, 0, 0)))

    def send(self, worker: int, number: int, command: Command) -> None:
        self._connect()
        link = self._links[worker]
        if link.working is not None:
            link.queued = number, command
            return
        if link.placed:
            link.since = time.monotonic()
            self.board.rows[worker][PHASE] = RUNNING
        command = command.with_payloads(self._store)
        link.number = number
        link.working = link.actor.handle.remote(number, command, self._news(worker))
        self.meter.messages += 1

    def _store(self, payload: Payload) -> Payload:
        if payload not in self._stored:
            reference = ray.put(as_arrays(payload.frames()))
            self._stored[payload] = StoredPayload(payload.serial, reference)
        return self._stored[payload]

    def _news(self, worker: int) -> News:
        board, own = self.board, self.board.rows[worker]
        return board.total(DONE) - own[DONE], board.total(BYTES) - own[BYTES], own[CANCEL]

    def receive(
        self, workers: Collection[int], number: int, timeout: float, pulse: Callable[[], None]
    ) -> list[tuple[int, Reply | Failure]]:
        self._connect()
        calls = {}
        for worker in workers:
            own = self._look_after(worker)
            calls.update({call: worker for call in (own.working, own.watching) if call})
        outcomes: list[tuple[int, Reply | Failure]] = []
        for call in _finished(list(calls), min(timeout, self._look_seconds)):
            worker = calls[call]
            link = self._links.get(worker)
            if link is None or call not in (link.working, link.watching):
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
            if reply is not None and link.number == number:
                outcomes.append((worker, reply))
            if link.working is None and link.queued is not None:
                queued, link.queued = link.queued, None
                self.send(worker, *queued)
        return outcomes

    def _look_after(self, worker: int) -> Link:
        link, now = self._links[worker], time.monotonic()
        if not link.placed:
            self.board.rows[worker][BEAT] += 1  # waiting for room is not a stall
            if now - link.since > self._placement_timeout:
                raise SamplerError(self._what_is_missing())
        elif link.watching is None and now - link.since >= self._look_seconds:
            link.watching, link.since = (
                link.actor.watch.remote(link.number, self._news(worker)),
                now,
            )
        return link

    def _take(self, worker: int, call: Any) -> Reply | None:
        link, reply = self._links[worker], None
        if call == link.working:
            packed, cells = ray.get(call)
            link.working = link.watching = None
            reply = unpack_reply(*packed)
            self.meter.messages += 1
        else:
            cells, link.watching = ray.get(call), None
        link.placed = True
        for cell, value in enumerate(cells or ()):
            self.board.rows[worker][cell] = value
        return reply

    def _what_is_missing(self) -> str:
        options = self._actor_options
        needs = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus")}
        needs |= {"memory": options.get("memory"), **(options.get("resources") or {})}
        waiting = [link for link in self._links.values() if not link.placed]
        for link in waiting:  # so that the next call waits as long again
            link.since = time.monotonic()
        total, free = ray.cluster_resources(), ray.available_resources()
        lines = [
            f"{need * len(waiting):g} {name} more, and the cluster has {free.get(name, 0):g} free "
            f"of {total.get(name, 0):g}"
            for name, need in needs.items()
            if need
        ]
        return (
            f"Ray has not placed {len(waiting)} of {len(self.board.rows)} workers within "
            f"{self._placement_timeout:g} s. They need {'; '.join(lines) or 'no resources'}. Ask "
            "for fewer workers or resources, or raise placement_timeout if the cluster can grow. "
            'Samplers that take turns can share CPUs with actor_options={"num_cpus": 0}.'
        )

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._links:
            self._stop([self._links.pop(worker)], gently=not stuck)

    def _stop(self, links: list[Link], *, gently: bool) -> None:
        if not self._connected:
            return
        placed = [link for link in links if link.placed]
        if gently and placed:
            calls = [link.actor.shutdown.remote() for link in placed]
            ray.wait(calls, num_returns=len(calls), timeout=GRACE_SECONDS)
        for link in links:
            ray.kill(link.actor)

    def is_intact(self, worker: int) -> bool:
        return worker in self._links

    def stack(self, worker: int) -> str:
        try:
            return str(ray.get(self._links[worker].actor.stack.remote(), timeout=1.0))
        except ray.exceptions.RayError:
            return "(none: the worker is stuck in code that holds the GIL)"

    def cancel(self) -> None:
        for worker, link in list(self._links.items()):
            if link.working is not None and self._connected:
                link.actor.watch.remote(0, self._news(worker))

    def close(self) -> None:
        links, self._links = list(self._links.values()), {}
        self._stop(links, gently=True)
        self._stored.clear()
        with _connection_lock:
            if self._connected and self._connection in _users_of_our_ray:
                _users_of_our_ray[self._connection] -= 1
                if not _users_of_our_ray[self._connection]:
                    with _sparing_random_state():
                        ray.shutdown()
