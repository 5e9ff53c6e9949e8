"""A stand-in, in a worker, for a policy that acts in the parent."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, NoReturn

from mpsampler.data.fields import StepFields
from mpsampler.data.infos import Infos, block
from mpsampler.data.layout import Table
from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.policies import devices
from mpsampler.policies.interface import remembers
from mpsampler.policies.policy_map import PolicyMap

_OPTIONAL_METHODS = ("reset", "observe", "get_row_states", "set_row_states")

#: A request in the tables has the word ``tables * TABLES_UNIT + rows``.
TABLES_UNIT = 1 << 32
_NO_TABLES = -1

#: A policy's id in its PolicyMap, and its number in the roster.
PolicyKey = tuple[Hashable, int]


class InferenceRequest(NamedTuple):
    """Load ``states``, make the ``calls`` to reset or observe, and act on any ``observations``.

    ``policy_id`` is None outside a PolicyMap, and ``added`` is that policy's number in the roster.
    ``leaving`` have been replaced or removed, but the worker's running episodes may ask for them.
    """

    policy_id: Hashable
    fields: StepFields
    states: Infos | None
    calls: Sequence[tuple[str, tuple[Nest, ...]]]
    observations: list[Array] | None
    added: int = 0
    leaving: frozenset[PolicyKey] = frozenset()


class InferenceAnswer(NamedTuple):
    """``tables`` is the number of those that may take this policy's next requests."""

    actions: list[Array]
    infos: Infos
    states: Infos | None
    tables: int = 0


class InferenceColumns(NamedTuple):
    """One policy's tables in the exchange, for the requests and answers that fit them.

    Attributes:
        answers: The actions, and then the infos under their keys.
        states: Whether the policy is to observe a step first, that step's reward and actions, and
            then the row states under their keys. The parent overwrites those with the next ones.
    """

    observations: Table | None = None
    answers: Table | None = None
    states: Table | None = None


class RemotePolicy:
    """Has the methods that the real policy has, and keeps the state of this worker's rows.

    ``reset`` and ``observe`` return nothing, so they wait to travel with the next request. A call
    ends with one only if it records row states. So without those, ``observe`` does not wait, or
    the next call's parameters would take this one's last step.
    """

    _answer: Callable[[InferenceRequest, int], InferenceAnswer]
    _fields: StepFields
    _added = 0  # stored stand-ins may lack it
    _tables = 0
    leaving: frozenset[PolicyKey] = frozenset()

    def __init__(self, policy: object, policy_id: Hashable = None, added: int = 0) -> None:
        self.stateless = not remembers(policy)
        self.methods = optional_methods(policy)
        self._id, self._added = policy_id, added
        # Without a reset to make its rows, a worker would start from those of the last to act.
        self._states = None if "reset" in self.methods else states_of(policy)
        self._calls: list[tuple[str, tuple[Nest, ...]]] = []

    @property
    def key(self) -> PolicyKey:
        return self._id, self._added

    def connect(self, answer: Callable[[InferenceRequest, int], InferenceAnswer]) -> None:
        self._answer = answer

    def bind(self, fields: StepFields) -> None:
        self._fields, self._tables = fields, 0

    def get_actions(self, observations: Nest) -> tuple[Nest, Infos]:
        if self._lacks_states():
            self._tables = _NO_TABLES  # in which the parent would look for states
        actions, infos, self._states, self._tables = self._ask(list(leaves(observations)))
        return self._fields.action.nest(actions), infos

    def _ask(self, observations: list[Array] | None) -> InferenceAnswer:
        calls, self._calls = self._calls, []
        request = InferenceRequest(
            self._id, self._fields, self._states, calls, observations, self._added, self.leaving
        )
        try:
            return self._answer(request, self._tables)
        except BaseException:
            if self._lacks_states():  # the first reset makes the rows, and is not asked for twice
                self._calls = calls
            raise

    def _lacks_states(self) -> bool:
        return self._states is None and "get_row_states" in self.methods

    def _reset(self, do_resets: Array) -> None:
        self._calls.append(("reset", (do_resets,)))

    def _observe(self, actions: Nest, rewards: Array) -> None:
        self._calls.append(("observe", (actions, rewards)))
        if "get_row_states" not in self.methods:
            self._ask(None)

    def _get_row_states(self) -> Infos:
        if self._calls or self._states is None:
            self._states = self._ask(None).states
        return self._states or {}

    def _set_row_states(self, states: Infos) -> None:
        self._states = states

    def __getattr__(self, name: str) -> object:
        if name in _OPTIONAL_METHODS and name in self.methods:
            return getattr(self, f"_{name}")
        raise AttributeError(f'With inference="parent", workers cannot reach the policy\'s {name}.')

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_answer"}

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            'With inference="parent" a policy cannot be copied for each agent. Give a policy that '
            "has state get_row_states and set_row_states."
        )


def optional_methods(policy: object) -> list[str]:
    return [name for name in _OPTIONAL_METHODS if hasattr(policy, name)]


def states_of(policy: object) -> Infos | None:
    if not hasattr(policy, "get_row_states"):
        return None
    states = devices.to_host(policy.get_row_states())
    return {key: block("row state", key, values, len(values)) for key, values in states.items()}


def stand_in_for(agent: object) -> RemotePolicy | PolicyMap:
    if not isinstance(agent, PolicyMap):
        return RemotePolicy(agent)
    return agent.with_policies({key: RemotePolicy(own, key) for key, own in agent.policies.items()})
