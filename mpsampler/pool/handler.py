"""Runs one worker on a pool's commands, in whichever process it lives."""

import contextlib
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from mpsampler.data.fields import DataError
from mpsampler.envs.fingerprint import Fingerprint, fingerprint
from mpsampler.envs.logs import keeping_files
from mpsampler.envs.threads import EnvThreads, StepTimeoutError
from mpsampler.envs.updates import attribute_of, only_sets_attributes
from mpsampler.ipc.memory.payload import Inherited, Payload, freeze
from mpsampler.ipc.memory.progress_counters import (
    ITEM,
    PID,
    UPDATE,
    CancelledError,
    Heartbeat,
    ProgressCounters,
)
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler
from mpsampler.pool.context import BatchTooLargeError, WorkerContext
from mpsampler.pool.exchange import Link, Port
from mpsampler.pool.protocol import (
    COPYING,
    LOADING,
    NOTHING,
    RUNNING,
    Call,
    Called,
    Collected,
    Command,
    Driver,
    Failure,
    LastCall,
    PartlyCollected,
    Reply,
    Setup,
    Tasks,
    Updates,
)
from mpsampler.seeding import generators as seeding
from mpsampler.seeding import search

_log = logging.getLogger("mpsampler")

#: What user code may raise without ending the worker; ``sys.exit`` in an env is an env's error.
USER_ERRORS = (Exception, SystemExit)
_SETTINGS = ("filters", "reset_options")


class CommandHandler:
    """Turns each command into a reply. What the user's code raises becomes a ``Failure``."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        counters = ProgressCounters(setup.n_workers, setup.counters)
        self.heartbeat = Heartbeat(counters, setup.worker)
        self.heartbeat.cells[PID] = os.getpid()
        self._port = Port(counters, setup.worker, by_letter=setup.by_letter)
        self._context = WorkerContext(
            setup.worker,
            setup.n_workers,
            seeding.derive(setup.seed, "host", index=setup.worker),
            self.heartbeat,
            setup.first_episode_id,
            setup.max_batch_bytes,
            setup.options.check_finite,
            setup.options.concurrent_envs,
            seeding.seed_globals,
            self._port,
            setup.rebuilt,
        )
        if setup.options.concurrent_envs:
            self._context.threads = EnvThreads(self.heartbeat, setup.options.step_timeout)
        self._driver: Driver | None = None
        self._holdings = NOTHING
        self._settings: Sequence[Payload | None] = None, None
        self._had_envs = False
        self._times_seeded = 0
        self._torch_generators = -1
        self._updating = ""
        self._last_call: LastCall | None = None

    def handle(self, sequence: int, command: Command, link: Link) -> Reply:
        context, heartbeat = self._context, self.heartbeat
        job, context.version, target, params, settings, updates, tables = command
        self._port.open(link, tables)
        search.lending.search = self._setup.options.reseed_generators
        context.env_seconds = context.policy_seconds = 0.0
        heartbeat.sequence, heartbeat.cells[ITEM] = sequence, -1
        self._call_changed_envs = False
        result: object = None
        failure = None
        updated = started = perf_counter()
        try:
            if job is None:  # the last one may have ended while envs were in their steps
                context.threads.settle()
                result = self._last_call
            else:
                heartbeat.cells[UPDATE], self._last_call = 0, None
                if updates is not None or params or settings != self._settings:
                    self._update(updates, params, settings)
                    updated = perf_counter()
                self._notice_torch()
                assert self._driver is not None
                if isinstance(job, Call):
                    result = called = self._call(self._driver, job)
                    self._last_call = LastCall(job.request.serial, called.changed, raised=False)
                elif isinstance(job, Tasks):
                    result = self._play(self._driver, job)
                else:
                    result = self._driver.run(job, target)
        except CancelledError:
            failure = Failure(" was cancelled.")
        except USER_ERRORS as error:
            if self._setup.settings is None and raised_by_signal_handler(error):
                raise  # this is the caller's own thread, and the exception is the caller's
            failure = self.failure(error)
            if isinstance(job, Call) and not heartbeat.cells[UPDATE]:
                self._last_call = LastCall(job.request.serial, failure.changed_envs, raised=True)
            if not self._updating and self._driver is not None:
                self._drop_broken_envs(self._driver)
        finally:
            self._updating = ""
        busy = perf_counter() - started
        seconds = context.env_seconds, context.policy_seconds, updated - started, busy
        return Reply(self._holdings, context.next_episode_id, seconds, failure, result)

    def _drop_broken_envs(self, driver: Driver) -> None:
        if driver.envs.broken:
            self._holdings = (*self._holdings[:2], 0)

    def _play(self, driver: Driver, job: Tasks) -> Collected | PartlyCollected | None:
        setup, context, cells = self._setup, self._context, self.heartbeat.cells
        skipped: dict[int, Failure] = {}

        def skip(row: int, error: BaseException) -> None:
            cells[ITEM] = row
            skipped[row] = self.failure(error)
            cells[ITEM] = -1

        context.threads.settle()  # the last job may have failed while envs were in their steps
        driver.catch_up()
        if job.lends_agent:
            self._holdings = 0, 0, self._holdings[2]
        if job.parameters is not None:
            driver.update_agent(self._load(job.parameters, "while taking an episode's parameters"))
            self._updating, cells[UPDATE] = "", 0
        if job.collect.quota.seeds is not None:
            context.seed = seeding.derive(setup.seed, job.next_episode_id, index=setup.worker)
            self._times_seeded = 0
        try:
            context.skip_episode = skip if job.skips else None
            collected = driver.play(job)
        finally:
            context.skip_episode = None
        self._drop_broken_envs(driver)
        context.next_episode_id = job.next_episode_id
        return PartlyCollected(collected, skipped) if skipped else collected

    def _call(self, driver: Driver, job: Call) -> Called:
        driver.catch_up()
        if job.after_reset:
            driver.reset_new_envs()
        request = job.request.load()
        if not job.watched:
            return Called(driver.call(request), None)
        before = self._fingerprint(driver)
        try:
            results = driver.call(request)
        except USER_ERRORS:
            self._call_changed_envs = self._fingerprint(driver).digest != before.digest
            raise
        if (after := self._fingerprint(driver)).digest != before.digest:
            return Called(results, True)
        # A call that gives nothing back was made for its effect, which may lie in a hidden part.
        unseen = not after.is_complete and all(result is None for result in results)
        return Called(results, None if unseen and not _is_value(driver, job.name) else False)

    def _fingerprint(self, driver: Driver) -> Fingerprint:
        self.heartbeat.enter(COPYING)
        result = fingerprint(driver.envs.each_env() + driver.envs.envs)
        self.heartbeat.enter(RUNNING)
        return result

    def _update(
        self, updates: Updates | None, params: Sequence[Payload], settings: Sequence[Payload | None]
    ) -> None:
        """Apply updates. Each holding reads 0 while it changes, so a failure has it sent anew."""
        setup, context = self._setup, self._context
        if self._driver is None and setup.settings is not None:
            self._updating = "while taking the caller's settings"
            setup.settings.apply()
        if updates is not None and updates.registry is not None:
            updates.registry.apply()
        if settings != self._settings:
            self._update_settings(settings)
        if self._driver is None:
            if setup.options.reseed_generators:
                search.seed_modules_and_ids(context.seed)
            factory = self._load(setup.factory, "while building the worker")
            self._seed_globals(factory)
            self._driver = setup.make_driver(factory, setup.seed, context)
        # The agent is loaded first, so that torch is imported and seeded before envs are built.
        if updates is not None and updates.agent is not None:
            envs = self._holdings[2]
            self._holdings = 0, 0, envs
            policy = self._load(updates.agent, "while taking the agent")
            self._seed_globals()
            self._driver.update_agent(policy)
            self._holdings = updates.agent.serial, 0, envs
        for payload in params:
            agent, _, envs = self._holdings
            self._holdings = 0, 0, envs
            self._driver.update_agent(self._load(payload, "while taking the parameters"))
            self._holdings = agent, payload.serial, envs
        if updates is not None and updates.envs:
            again = updates.rebuild and (setup.rebuilt or self._had_envs)
            self._had_envs = True
            with keeping_files() if again else contextlib.nullcontext():
                self._update_envs(self._driver, updates)
        self._updating, self.heartbeat.cells[UPDATE] = "", 0

    def _update_settings(self, settings: Sequence[Payload | None]) -> None:
        old, self._settings = self._settings, ()  # so that a failure has both loaded again
        for name, payload, before in itertools.zip_longest(_SETTINGS, settings, old):
            if not (payload and before and payload.serial == before.serial):
                value = payload and self._load(payload, f"while taking the {name}")
                setattr(self._context, name, value)
        self._settings = settings

    def _update_envs(self, driver: Driver, updates: Updates) -> None:
        agent, params, _ = self._holdings
        self._holdings = agent, params, 0
        if updates.rebuild:
            driver.close_envs()
        elif not updates.at_next_episode:
            driver.catch_up()
        for payload in updates.envs:
            if isinstance(payload, Call):
                self._updating = "while repeating a call that had changed the envs"
                self.heartbeat.cells[UPDATE] = payload.request.serial
                self.heartbeat.enter(RUNNING)  # each has a time-out of its own
                self._call(driver, payload)
                continue
            serial = payload.serial
            update = self._load(payload, "while building or updating the envs")
            if not (only_attributes := only_sets_attributes(update)):
                self._seed_globals(update)
            if updates.at_next_episode and driver.postpone(update):
                continue
            if only_attributes:
                driver.set_attributes(update)
            else:
                driver.update_envs(update)
                self._seed_globals()  # an env may have seeded them the same in every worker
        if any(isinstance(payload, Call) for payload in updates.envs):
            driver.reseed_envs()
        if updates.outline is not None and updates.outline != (outline := driver.envs.outline()):
            why = "Has the env's code or configuration changed during the run?"
            if updates.at_next_episode:
                why = "A stream's batches all have the same spaces, so end the stream first."
            raise DataError(
                f"the rebuilt envs have {outline}, but those that they replace had "
                f"{updates.outline}. {why}"
            )
        self._holdings = agent, params, serial

    def _load(self, payload: Payload, purpose: str) -> Any:
        self._updating, self.heartbeat.cells[UPDATE] = purpose, payload.serial
        self.heartbeat.enter(LOADING)
        obj = payload.load()
        if type(payload) is Inherited:
            search.borrow_generators(obj)
        self.heartbeat.enter(RUNNING)
        return obj

    def _seed_globals(self, arrival: object = None) -> None:
        """Seed the global generators, and those that have just come in the same copy to all."""
        self._times_seeded += 1
        seed, count = self._context.seed, self._times_seeded
        seeding.seed_generators(
            search.find_generators(arrival), seeding.derive(seed, "sent", count)
        )
        seeding.seed_globals(seeding.derive(seed, "globals", count))
        self._torch_generators = len(seeding.torch_generators())
        limit_torch_threads(self._setup.options.threads_per_worker)

    def _notice_torch(self) -> None:
        """Seed torch if user code has imported it, or started CUDA, since the last command."""
        count = len(seeding.torch_generators())
        if count != self._torch_generators:
            seeding.seed_torch(seeding.derive(self._context.seed, "late", self._times_seeded))
            self._torch_generators = count

    def failure(self, error: BaseException) -> Failure:
        if self._updating:
            row = self.heartbeat.cells[ITEM]
            where = f"env {row}, {self._updating}" if row >= 0 else self._updating
        else:
            where = "" if self._driver is None else self._driver.locate(error)
        # format_exception_only copes with an exception whose own __str__ raises.
        what = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, DataError | BatchTooLargeError | StepTimeoutError):
            what = str(error)
        kind = None
        with ignoring(TypeError):
            kind = freeze(type(error), "the exception's class")
        return Failure(
            f"{', ' if where else ''}{where}: {what}",
            "".join(traceback.format_exception(error)),
            died=isinstance(error, StepTimeoutError),
            restart_may_help=not isinstance(error, BatchTooLargeError),
            kind=kind,
            changed_envs=self._call_changed_envs,
        )

    def shutdown(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            try:
                driver.shutdown()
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


def _is_value(driver: Driver, name: str) -> bool:
    """Whether the envs have an attribute of this name that is not a method."""
    try:
        return not any(callable(attribute_of(env, name)) for env in driver.envs.each_env())
    except AttributeError:
        return False
