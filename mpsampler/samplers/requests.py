"""Turning a call's updates into a request, which may have to wait behind others."""

import contextlib
import itertools
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from time import perf_counter

from mpsampler.policies.interface import is_policy
from mpsampler.policies.map_update import Removal
from mpsampler.pool.context import Filters
from mpsampler.pool.desired_state import DesiredState
from mpsampler.pool.stats import Meter
from mpsampler.samplers.call_queue import CallQueue
from mpsampler.samplers.collect import Collector, Request
from mpsampler.samplers.freezing import Freezer
from mpsampler.seeding.generators import derive


class Requests:
    """Makes one sampler's requests, each for the state that those before it will leave."""

    def __init__(self, collector: Collector, freezer: Freezer, calls: CallQueue) -> None:
        self.freezer = freezer
        self._collector, self._pool, self._calls = collector, collector.pool, calls
        self._submitted: DesiredState | None = None
        self._private_copies = 0

    @property
    def expected(self) -> DesiredState:
        """The state after all that has been submitted."""
        submitted = self._submitted
        return submitted if submitted and self._calls.busy else self._pool.versions.current

    def make(
        self, agent_update: object, env_update: object, *, background: bool = False
    ) -> Request:
        """The updates as they are now. During ``background`` work the caller may change them."""
        pool, meter = self._pool, Meter()
        pool.check_open()
        meter.allocated_before = pool.segments.allocated
        state, form = self.expected, self._collector.form
        if form.multi_agent and form.built_in:
            agent_update = self.freezer.for_multi_agent_envs(agent_update, state)
        if self._collector.filters is not None and self.freezer.knows_agents:
            _check_added_have_filters(agent_update, state, self._collector.filters)
        if (server := self._collector.server) is None:
            changes = self.freezer.changes(agent_update, env_update, state)
        else:
            seed = self._copy_seed() if background and pool.backend.parallel else None
            changes = self.freezer.changes_in_parent(agent_update, env_update, state, seed)
            if form.multi_agent and changes.agents:
                server.note_departures(state, state.after(changes))
        if env_update is not None:
            self._note_registry()
        meter.serialising = perf_counter() - meter.started
        return Request(changes, meter)

    def submit(self, agent_update: object, env_update: object) -> Request:
        request = self.make(agent_update, env_update, background=True)
        keep_parameters(request)
        self._submitted = self.expected.after(request.changes)
        return request

    def update_stream(self, agent_update: object, env_update: object = None) -> None:
        if env_update is not None:
            self._collector.form.check_stream_update()
        if agent_update is not None:
            request = self.make(agent_update, env_update, background=True)
            keep_parameters(request)
            self._collector.update(request.changes)
        elif env_update is not None:  # the copy of a policy in the parent stays as it is
            self._note_registry()
            self._collector.update(self.freezer.changes(None, env_update, self.expected))

    def add_policy(self, policy_id: Hashable, policy: object) -> None:
        if not is_policy(policy):
            raise TypeError(f"add_policy needs a policy, not {reprlib.repr(policy)}.")
        if not (self.freezer.knows_agents and all(own.roster for own in self.expected.workers)):
            raise TypeError(
                "add_policy needs a PolicyMap, in workers that keep the built-in update_agent."
            )
        with self._updated({policy_id: policy}):
            pass

    def remove_policy(self, policy_id: Hashable) -> None:
        with self._updated(Removal(policy_id)):
            self._collector.drop_filter(policy_id)

    @contextlib.contextmanager
    def _updated(self, agent_update: object) -> Iterator[None]:
        """Put an update in force outside a call. No other call starts until the block has ended."""
        if self._calls.is_streaming:
            self.update_stream(agent_update)
            yield
        else:
            with self._calls, self._calls.in_order():
                self._collector.update(self.make(agent_update, None).changes)
                yield

    def _note_registry(self) -> None:
        if self._pool.context is not None:
            self._pool.registry = (self._pool.registry or self._pool.context).extended()

    def _copy_seed(self) -> int:
        self._private_copies += 1
        return derive(self._pool.seed, "private copy", self._private_copies)


def _check_added_have_filters(update: object, state: DesiredState, filters: Filters) -> None:
    """Only the caller knows how the observations were scaled that a new policy has learnt from."""
    updates = update if isinstance(update, list) else itertools.repeat(update)
    for own, worker in zip(updates, state.workers, strict=False):  # the freezer checks the length
        if worker.roster is None or not isinstance(own, Mapping):
            continue
        for key, value in own.items():
            if key not in worker.roster and key not in filters.by_policy and is_policy(value):
                raise ValueError(
                    f"The new policy {key!r} has no observation filter. Assign one first, with "
                    f"sampler.observation_filter |= {{{key!r}: ...}}. A snapshot needs that of "
                    "the policy that it copies, and an untrained policy MeanStdFilter()."
                )


def keep_parameters(request: Request) -> None:
    """The request goes on in the background, where the caller's policy is not ours to change."""
    if request.changes.policy is not None:
        request.changes.policy.undo = None
