"""Runs one worker on a sampler's commands, in whichever process it lives."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from mpsampler.data.fields import DataError
from mpsampler.envs import seeding
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.progress_counters import (
    ITEM,
    CancelledError,
    Heartbeat,
    ProgressCounters,
    counters_size,
)
from mpsampler.workers import messages
from mpsampler.workers.context import BatchTooLargeError, EpisodeIds, WorkerContext
from mpsampler.workers.drivers import Driver, make_driver
from mpsampler.workers.factory import reseeded
from mpsampler.workers.messages import Command, Failure, Holdings, Reply, Setup, Updates

_log = logging.getLogger("mpsampler")

#: What user code may raise without ending the host; ``sys.exit`` in an env is an env's error.
USER_ERRORS = (Exception, SystemExit)


class CommandHandler:
    """CallQueue each command into a reply. What the user's code raises becomes a ``Failure``."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._seed = seeding.derive(setup.seed, "host", index=setup.worker)
        self._pid = os.getpid()
        memory = setup.board.memory if setup.board else bytearray(counters_size(setup.n_workers))
        self.pulse = Heartbeat(ProgressCounters(memory, setup.n_workers), setup.worker)
        self._context = WorkerContext(
            self.pulse,
            EpisodeIds(setup.first_episode_id, setup.n_workers),
            setup.max_batch_bytes,
            setup.check_finite,
            seeding.seed_globals,
        )
        self._driver: Driver | None = None
        self._holdings = Holdings()
        self._times_seeded = self._calls = 0
        self._torch_generators = -1
        self._updating = ""

    def handle(self, number: int, command: Command) -> Reply:
        context = self._context
        context.env_seconds = context.policy_seconds = 0.0
        self.pulse.command = number
        self.pulse.cells[ITEM] = -1
        result = failure = None
        updated = started = perf_counter()
        try:
            if command.filters is not None:
                context.filters = command.filters.load()
            if command.updates is not None:
                self._update(command.updates)
                updated = perf_counter()
            self._updating = ""
            if command.job is not None:
                self._notice_torch()
                self.pulse.enter(messages.RUNNING)
                result = self._run(command.job)
        except CancelledError:
            failure = Failure(" was cancelled.")
        except USER_ERRORS as error:
            failure = self.failure(error)
            if not self._updating and self._driver is not None and self._driver.envs.broken:
                self._holdings = self._holdings._replace(envs=0)
        seconds = (
            context.env_seconds,
            context.policy_seconds,
            updated - started,
            perf_counter() - started,
        )
        return Reply(self._pid, self._holdings, context.ids.next, result, failure, seconds)

    def _run(self, job: messages.Job) -> Any:
        driver = self._driver
        assert driver is not None
        if isinstance(job, messages.Collect):
            if job.fresh:  # even if it has nothing to collect this time
                driver.abandon_episodes()
            if not any(job.share.amounts):
                return None
            return messages.Collected(driver.collect(job), driver.statistics())
        if isinstance(job, messages.Place):
            return driver.place(job.target)
        if isinstance(job, messages.Call):
            request = job.request.load()
            # Loading a script's class puts its globals back as they are in the parent. A
            # generator that the caller passes on purpose, as in a saved state, is left alone.
            self._calls += 1
            seed = seeding.derive(self._seed, "call", self._calls)
            seeding.seed_generators(seeding.generators_in_globals(request), seed)
            return driver.envs.call(*request)
        return driver.describe()

    def _update(self, updates: Updates) -> None:
        """Apply updates. Each holding reads 0 while it changes, so a failure has it sent anew."""
        if self._driver is None:
            self._updating = "while building the worker"
            factory = reseeded(self._load(self._setup.factory), self._setup.seed)
            self._seed_globals(seeding.find_generators(factory))
            worker = factory(self._setup.worker)
            self._driver = make_driver(worker, self._setup.worker, self._seed, self._context)
        driver = self._driver
        agent, params, envs = self._holdings
        # The agent is loaded first, so that torch is imported and seeded before envs are built.
        if updates.agent is not None:
            self._updating = "while taking the agent"
            self._holdings = Holdings(0, 0, envs)
            policy = self._load(updates.agent)
            self._seed_globals()
            driver.update_agent(policy)
            agent, params = updates.agent.serial, 0
        for payload in updates.params:
            self._updating = "while taking the parameters"
            self._holdings = Holdings(0, 0, envs)
            driver.update_agent(self._load(payload))
            params = payload.serial
        for index, payload in enumerate(updates.envs):
            self._updating = "while building or updating the envs"
            self._holdings = Holdings(agent, params, 0)
            if updates.rebuild and index == 0:
                self.pulse.enter(messages.UPDATING)
                driver.close_envs()
            update = self._load(payload)
            self._seed_globals(seeding.find_generators(update))
            driver.update_envs(update)
            self._seed_globals()  # an env may have seeded them the same in every worker
            envs = payload.serial
        self._holdings = Holdings(agent, params, envs)

    def _load(self, payload: Payload) -> Any:
        self.pulse.enter(messages.LOADING)
        obj = payload.load()
        self.pulse.enter(messages.UPDATING)
        return obj

    def _seed_globals(self, arrivals: Sequence[Any] = ()) -> None:
        """Seed the global generators, and those that have just come in the same copy to all."""
        self._times_seeded += 1
        seeding.seed_generators(arrivals, seeding.derive(self._seed, "sent", self._times_seeded))
        seeding.seed_globals(seeding.derive(self._seed, "globals", self._times_seeded))
        self._torch_generators = len(seeding.torch_generators())
        limit_torch_threads(self._setup.threads)

    def _notice_torch(self) -> None:
        """Seed torch if user code has imported it, or started CUDA, since the last command."""
        generators = seeding.torch_generators()
        if len(generators) != self._torch_generators:
            seeding.seed_torch(seeding.derive(self._seed, "late", self._times_seeded))
            self._torch_generators = len(generators)

    def failure(self, error: BaseException) -> Failure:
        if self._updating:
            row = self.pulse.cells[ITEM]
            where = f"env {row}, {self._updating}" if row >= 0 else self._updating
        else:
            where = "" if self._driver is None else self._driver.locate(error)
        # format_exception_only copes with an exception whose own __str__ raises.
        what = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, DataError | BatchTooLargeError):
            what = str(error)
        return Failure(
            f"{', ' if where else ''}{where}: {what}",
            "".join(traceback.format_exception(error)),
            restart_may_help=not isinstance(error, BatchTooLargeError),
        )

    def shutdown(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            try:
                driver.worker.shutdown()
            except USER_ERRORS:
                _log.warning("Worker %d raised in shutdown.", self._setup.worker, exc_info=True)
            driver.close_envs()


def limit_torch_threads(threads: int | None) -> int | None:
    """Set torch's thread count, if torch is in use, and return the count that it had."""
    torch = sys.modules.get("torch")
    if torch is None or threads is None:
        return None
    before: int = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    return before
