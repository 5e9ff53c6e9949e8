"""Choosing the workers' actions in the parent, with the caller's own policy."""

import itertools
import pickle
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError
from mpsampler.data.infos import InfoLog, Infos, block
from mpsampler.errors import WorkerError
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.policies import interface
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.policies.remote import InferenceAnswer, InferenceRequest, RemotePolicy
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.desired_state import ParentPolicy
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.wire import freeze_answer
from mpsampler.samplers.gathering import BatchFormat


class InferenceServer:
    """Answers the workers' requests, as many as it can with each call of the policy."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._requests: dict[int, deque[InferenceRequest]] = defaultdict(deque)
        self._runners: dict[tuple[Any, bytes], PolicyRunner] = {}
        self._in_use: set[ParentPolicy] = set()
        self._groups = self._turn = 0
        pool.backend.on_request = self._answer_now

    def serving(self, form: BatchFormat, any_order: bool) -> Callable[..., list[tuple[int, Any]]]:
        """Begin a call. Returns what to use in place of the pool's ``poll``.

        Args:
            any_order: Whether to answer whoever is waiting. Otherwise the same workers are
                answered together and in the same order in every run, so a seeded policy repeats.
        """
        self._pool.backend.wait_for(every_worker=False)
        self._requests.clear()
        self._runners.clear()
        policy = self._pool.state.policy
        assert policy is not None
        # A worker that can ask for half of its envs at a time always has some to step. Others
        # form two groups, of which one steps while the other waits.
        halves = form.direct and not form.lockstep and min(form.n_envs.values()) > 1
        halves = halves and not RemotePolicy(policy.acting).methods
        self._groups, self._turn = 0 if any_order else 1 if halves else 2, 0
        return self._poll

    def _poll(self, *timeout: float) -> list[tuple[int, Any]]:
        while workers := self._next_group():
            self._serve(workers)
        results = []
        for worker, outcome in self._pool.poll(*timeout):
            if type(outcome) is InferenceRequest:
                self._requests[worker].append(outcome)
            else:
                self._requests[worker].clear()
                results.append((worker, outcome))
        return results

    def _next_group(self) -> list[int]:
        busy = sorted(self._pool.busy)
        if not self._groups:
            return [worker for worker in busy if self._requests[worker]]
        for turn in range(self._turn, self._turn + self._groups):
            if group := [worker for worker in busy if worker % self._groups == turn % self._groups]:
                if not all(self._requests[worker] for worker in group):
                    return []
                self._turn = turn + 1
                return group
        return []

    def _serve(self, workers: list[int]) -> None:
        together: dict[tuple[Any, ...], dict[int, InferenceRequest]] = defaultdict(dict)
        for worker in workers:
            request = self._requests[worker].popleft()
            policy = self._policy_for(worker, request)
            alone = request.observations is None or not _acts_for_many(policy)
            together[id(policy), request.fields, alone and (worker,)][worker] = request
        for requests in together.values():
            first = next(iter(requests))
            try:
                answers = self._answer(first, list(requests.values()))
            except Exception as error:
                if raised_by_signal_handler(error):
                    raise
                what = "".join(traceback.format_exception_only(error)).strip()
                what = str(error) if isinstance(error, DataError) else what
                message = f"worker {first}, in the policy, which acts in the parent: {what}"
                raise WorkerError(message, first) from error
            for worker, answer in zip(requests, answers, strict=True):
                self._pool.answer(worker, freeze_answer(answer, self._pool.segments))

    def _answer_now(self, worker: int, request: InferenceRequest) -> InferenceAnswer:
        return self._answer(worker, [request])[0]

    def _policy_for(self, worker: int, request: InferenceRequest) -> Any:
        state = self._pool.records[worker].state
        assert state is not None and state.policy is not None
        if state.policy not in self._in_use:
            self._free_old_copies()
        agent = state.policy.acting
        return agent.policies[request.policy_id] if isinstance(agent, PolicyMap) else agent

    def _free_old_copies(self) -> None:
        """Earlier states are kept for undoing, and must not each keep a copy of a large model."""
        states = [self._pool.records[worker].state for worker in self._pool.busy]
        in_use = {state.policy for state in states if state and state.policy}
        for policy in self._in_use - in_use:
            policy.acting = policy.original
        self._in_use = in_use

    def _answer(self, worker: int, requests: Sequence[InferenceRequest]) -> list[InferenceAnswer]:
        """Answer requests that are all for one policy."""
        first, policy = requests[0], self._policy_for(worker, requests[0])
        states = [_replay(policy, request) for request in requests]
        if first.observations is None:
            return [InferenceAnswer([], {}, states[0])]
        runner = self._runners.get((first.policy_id, first.fields))
        if runner is None or runner.policy is not policy:
            runner = PolicyRunner(policy, pickle.loads(first.fields), 1)
            self._runners[first.policy_id, first.fields] = runner
        every = [request.observations or [] for request in requests]
        stops = list(itertools.accumulate([len(arrays[0]) for arrays in every]))
        if stops[-1] > 1 and not _acts_in_batches(policy) and interface.is_stateful(policy):
            raise TypeError('With inference="parent", a policy with state needs get_actions.')
        if known := [own for own in states if own is not None]:
            _load(policy, {key: np.concatenate([own[key] for own in known]) for key in known[0]})
        log = InfoLog()
        observations = [np.concatenate(arrays) for arrays in zip(*every, strict=True)]
        actions = runner.act_on(observations, stops[-1], log, 0)
        infos, after = log.arrays(stops[-1]), _states_of(policy)
        return [
            InferenceAnswer(
                [array[rows] for array in actions],
                {key: values[rows] for key, values in infos.items()},
                after and {key: values[rows] for key, values in after.items()},
            )
            for rows in map(slice, [0, *stops], stops)
        ]


def _acts_in_batches(policy: Any) -> bool:
    return hasattr(policy, "get_actions") or not hasattr(policy, "get_action")


def _acts_for_many(policy: Any) -> bool:
    """Whether one call can serve several workers."""
    return _acts_in_batches(policy) or not interface.is_stateful(policy)


def _replay(policy: Any, request: InferenceRequest) -> Infos | None:
    """Make a worker's calls to reset and observe, and return the state of its rows."""
    if not request.calls and (request.states is not None or request.observations is not None):
        return request.states
    _load(policy, request.states)
    for name, arguments in request.calls:
        if name == "reset":
            interface.resetter(policy, one_row=len(arguments[0]) == 1)(*arguments)
        else:
            policy.observe(*arguments)
    return _states_of(policy)


def _load(policy: Any, states: Infos | None) -> None:
    if states is not None and hasattr(policy, "set_row_states"):
        policy.set_row_states(states)


def _states_of(policy: Any) -> Infos | None:
    if not hasattr(policy, "get_row_states"):
        return None
    states = policy.get_row_states()
    return {key: block("row state", key, values, len(values)) for key, values in states.items()}
