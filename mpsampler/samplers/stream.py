"""Batches from whichever worker is ready, while the others go on."""

import queue
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Generic, Self

from mpsampler.data.multi_agent import BatchT
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.threads import next_from
from mpsampler.samplers.collect import Collection, Collector
from mpsampler.samplers.gathering import Assignment, Gathering
from mpsampler.samplers.planning import WholeEpisodePlanner

_PAUSED_POLL_SECONDS = 0.002  # how soon a paused worker resumes while others are being waited for


class Stream(Generic[BatchT]):
    """An iterator of batches, made by ``Sampler.stream``. Use it in a ``with`` block.

    Each batch has the steps of one worker under one version of the policy. A worker's batches
    come in order, and no step is lost between them. If an env or the policy raises, the stream
    ends, and its reader gets that ``WorkerError`` once, after the batches that were ready.
    """

    def __init__(self, dispatcher: "Dispatcher", update: Callable[[object, object], None]) -> None:
        self._dispatcher = dispatcher
        self._update = update
        weakref.finalize(self, dispatcher.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchT:
        dispatcher = self._dispatcher
        dispatcher.wait(lambda: bool(dispatcher.ready))
        if not dispatcher.has_batch:
            dispatcher.finish()
            raise StopIteration
        batch: BatchT = dispatcher.take(1)[0]
        return batch

    @property
    def pending(self) -> int:
        """The number of batches that can be read without waiting."""
        return len(self._dispatcher.ready) * self._dispatcher.has_batch

    def update(self, agent_update: object = None, env_update: object = None) -> None:
        """Have each worker take these before its next batch, and return at once.

        Args:
            agent_update: As for ``obtain_samples``. A worker skips parameters that later ones
                have replaced before it could take them.
            env_update: As for ``obtain_samples``, but each env takes it only when its running
                episode has ended, and must keep its spaces. If one still waits when the sampler
                is next given an env update or a ``call``, it is applied as an ordinary one.
        """
        if not self._dispatcher.is_open:
            raise SamplerError("The stream has ended. Pass the update to the sampler's next call.")
        self._update(agent_update, env_update)

    def observation_filter_of(self, batch: BatchT) -> Any:
        """The filter that normalised a batch from the latest ``next`` or ``drain``.

        The sampler's own ``observation_filter`` has learnt from more batches since.
        """
        if id(batch) not in self._dispatcher.filters_used:
            raise ValueError("The batch is not one of those that the stream returned last.")
        filters = self._dispatcher.filters_used[id(batch)]
        return self._dispatcher.collector.shown(filters.load() if filters else None)

    def drain(self) -> list[BatchT]:
        """End the stream, and return the batches that are unread or under way.

        The episodes that are running go on in the sampler's next call. If this raises a worker's
        error, calling it again returns the batches that were ready.
        """
        dispatcher = self._dispatcher
        dispatcher.drain()
        dispatcher.wait(lambda: False)
        if dispatcher.error is not None:
            dispatcher.finish()
        batches = dispatcher.take(self.pending)
        dispatcher.finish()
        return batches

    def close(self) -> None:
        """End the stream. Unless it was drained, unread batches and running episodes are lost."""
        self._dispatcher.stop()
        self._dispatcher.wait(lambda: False)
        self._dispatcher.ready.clear()
        if isinstance(self._dispatcher.error, SamplerError):
            # Nobody wanted those steps. If an update was to blame, the next call reports it.
            self._dispatcher.error = None
        self._dispatcher.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Signal:
    """Wakes one thread. Unlike ``threading.Event``, an interrupt cannot leave it locked."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[None] = queue.SimpleQueue()

    def notify(self) -> None:
        if self._queue.empty():
            self._queue.put(None)

    def wait(self) -> None:
        next_from(self._queue)


class Dispatcher:
    """Keeps every worker busy that has room for another batch.

    ``run`` has a thread of its own, so workers never wait for the reader to come back. With
    workers in the caller's process, the reader does that work when it asks for a batch.
    """

    def __init__(self, collector: Collector, num_samples: int, max_pending: int) -> None:
        self.ready: deque[tuple[int, Collection, Payload | None]] = deque()
        self.error: BaseException | None = None
        self.is_open = True
        #: By the id of each batch of the latest read.
        self.filters_used: dict[int, Payload | None] = {}
        self.collector, self._pool = collector, collector.pool
        self._num_samples, self._max_pending = num_samples, max_pending
        self._inline = not self._pool.backend.parallel
        self._idle = deque(self._pool.available)
        self._gatherings: dict[int, Gathering] = {}
        mean_length = collector.planner.mean_length
        self._planners = {worker: WholeEpisodePlanner(mean_length) for worker in self._idle}
        self._stale = collector.stale
        self._draining = self._stopping = self._ended = False
        self._to_reader, self._to_dispatcher = _Signal(), _Signal()
        self._pool.backend.wait_for(every_worker=False)
        server = collector.server
        self._poll = server.serving(collector.form, any_order=True) if server else self._pool.poll
        try:
            self._assign(self._idle[0])  # a request that is too large is refused before it starts
        except ValueError as error:
            collector.fail(error)
            raise
        collector.stale = collector.everybody

    @property
    def blocks_calls(self) -> bool:
        return self.is_open and not self._stopping

    @property
    def has_batch(self) -> bool:
        """One may still arrive after ``stop``, and would follow steps that were dropped."""
        return bool(self.ready) and not self._stopping

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        server = self.collector.server
        callers_noise = server.seed_policy(None) if server and self._inline else None
        try:
            while not self._stopping and (self._gatherings or not self._draining):
                if until():
                    return
                self._step()
            self._pool.check_open()  # or a paused stream would seem to have ended with nothing lost
        except BaseException as error:
            if self._inline and not isinstance(error, SamplerError):
                self._stopping = self._ended = True
                raise
            self.error = error
        finally:
            if callers_noise is not None:
                callers_noise.restore()
        # Not pool.end(), even after a drain: it would accept an update that no worker has tried.
        self._pool.cancel()
        self._gatherings.clear()
        self._ended = True
        self._to_reader.notify()

    def _step(self) -> None:
        self._dispatch()
        if not self._gatherings:
            self._pool.check_open()
            return self._to_dispatcher.wait()
        for worker, result in self._poll(_PAUSED_POLL_SECONDS) if self._idle else self._poll():
            if gathering := self._gatherings.get(worker):
                gathering.take(worker, result)
                if gathering.done:
                    self._complete(worker)

    def _dispatch(self, finished: int = -1) -> None:
        """Start the idle workers that have room. ``finished`` has a batch not yet in ``ready``."""
        pool = self._pool
        if self._draining or not self._idle or (self._inline and finished >= 0):
            return
        policy = pool.versions.current.policy
        if policy and any(pool.sent_under(w).policy is not policy for w in self._gatherings):
            return  # so that the parent needs only one copy of its policy at a time
        unread = Counter([finished, *(item[0] for item in self.ready.copy())])
        for worker in list(self._idle):
            if unread[worker] < self._max_pending and not (self._inline and self._gatherings):
                self._idle.remove(worker)
                self._gatherings[worker] = Gathering(pool, self._assign(worker))
                self._stale -= {worker}

    def _assign(self, worker: int) -> Assignment:
        collector, form = self.collector, self.collector.form
        n_envs, planner = {worker: form.n_envs[worker]}, self._planners[worker]
        plan = collector.plan_samples(n_envs, self._num_samples, planner, False)
        most = self._pool.max_batch_bytes
        return Assignment.of_plan(plan, form, self._stale, most, own_batch=True)

    def _complete(self, worker: int) -> None:
        gathering, pool = self._gatherings.pop(worker), self._pool
        filters = pool.filters_of(worker)
        if worker in pool.available:
            pool.confirm(worker)
            self._idle.append(worker)
            self._dispatch(worker)  # first, so that it works while its batch is put together
        if (batch := gathering.batch()) is not None:
            if not self.collector.form.fragment_multiple:
                self._planners[worker].learn(batch.lengths)
            self.ready.append((worker, Collection(batch, gathering.statistics()), filters))
            self._to_reader.notify()

    # The rest runs on the reader's thread.

    def wait(self, until: Callable[[], bool]) -> None:
        """Return once ``until()`` is true, or no more batches will come."""
        while not (self._ended or until()):
            self.run(until) if self._inline else self._to_reader.wait()
        if self._ended:
            self._to_reader.notify()  # another thread may be waiting too

    def take(self, count: int) -> list[Any]:
        self.filters_used.clear()
        collections = []
        try:
            for _ in range(count):
                _, collection, filters = self.ready.popleft()
                self.filters_used[id(collection.batch)] = filters
                self._to_dispatcher.notify()
                collections.append(collection)
            batches = [collection.batch for collection in collections]
            if collections:  # together, because the reader gets all of them or none
                self.collector.commit(*collections, stale=self.collector.everybody)
            return batches
        except BaseException:  # a batch is lost, so the steps that follow it must not be read
            self.stop()
            self.ready.clear()
            raise

    def drain(self) -> None:
        self._draining = True
        self._to_dispatcher.notify()

    def stop(self) -> None:
        self._stopping = True
        self._to_dispatcher.notify()

    def finish(self) -> None:
        """Hand the sampler back, once ``run`` has ended, and raise the error that ended it."""
        if self.is_open:
            error, self.error, self.is_open = self.error, None, False
            if error is not None:
                if isinstance(error, WorkerError):
                    self.collector.fail(error)
                raise error
            if not self._stopping:
                self.collector.stale = self._stale
