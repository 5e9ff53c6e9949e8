"""Envs in a pool's workers, stepped by the caller: what every kind of vector env stands on."""

import itertools
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from mpsampler.data.arguments import whole_number
from mpsampler.data.layout import Target
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.envs.group import common_spec
from mpsampler.errors import SamplerError
from mpsampler.ipc import pickling
from mpsampler.ipc.mailbox import Mailboxes
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.pool.backends.process import ProcessBackend
from mpsampler.pool.options import Options
from mpsampler.pool.pool import LOST
from mpsampler.pool.protocol import Call
from mpsampler.vector import env_driver, usual_steps
from mpsampler.vector.env_driver import ADVANCE, EnvDescription
from mpsampler.vector.env_pool import close_pool, make_pool
from mpsampler.vector.shared_arrays import RESET, SharedArrays, shared_layout
from mpsampler.vector.transition import Results, Shown, Transition

#: The info keys of an env whose episode was lost: with its worker, or in a call that raised.
WORKER_RESTARTED, INTERRUPTED = "worker_restarted", "episode_interrupted"


class EnvWorkers:
    """Starts resets and steps of chosen envs, and writes what they return into a ``Transition``.

    An env whose episode is lost is truncated at its next step, with its last observation. That
    holds for a worker's death, and for any exception that comes inside ``with workers:``.

    Attributes:
        descriptions: Each env's spaces, metadata and render mode.
        ready: The envs whose results have arrived since they were last started, oldest first.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        autoreset_mode: AutoresetMode,
        n_workers: int | None,
        options: Options,
    ) -> None:
        functions = list(env_fns)
        if not functions or not all(map(callable, functions)):
            raise TypeError("env_fns must be a list of functions that each return an env.")
        self.n = n = len(functions)
        count = min(n, usable_cpus() if n_workers is None else whole_number("n_workers", n_workers))
        bounds = [-(-n * worker // count) for worker in range(count + 1)]
        self.envs_of = [range(*pair) for pair in itertools.pairwise(bounds)]
        self.worker_of = [worker for worker, own in enumerate(self.envs_of) for _ in own]
        backend = ProcessBackend(options)
        backend.waiter.spin_seconds = usual_steps.SPIN_SECONDS
        self.pool = pool = make_pool(backend, functions, self.envs_of, autoreset_mode, options)
        self._same_step, self._pid = autoreset_mode is AutoresetMode.SAME_STEP, os.getpid()
        self.close = weakref.finalize(self, close_pool, pool, self._pid)
        self.ready: list[int] = []
        #: For each busy worker, its envs' actions and resets, or a job that moves no env.
        self._running: dict[int, Any] = {}
        self._applied: dict[int, list[Any]] = {}
        self._ended: set[int] = set()  # the envs that have not been reset since their last step
        self.seen_ended: set[int] = set()  # the same, as far as the caller has been told
        self._lost: dict[int, str] = {}  # by env, the info key that says why
        self._unseeded: set[int] = set()  # rebuilt, and so liable to repeat their first episodes
        self._attributes: dict[tuple[int, str], Payload] = {}
        self._unprepared = set(range(count))  # lacking the shared arrays and the attributes
        self._usual_work, self._every_env = dict.fromkeys(range(count), _USUAL_STEP), list(range(n))
        self._in_mailboxes = False  # whether the running step has been asked for only there
        self._guarded = False
        #: Until the caller has them: the envs whose results were taken, and the state before that.
        self._taken: tuple[list[int], set[int], Shown] | None = None
        try:
            pool.begin()
            described = pool.run((env_driver.DESCRIBE,))
            for worker, (_, outline) in described.items():
                pool.expect(worker, outline)
            self.descriptions: list[EnvDescription] = [
                one for own, _ in described.values() for one in own
            ]
            spec = _common_spec(self.descriptions)
            layout = shared_layout(spec)
            self._segment = Segment.create(layout.size(n)) if layout.shareable else None
            self.shared = SharedArrays(spec, self._segment, (n, 0, n)) if self._segment else None
            self.transition = Transition(spec.observation_space, n, self.shared)
            mailboxes = list(map(self.shared.mailbox, self.envs_of)) if self.shared else []
            self._mailboxes, self._waiter = Mailboxes(mailboxes), backend.waiter
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> None:
        """Put each public call of a vector env in ``with workers:``."""
        if os.getpid() != self._pid:
            raise SamplerError("The vector env belongs to the process that made it.")
        if self._guarded:  # the last call raised
            self.pool.begin()
            for worker in range(len(self.envs_of)):
                self._notice_restart(worker)
            moved = set(self.ready)
            if self._taken is not None:
                taken, self.seen_ended, self.transition.shown = self._taken
                moved.update(taken)
            for worker, work in self._running.items():
                if isinstance(work, _Work):
                    moved.update(work.envs(self.envs_of[worker]))
            self._lose(moved, INTERRUPTED)
            self._ended = self._ended - moved | self.seen_ended & moved
            self._running, self._in_mailboxes = {}, False
            self.drop_results()
            self._taken = None
        self._guarded = True

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._guarded, self._taken = False, None
        else:
            self.pool.cancel()

    @property
    def interrupted(self) -> bool:
        return self._guarded

    def prefer_first_ready(self) -> None:
        """Spin even with no core to spare, since envs that only wait leave theirs idle."""
        self.pool.backend.wait_for(every_worker=False)
        self._waiter.may_spin, self._waiter.gives_way = True, not self._waiter.may_spin

    def is_busy(self, worker: int) -> bool:
        return worker in self._running

    def reset(self, seeds: Mapping[int, int | None], options: Mapping[int, Any]) -> None:
        """Start to reset the envs that are the keys of ``seeds``. Their workers must be idle."""
        frozen = {
            id(own): freeze(own, "the options") for own in options.values() if own is not None
        }
        for worker, envs in enumerate(self.envs_of):
            if own := [env for env in envs if env in seeds]:
                resets = {env: (seeds[env], frozen.get(id(options.get(env)))) for env in own}
                self._start(worker, _Work(None, (), resets))

    def step_all(self, actions: Array | Sequence[Any]) -> None:
        """Start a step of every env, with an action for each. All workers must be idle."""
        shared = self.shared
        unusual = self._lost or self._unseeded or self._unprepared
        if unusual or not shared or (code := shared.put_actions(actions)) is None:
            for worker, envs in enumerate(self.envs_of):
                own = freeze(actions[envs.start : envs.stop], "the actions")
                self._start(worker, _Work(own, None, {}))
            return
        orders = bytearray([self.transition.buffer]) * self.n
        for env in self._ended:
            orders[env] |= RESET
        shared.orders[:] = orders
        self._running = self._usual_work.copy()
        self._ended = set()
        self._in_mailboxes = self._mailboxes.ask(ord(code)) and self._waiter.will_spin
        if not self._in_mailboxes:
            self._send_usual_step()

    def _send_usual_step(self) -> None:
        for worker in self._running:
            self.pool.send(worker, _STEP_JOB)

    def step(self, worker: int, envs: list[int], actions: Any) -> None:
        """Start a step of some of an idle worker's envs, with actions as ``advance`` takes them."""
        self._start(worker, _Work(actions, envs, {}))

    def _start(self, worker: int, work: "_Work") -> None:
        """Turn what the caller asks for into what the worker can do, and send that."""
        envs, self._running[worker] = self.envs_of[worker], work
        stepping, resets = work.stepping, work.resets
        if self._ended or self._lost or self._unseeded:
            wanted, resets = envs if stepping is None else stepping, dict(resets)
            work.truncated = [env for env in wanted if env in self._lost and env not in self._ended]
            resets.update({env: None for env in wanted if env in self._ended})
            if self._same_step:
                resets.update(dict.fromkeys(work.truncated))
            if work.truncated or stepping is not None:
                stepping = [env for env in wanted if env not in resets and env not in self._lost]
            for env in self._unseeded.intersection(resets):
                seed, options = resets[env] or (None, None)
                resets[env] = secrets.randbits(31) if seed is None else seed, options
        work.reset, first = resets.keys(), envs.start
        rows = stepping and [env - first for env in stepping]
        by_row = resets and {env - first: given for env, given in resets.items()}
        self._send(worker, (ADVANCE, self.transition.buffer, work.actions, rows, by_row))

    def _notice_restart(self, worker: int) -> None:
        if not self.pool.records[worker].running:
            self._lose(self.envs_of[worker], WORKER_RESTARTED)
            self._unseeded.update(self.envs_of[worker])
            self._unprepared.add(worker)

    def _lose(self, envs: Iterable[int], why: str) -> None:
        for env in envs:
            if self._lost.get(env) != WORKER_RESTARTED:
                self._lost[env] = why

    def _send(self, worker: int, job: tuple[Any, ...]) -> None:
        target = None
        if worker in self._unprepared:
            envs = self.envs_of[worker]
            if self._segment is not None:
                target = Target(self._segment, (self.n, envs.start, len(envs)))
            requests = [request for (env, _), request in self._attributes.items() if env in envs]
            job = env_driver.RESTORE, requests, job
        self.pool.send(worker, job, target)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all workers are idle. False if ``timeout`` seconds passed first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._in_mailboxes:
            self._in_mailboxes = False
            if (answers := self._mailboxes.answers(self._waiter)) is not None:
                for worker, answer in enumerate(answers):  # no env is lost in such a step
                    if answer:
                        first, result = self.envs_of[worker].start, pickling.load((answer,))
                        ended = self.transition.record(first, result)
                        self._ended.update(() if self._same_step else ended)
                self.ready, self._running = self._every_env.copy(), {}
                return True
            self._send_usual_step()
        while self._running:
            if deadline is None:
                self.poll()
                continue
            left = deadline - time.monotonic()
            if not self.poll(min(0.1, max(0.0, left))) and left <= 0:
                return False
        return True

    def poll(self, *timeout: float) -> bool:
        """Take the results that arrive next, and redo the work of any worker that was lost."""
        results = self.pool.poll(*timeout)
        for worker, result in results:
            work = self._running.get(worker)
            if result is LOST:
                self._notice_restart(worker)
                if work is _USUAL_STEP:  # the new worker steps no env, so it needs no actions
                    self._ended |= self.seen_ended.intersection(self.envs_of[worker])
                    self._start(worker, _Work(None, None, {}))
                elif type(work) is _Work:
                    self._start(worker, work)
                elif work is not None:
                    self._send(worker, work)
            else:
                self.pool.records[worker].failures = 0
                self._unprepared.discard(worker)
                if type(work) is _Work:
                    self._take(worker, work, result)
                else:
                    self._applied[worker] = result
                del self._running[worker]
        return bool(results)

    def _take(self, worker: int, work: "_Work", result: Any) -> None:
        transition, own = self.transition, self.envs_of[worker]
        envs = work.envs(own)
        ended = [] if result is None else transition.record(own.start, result)
        if self._lost:
            for env in work.truncated:
                transition.truncate(env, self._lost[env], is_reset=env in work.reset)
            ended += work.truncated
            for env in work.reset:
                if (why := self._lost.pop(env, None)) and env not in work.resets:
                    transition.note(env, why)
            for env in work.truncated:
                self._lost.pop(env, None)
        if work.reset:
            self._ended.difference_update(work.reset)
            self._unseeded.difference_update(work.reset)
        if ended and not self._same_step:
            self._ended.update(ended)
        self.ready += envs

    def take_all(self, *, copied: bool = True) -> Results:
        """After ``wait``: a row for every env. Without ``copied`` the observations are views."""
        self._taken = self.ready, self.seen_ended, self.transition.shown
        results = self.transition.take_all(self.ready, copied=copied)
        self.ready, self.seen_ended = [], self._ended.copy()
        return results

    def take(self, count: int) -> tuple[list[int], Results]:
        """The envs that have been ready for longest, and a row for each."""
        envs = self.ready[:count]
        self._taken = envs, self.seen_ended, self.transition.shown
        results = self.transition.take(envs)
        seen = self.seen_ended.difference(envs) | self._ended.intersection(envs)
        self.ready, self.seen_ended = self.ready[count:], seen
        return envs, results

    def drop_results(self) -> None:
        self.ready = []
        self.transition.abandon()

    def start_applying(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> None:
        """Start ``function(env, *arguments[index])`` for those envs. Their workers must be idle."""
        self._applied = {}
        for worker, envs in enumerate(self.envs_of):
            if own := {env: arguments[env] for env in envs if env in arguments}:
                request = freeze((function, own), "the arguments")
                self._running[worker] = job = Call(request)
                self._send(worker, job)
                self.pool.records[worker].was_called |= function is env_driver.call_or_get

    def applied(self) -> list[Any]:
        """After ``wait``: the results of ``start_applying``, in the order of the envs."""
        return [result for worker in sorted(self._applied) for result in self._applied[worker]]

    def set_attribute(
        self,
        name: str,
        values: Mapping[int, Any],
        setter: Callable[[Any, str, Any], None] = env_driver.set_attribute,
    ) -> None:
        """Set an attribute of these envs, and again in any that are rebuilt."""
        self.start_applying(setter, {env: (name, value) for env, value in values.items()})
        self.wait()
        for env, value in values.items():
            self._attributes.pop((env, name), None)  # so that they are set in the same order
            self._attributes[env, name] = freeze((setter, {env: (name, value)}), "the values")


class _Work:
    """What the caller has asked of one worker's envs, and what became of it.

    Args:
        stepping: The envs to step; None for all.
        resets: The seed and the options of each env to reset.
    """

    truncated: Sequence[int] = ()
    reset: Any = ()

    def __init__(
        self, actions: Any, stepping: Sequence[int] | None, resets: dict[int, Any]
    ) -> None:
        self.actions, self.stepping, self.resets = actions, stepping, resets

    def envs(self, own: range) -> Sequence[int]:
        return own if self.stepping is None else [*self.stepping, *self.resets]


#: A step of all envs with the actions and orders in shared memory, whose message never changes.
_USUAL_STEP, _STEP_JOB = _Work(None, None, {}), (env_driver.STEP,)


def _common_spec(descriptions: Sequence[EnvDescription]) -> EnvSpec:
    try:
        return common_spec([EnvSpec(*own[:2]) for own in descriptions], "env")
    except ValueError as error:
        raise SamplerError(str(error)) from None  # a RuntimeError, as from gymnasium's own
