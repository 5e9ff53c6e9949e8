"""Driving a policy whose row i is always env i."""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError, StepFields, duplicate
from mpsampler.data.infos import InfoLog, Infos, block
from mpsampler.data.nest import Array, Nest, take
from mpsampler.policies import devices, interface
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.policies.remote import RemotePolicy
from mpsampler.seeding.generators import RandomSource

#: One for each row.
Rewards = list[float] | Array


class PolicyRunner:
    """Runs a policy on the rows of one worker, and checks and copies what it returns."""

    def __init__(self, policy: Any, fields: StepFields, n: int) -> None:
        if isinstance(policy, PolicyMap):
            raise TypeError("A PolicyMap needs a PettingZoo env.")
        if isinstance(policy, RemotePolicy):
            policy.bind(fields)
        self.policy = policy
        self.n = n
        self.fields = fields
        self._stateless = bool(getattr(policy, "stateless", False))
        single = fields.action.single
        self._act = interface.batched(policy, nested=not single or single.dtype.hasobject)
        self._reset = interface.resetter(policy, one_row=n == 1 or self._act is None)
        self._observe = getattr(policy, "observe", None)
        self._copies = [policy]
        if self._act is None and n > 1 and interface.is_stateful(policy):
            self._copy_for_each_row()
        self.acts_in_batches = self._act is not None
        self.observes = self._observe is not None
        self.reports_states = hasattr(policy, "get_row_states")
        self._swaps_states = self.reports_states and hasattr(policy, "set_row_states")
        self.follows_episodes = self._reset is not None or self.reports_states
        self._generators: list[RandomSource] | None = None
        self._started = False

    @property
    def generators(self) -> list[RandomSource]:
        if self._generators is None:
            self._generators = interface.generators_of(self._copies)
        return self._generators

    def set_parameters(self, params: object) -> None:
        self._generators = None  # parameters may bring new ones
        for policy in self._copies[1:]:
            interface.set_parameters(policy, copy.deepcopy(params))
        interface.set_parameters(self.policy, params)

    def start_episodes(self, rows: list[int], *, everywhere: bool) -> None:
        """Tell the policy which rows begin an episode. A new policy has no state for any row."""
        if self._reset is not None and (rows or not self._started):
            do_resets = np.full(self.n, everywhere or not self._started)
            do_resets[rows] = True
            self._reset(do_resets)
        self._started = True

    def row_states(self, n: int | None = None) -> Infos:
        """A copy of what the policy remembers for each row."""
        n = (n or self.n) // len(self._copies)
        states = [
            {key: block("row state", key, values, n) for key, values in p.get_row_states().items()}
            for p in self._copies
        ]
        return {key: np.concatenate([own[key] for own in states]) for key in states[0]}

    def act_for(
        self, observations: list[Array], active: Array, infos: InfoLog, position: int
    ) -> list[Array]:
        """Like ``act_on`` for all rows, when those outside ``active`` hold nothing valid."""
        if not self._stateless:  # row i stays env i, and idle rows borrow a real observation
            source = np.full(self.n, active[0])
            source[active] = active
            return self.act_on(
                [array.take(source, 0) for array in observations], self.n, infos, position
            )
        observations = [array.take(active, 0) for array in observations]
        actions = self.act_on(observations, len(active), infos, position, active)
        spread = self.fields.action.empty(self.n)
        for full, array in zip(spread, actions, strict=True):
            full.fill(0)
            full[active] = array
        return spread

    def act_on(
        self, arrays: list[Array], n: int, infos: InfoLog, position: int, rows: Array | None = None
    ) -> list[Array]:
        """Actions for ``n`` observations, whose infos go at ``position`` plus their ``rows``."""
        if self._act is None:
            every = range(n) if rows is None else rows.tolist()
            return self._act_row_by_row(arrays, every, infos, [position + row for row in every])
        actions, blocks = self.act(arrays, n)
        for key, values in blocks.items():
            if rows is None:
                infos.add_block(position, key, values)
            else:
                infos.add_scattered(rows + position, key, values)
        return actions

    def act(self, arrays: list[Array], n: int) -> tuple[list[Array], Infos]:
        """Actions for ``n`` observations, and their infos as blocks for an ``InfoLog``."""
        if self._act is None:
            log = InfoLog()
            return self._act_row_by_row(arrays, range(n), log, range(n)), log.as_blocks(n)
        fields = self.fields.observation
        result = self._act(arrays[0] if fields.single else fields.nest(arrays))
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = interface.unpack_pair("get_actions", result)
        actions, infos = result if type(result[0]) is np.ndarray else devices.to_host(result)
        blocks = {}
        for key, values in infos.items():
            blocks[key] = block("agent_infos", key, values, n)
        return self.fields.action.many(actions, n), blocks

    def check_rows_can_wait(self) -> None:
        """Refuse a policy that cannot act for some rows and leave the others as they are."""
        if interface.remembers(self.policy) and not (
            self._swaps_states or len(self._copies) == self.n
        ):
            raise TypeError(
                "With concurrent_envs the policy acts for whichever envs are ready, so one that "
                "has reset or observe also needs get_row_states and set_row_states. If it "
                "remembers nothing, give it stateless = True."
            )

    def act_for_some(
        self, observations: list[Array], rows: Array, infos: InfoLog, positions: Array
    ) -> list[Array]:
        """Actions for just these rows, whose infos go at ``positions``."""
        arrays = [array.take(rows, 0) for array in observations]
        with self._only(rows):
            if self._act is None:
                return self._act_row_by_row(arrays, rows.tolist(), infos, positions.tolist())
            actions, blocks = self.act(arrays, len(rows))
        for key, values in blocks.items():
            infos.add_scattered(positions, key, values)
        return actions

    def observe_for_some(self, actions: Nest, rewards: Rewards, rows: Array) -> None:
        """Like ``observe``, when only these rows have stepped."""
        if len(self._copies) > 1:
            for row in rows.tolist():
                own = np.array(rewards[row : row + 1], np.float64)
                self._copies[row].observe(take(actions, slice(row, row + 1)), own)
            return
        with self._only(rows):
            self.observe(take(actions, rows), np.take(rewards, rows))

    @contextlib.contextmanager
    def _only(self, rows: Array) -> Iterator[None]:
        """In the block, a policy with row states has those of these rows alone."""
        if not self._swaps_states or len(self._copies) > 1:
            yield
            return
        states = self.row_states()
        self.policy.set_row_states({key: values[rows] for key, values in states.items()})
        try:
            yield
            new = self.row_states(len(rows))
            if _shapes(new) != _shapes(states):
                raise DataError(
                    f"the policy's row states have changed from {_shapes(states)} to "
                    f"{_shapes(new)}, but with concurrent_envs all rows need the same keys and "
                    "shapes. Keep a state that grows in an array of objects."
                )
            for key, values in new.items():
                states[key] = states[key].astype(np.result_type(states[key], values), copy=False)
                states[key][rows] = values
        finally:
            self.policy.set_row_states(states)

    def copy_of(self, actions: list[Array]) -> Nest:
        return self.fields.action.nest([duplicate(array) for array in actions])

    def observe(self, actions: Nest, rewards: Rewards) -> None:
        assert self._observe is not None
        self._observe(actions, np.array(rewards, np.float64))

    def _act_row_by_row(
        self, arrays: list[Array], rows: Sequence[int], infos: InfoLog, positions: Sequence[int]
    ) -> list[Array]:
        observations, actions = (
            self.fields.observation.nest(arrays),
            self.fields.action.empty(len(rows)),
        )
        for index, row in enumerate(rows):
            policy = self._copies[row % len(self._copies)]
            action, info = interface.act_on_one(policy, take(observations, index))
            self.fields.action.write(actions, index, action)
            if info:
                infos.add(positions[index], info)
        return actions

    def _copy_for_each_row(self) -> None:
        """A policy that acts on one observation cannot tell rows apart, so each gets its own."""
        self._copies += [copy.deepcopy(self.policy) for _ in range(self.n - 1)]
        resets = [interface.resetter(policy, one_row=True) for policy in self._copies]

        def reset(do_resets: Array) -> None:
            for row in np.flatnonzero(do_resets).tolist():
                resets[row](np.ones(1, bool))

        def observe(actions: Nest, rewards: Array) -> None:
            for row, policy in enumerate(self._copies):
                policy.observe(take(actions, slice(row, row + 1)), rewards[row : row + 1])

        self._reset = reset if self._reset else None
        self._observe = observe if self._observe else None


def _shapes(states: Infos) -> dict[Hashable, tuple[int, ...]]:
    return {key: values.shape[1:] for key, values in states.items()}
