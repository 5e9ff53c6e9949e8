"""A stand-in, in a worker, for a policy that acts in the parent."""

import pickle
from typing import Any, NamedTuple, NoReturn, Protocol

from mpsampler.data.fields import StepFields
from mpsampler.data.infos import Infos
from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.policies.interface import is_stateful
from mpsampler.policies.policy_map import PolicyMap

_OPTIONAL_METHODS = ("reset", "observe", "get_row_states", "set_row_states")


class InferenceRequest(NamedTuple):
    """Load ``states``, make the ``calls`` to reset or observe, and act on any ``observations``.

    ``policy_id`` is None outside a PolicyMap, and ``fields`` is a pickled ``StepFields``.
    """

    policy_id: Any
    fields: bytes
    states: Infos | None
    calls: list[tuple[str, tuple[Any, ...]]]
    observations: list[Array] | None


class InferenceAnswer(NamedTuple):
    actions: list[Array]
    infos: Infos
    states: Infos | None


class InferenceClient(Protocol):
    """A worker's line to the parent. Answers come in the order of the requests."""

    def ask(self, request: InferenceRequest) -> None: ...

    def answer(self) -> InferenceAnswer: ...


class RemotePolicy:
    """Has the methods that the real policy has, and keeps the state of this worker's rows.

    ``reset`` and ``observe`` return nothing, so they wait to travel with the next request.
    """

    _client: InferenceClient
    _fields: StepFields

    def __init__(self, policy: Any, policy_id: Any = None) -> None:
        self.stateless = not is_stateful(policy)
        self.methods = [name for name in _OPTIONAL_METHODS if hasattr(policy, name)]
        self._id = policy_id
        self._states: Infos | None = None
        self._calls: list[tuple[str, tuple[Any, ...]]] = []
        self._asked_ahead = 0

    def connect(self, client: InferenceClient) -> None:
        self._client, self._asked_ahead = client, 0

    def bind(self, fields: StepFields) -> None:
        self._fields, self._pickled_fields = fields, pickle.dumps(fields)

    def ask_ahead(self, observations: list[Array]) -> None:
        """Send the observations of a later ``get_actions`` now, and go on with other work."""
        self._ask(observations)
        self._asked_ahead += 1

    def get_actions(self, observations: Nest) -> tuple[Nest, Infos]:
        if self._asked_ahead:
            self._asked_ahead -= 1
        else:
            self._ask(list(leaves(observations)))
        actions, infos, self._states = self._client.answer()
        return self._fields.action.nest(actions), infos

    def _ask(self, observations: list[Array] | None) -> None:
        calls, self._calls = self._calls, []
        fields = self._pickled_fields
        self._client.ask(InferenceRequest(self._id, fields, self._states, calls, observations))

    def _reset(self, do_resets: Array) -> None:
        self._calls.append(("reset", (do_resets,)))

    def _observe(self, actions: Nest, rewards: Array) -> None:
        self._calls.append(("observe", (actions, rewards)))

    def _get_row_states(self) -> Infos:
        if self._calls or self._states is None:
            self._ask(None)
            self._states = self._client.answer().states
        return self._states or {}

    def _set_row_states(self, states: Infos) -> None:
        self._states = states

    def __getattr__(self, name: str) -> Any:
        if name in _OPTIONAL_METHODS and name in self.methods:
            return getattr(self, f"_{name}")
        raise AttributeError(f'With inference="parent", workers cannot reach the policy\'s {name}.')

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            'With inference="parent" a policy cannot be copied for each agent. Give a policy that '
            "has state get_row_states and set_row_states."
        )


def stand_in_for(agent: Any) -> RemotePolicy | PolicyMap:
    if not isinstance(agent, PolicyMap):
        return RemotePolicy(agent)
    policies = {key: RemotePolicy(policy, key) for key, policy in agent.policies.items()}
    return PolicyMap(policies, agent.mapping_fn)
