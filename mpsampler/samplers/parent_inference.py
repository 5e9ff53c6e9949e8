"""Choosing the workers' actions in the parent, with the caller's own policy."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.fields import DataError
from mpsampler.data.infos import Infos
from mpsampler.data.nest import Array
from mpsampler.errors import WorkerError
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.ipc.waiting import Doorbell
from mpsampler.policies import interface
from mpsampler.policies.remote import (
    TABLES_UNIT,
    InferenceAnswer,
    InferenceRequest,
    optional_methods,
    states_of,
)
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.desired_state import DesiredState, ParentPolicy
from mpsampler.pool.exchange import GROUPS, IDLE
from mpsampler.pool.pool import WorkerPool
from mpsampler.samplers.callers_policy import PolicyFinder
from mpsampler.samplers.gathering import BatchFormat
from mpsampler.samplers.inference_tables import InferenceTables
from mpsampler.samplers.policy_tables import PolicyTables, RowStates, Seats
from mpsampler.seeding.generators import GlobalRandomState, derive, seed_generators, seed_globals

_SERVE_SECONDS = 0.1  # without a result, after which the caller may show progress or stop


class _Part(NamedTuple):
    """Workers that one call of a policy answers. Unless one has sent a letter, they have seats."""

    runner: PolicyRunner
    workers: list[int]
    seats: tuple[PolicyTables, Seats] | None


class InferenceServer:
    """Answers a group of the exchange at a time, with as few calls of the policy as it can."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._exchange = pool, pool.exchange
        self._tables = InferenceTables(pool)
        self._runners: dict[object, PolicyRunner] = {}  # by policy id, and when added
        self._finder = PolicyFinder()
        self._in_use: set[ParentPolicy] = set()
        self._generators: list[Any] = []
        self._searched: tuple[object, tuple[int, int] | None] = None, None  # which policy, and when
        self._times_seeded = self._group = 0
        self._any_order = False
        pool.backend.on_wait = self._serve_whoever_waits

    def serving(
        self, form: BatchFormat, *, any_order: bool
    ) -> Callable[..., list[tuple[int, Any]]]:
        """Begin a call. Returns what to use in place of the pool's ``poll``.

        Args:
            any_order: Whether to answer whoever is waiting. Otherwise the same workers are
                answered together and in the same order in every run, so that a seed repeats.
        """
        concurrent = self._pool.options.concurrent_envs
        any_order = any_order or concurrent  # or one worker's slow envs would hold up the others'
        self._pool.backend.wait_for(every_worker=not any_order)
        self._runners.clear()
        # By group. The same workers usually have as many rows as at the last tick.
        self._last_words: list[list[int] | None] = [None for _ in GROUPS]
        self._last_parts: list[list[_Part]] = [[] for _ in GROUPS]
        self._fields, self._any_order, self._group = form.fields, any_order, 0
        policy = self._pool.versions.current.policy
        assert policy is not None
        # A worker that can ask for half of its envs at a time always has some to step.
        halves = form.direct and not form.lockstep and not optional_methods(policy.acting)
        self._tables.prepare(form, halves=halves and not concurrent)
        return self._poll

    def seed_policy(self, seed: int | None) -> GlobalRandomState | None:
        """Seed all that the caller's own policy may draw from. Returns the states to restore."""
        policy = self._pool.versions.current.policy
        if policy is None or policy.acting is not policy.original:
            return None  # a copy is seeded when it is made, and acts beside the caller's thread
        # Parameters may bring new ones, and a version that a failed call had may come again.
        now = self._pool.versions.current.version, self._pool.interruptions
        if self._searched[0] is not policy.acting or self._searched[1] != now:
            self._generators = interface.generators_of(policy.acting)
            self._searched = policy.acting, now
        self._times_seeded += 1
        root = derive(self._pool.seed, "parent", self._times_seeded) if seed is None else seed
        generators = self._generators
        callers = GlobalRandomState(
            own for own in generators if not isinstance(own, SimpleNamespace)
        )
        seed_globals(derive(root, "policy"))
        seed_generators(generators, derive(root, "policy"))
        return callers

    def note_departures(self, before: DesiredState, after: DesiredState) -> None:
        """On the caller's thread, which may change a policy once that has left the map."""
        old, new = before.workers[0].roster, after.workers[0].roster
        if before.policy is not None and old and new:
            for key in old.items() - new.items():
                seed = derive(self._pool.seed, "left", after.version, index=list(old).index(key[0]))
                self._finder.let_go(key, before.policy.original.policies[key[0]], seed)

    def _poll(self, timeout: float = _SERVE_SECONDS) -> list[tuple[int, Any]]:
        exchange, deadline = self._exchange, perf_counter() + timeout
        while True:
            if self._any_order:
                self._serve_whoever_waits()
                bell: Doorbell | None = exchange.any_turn
            else:
                bell = self._serve_next_group()
            results = self._pool.poll(timeout, bell)
            if results or perf_counter() > deadline:
                return results

    def _serve_next_group(self) -> Doorbell | None:
        """Serve the group whose turn it is, if it is complete. Returns what to wait for next."""
        every_words, group = self._exchange.words, self._group
        if min(words := every_words[group].tolist()) >= IDLE:
            if any(words):
                self._serve(group, words)
            # The same group goes again only if all workers have left the other.
            if any(every_words[1 - group]):
                group = self._group = 1 - group
            elif not any(words):
                return None
        return self._exchange.all_turns[group]

    def _serve_whoever_waits(self) -> None:
        for group in GROUPS:
            words = self._exchange.words[group].tolist()
            if max(words) > IDLE:
                self._serve(group, words)

    def _serve(self, group: int, words: list[int]) -> None:
        """Answer the workers whose words are positive."""
        mail, worker = self._exchange.mail[group], 0
        try:
            # In a stream, workers may be on different copies of the policy.
            if mail or self._any_order or words != self._last_words[group]:
                self._last_words[group] = None if mail else words
                self._last_parts[group] = self._parts(group, words)
            for runner, workers, seats in self._last_parts[group]:
                worker = workers[0]
                if seats is None:
                    requests = [self._letter_from(group, own, runner) for own in workers]
                    self._answer_letters(group, runner, workers, requests)
                else:
                    self._answer_table(group, runner, workers, *seats)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            what = "".join(traceback.format_exception_only(error)).strip()
            what = str(error) if isinstance(error, DataError) else what
            message = f"worker {worker}, in the policy, which acts in the parent: {what}"
            raise WorkerError(message, worker) from error

    def _parts(self, group: int, words: list[int]) -> list[_Part]:
        """Who is answered together never depends on the tables, so that a seed repeats."""
        mail: dict[int, Any] = self._exchange.mail[group]
        together: dict[tuple[PolicyRunner, int], list[int]] = defaultdict(list)
        for worker in [worker for worker, word in enumerate(words) if word > IDLE]:
            letter = mail.get(worker)
            request = letter or self._tables.by_number[words[worker] // TABLES_UNIT].request
            runner = self._runner_for(worker, request)
            alone = (letter and letter.observations is None) or not _acts_for_many(runner)
            together[runner, worker if alone else -1].append(worker)
        return [
            _Part(runner, own, self._seats(group, own) if mail.keys().isdisjoint(own) else None)
            for (runner, _), own in together.items()
        ]

    def _seats(self, group: int, workers: list[int]) -> tuple[PolicyTables, Seats]:
        words = self._exchange.words[group]
        tables = self._tables.by_number[words[workers[0]] // TABLES_UNIT]
        parts = [group * len(words) + worker for worker in workers]
        return tables, tables.seats(parts, [words[worker] % TABLES_UNIT for worker in workers])

    def _answer_table(
        self,
        group: int,
        runner: PolicyRunner,
        workers: list[int],
        tables: PolicyTables,
        seats: Seats,
    ) -> None:
        if runner.reports_states and (apart := _resume(runner, tables.states(seats), seats.counts)):
            requests = [self._letter_from(group, own, runner) for own in workers]
            self._answer_by_form(group, runner, workers, requests, apart)
            return
        actions, infos = _act(runner, tables.observations(seats), seats.total)
        states = states_of(runner.policy) if runner.reports_states else None
        if tables.loans:
            tables.check_loans()
        if tables.put(seats, actions, infos) and (
            states is None or tables.put_states(seats, states)
        ):
            self._exchange.give(group, workers, states is not None)
        else:
            answer = InferenceAnswer(actions, infos, states, tables.number)
            self._send(group, workers, seats.counts, answer)

    def _letter_from(self, group: int, worker: int, runner: PolicyRunner) -> InferenceRequest:
        """The one that it has sent, or else what it has put in the tables."""
        if isinstance(letter := self._exchange.mail[group].pop(worker, None), InferenceRequest):
            return letter
        tables, seats = self._seats(group, [worker])
        request = tables.request or InferenceRequest(None, runner.fields, None, (), None)
        if runner.reports_states:
            states, observes, actions, rewards = tables.states(seats)
            step = "observe", (runner.fields.action.nest(actions), rewards)
            request = request._replace(states=states, calls=[step] if observes[0] else [])
        return request._replace(observations=tables.copy_of_observations(seats))

    def _answer_letters(
        self, group: int, runner: PolicyRunner, workers: list[int], requests: list[InferenceRequest]
    ) -> None:
        states = [_replay(runner.policy, request) for request in requests]
        if requests[0].observations is None:
            self._exchange.send(group, workers[0], InferenceAnswer([], {}, states[0]))
        else:
            self._answer_by_form(group, runner, workers, requests, states)

    def _answer_by_form(
        self,
        group: int,
        runner: PolicyRunner,
        workers: list[int],
        requests: list[InferenceRequest],
        states: Sequence[Infos | None],
    ) -> None:
        """One call for each form of the workers' states, which joining would cast or cut."""
        alike: dict[object, list[int]] = defaultdict(list)
        for index, own in enumerate(states):
            alike[_form(own)].append(index)
        for indices in alike.values():
            if known := [own for index in indices if (own := states[index]) is not None]:
                _load(runner.policy, _joined(known))
            every = [requests[index].observations or [] for index in indices]
            counts = [len(arrays[0]) for arrays in every]
            observations = [np.concatenate(arrays) for arrays in zip(*every, strict=True)]
            actions, infos = _act(runner, observations, sum(counts))
            number = self._tables.number_for(requests[indices[0]], max(counts))
            answer = InferenceAnswer(actions, infos, states_of(runner.policy), number)
            self._send(group, [workers[index] for index in indices], counts, answer)

    def _send(
        self, group: int, workers: list[int], counts: list[int], answer: InferenceAnswer
    ) -> None:
        actions, infos, states, number = answer
        if states and (tables := self._tables.by_number.get(number)):
            tables.make_room_for(states)
        for worker, rows in zip(workers, _slices(counts), strict=True):
            own = InferenceAnswer(
                [array[rows] for array in actions],
                _take(infos, rows),
                states and _take(states, rows),
                number,
            )
            self._exchange.send(group, worker, own)

    def _runner_for(self, worker: int, request: InferenceRequest | None) -> PolicyRunner:
        key = (request.policy_id, request.added) if request else (None, 0)
        fields = request.fields if request else self._fields
        policy, runner = self._policy_for(worker, request), self._runners.get(key)
        fits = runner is not None and (
            runner.fields is fields or runner.fields.columns == fields.columns
        )
        if runner is None or runner.policy is not policy or not fits:
            runner = self._runners[key] = PolicyRunner(policy, fields, 1)
        return runner

    def _policy_for(self, worker: int, request: InferenceRequest | None) -> Any:
        state = self._pool.sent_under(worker)
        assert state.policy is not None
        if state.policy not in self._in_use:
            self._free_old_copies()
            self._free_old_tables()
        agent, roster = state.policy.acting, state.workers[worker].roster
        if request is None or roster is None:
            return agent
        return self._finder.find(worker, agent, roster, request)

    def _free_old_copies(self) -> None:
        """Earlier states are kept for undoing, and must not each keep a copy of a large model."""
        states = map(self._pool.sent_under, self._pool.busy)
        in_use = {state.policy for state in states if state.policy}
        for policy in self._in_use - in_use:
            policy.acting = policy.original
        self._in_use = in_use
        self._runners.clear()

    def _free_old_tables(self) -> None:
        """Or a league in a stream would use them all up. A policy that has left sends letters."""
        pool = self._pool
        rosters = [pool.sent_under(worker).workers[worker].roster for worker in pool.busy]
        if all(rosters):
            self._tables.keep_only({key for own in rosters if own for key in own.items()})


def _act(runner: PolicyRunner, observations: list[Array], n: int) -> tuple[list[Array], Infos]:
    if not runner.acts_in_batches and n > 1 and interface.remembers(runner.policy):
        raise TypeError('With inference="parent", a policy with state needs get_actions.')
    return runner.act(observations, n)


def _acts_for_many(runner: PolicyRunner) -> bool:
    """Whether one call can serve several workers."""
    return runner.acts_in_batches or not interface.remembers(runner.policy)


def _replay(policy: Any, request: InferenceRequest) -> Infos | None:
    """Make a worker's calls to reset and observe, and return the state of its rows."""
    if not request.calls and (request.states is not None or request.observations is not None):
        return request.states
    _load(policy, request.states)
    for name, arguments in request.calls:
        if name == "reset":
            one_row = len(arguments[0]) == 1 or not interface.acts_in_batches(policy)
            interface.resetter(policy, one_row=one_row)(*arguments)
        else:
            policy.observe(*arguments)
    return states_of(policy)


def _resume(runner: PolicyRunner, rows: RowStates, counts: list[int]) -> list[Infos] | None:
    """Like ``_replay`` and ``_load``, for the rows of many workers at once.

    If ``observe`` has given only some of them another form, it returns each one's states instead.
    """
    policy, (states, observes, actions, rewards) = runner.policy, rows
    if observes.any():
        _load(policy, _take(states, observes))
        taken = runner.fields.action.nest([array[observes] for array in actions])
        policy.observe(taken, rewards[observes])
        if observes.all():
            return None
        observed, places = states_of(policy) or {}, observes.cumsum() - 1
        apart = [
            _take(observed, places[own]) if observes[own.start] else _take(states, own)
            for own in _slices(counts)
        ]
        if _form(observed) != _form(states):
            return apart
        states = _joined(apart)
    _load(policy, states)
    return None


def _slices(counts: list[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0)))


def _take(arrays: Infos, rows: slice | Array) -> Infos:
    return {key: values[rows] for key, values in arrays.items()}


def _joined(states: list[Infos]) -> Infos:
    return {key: np.concatenate([own[key] for own in states]) for key in states[0]}


def _form(states: Infos | None) -> frozenset[object] | None:
    if states is None:
        return None
    return frozenset((key, values.shape[1:], values.dtype) for key, values in states.items())


def _load(policy: Any, states: Infos | None) -> None:
    if states is not None and hasattr(policy, "set_row_states"):
        policy.set_row_states(states)
