"""The methods by which a trainer's user reaches its policies."""

from collections.abc import Iterable, Mapping
from typing import Any

from mpsampler.store.files import PathLike
from mpsampler.train.policies import Weights
from mpsampler.train.policy_set import ByPolicy, PolicySet


class Acting:
    """The part of ``Trainer`` that needs no workers."""

    _config: dict[str, Any]
    _policies: PolicySet

    def compute_action(
        self,
        observation: Any,
        explore: bool | None = None,
        policy_id: str | None = None,
        *,
        state: list[Any] | None = None,
        prev_action: Any = None,
        prev_reward: float | None = None,
        info: Any = None,
        full_fetch: bool = False,
    ) -> Any:
        """The action for one observation, as the env gave it.

        If the env puts an action mask in its info, give a dict with the keys "observation" and
        "action_mask".

        Args:
            explore: Whether to act as in training. By default only if the config's is true.
            state: What a recurrent policy needs, starting from its ``get_initial_state()``. As in
                RLlib, it may also be the second argument.
            info: Not used; RLlib's callers pass it.

        Returns:
            The action; or with ``state`` or ``full_fetch``, the action, the next state and a dict
            of the policy's infos.
        """
        if isinstance(explore, list | tuple):
            state, explore = explore, None
        policy = self._policies.networks[self._policies.choose_network(policy_id)]
        if state is None and policy.get_initial_state():
            raise ValueError(
                "This policy has an LSTM, but got no state. Pass state=policy.get_initial_state() "
                "at an episode's start, and then the state that each call returns."
            )
        preprocess = self._policies.env.preprocess
        result = policy.compute_single_action(
            observation if preprocess is None else preprocess(observation),
            state,
            prev_action=prev_action,
            prev_reward=prev_reward,
            explore=bool(self._config["explore"] if explore is None else explore),
            observation_filter=policy.observation_filter,
        )
        return result if full_fetch or state is not None else result[0]

    compute_single_action = compute_action

    def get_policy(self, policy_id: str | None = None) -> Any:
        """The live policy, which any sampler takes. It expects filtered observations."""
        return self._policies.policies[self._policies.choose(policy_id)]

    def get_weights(self, policies: Iterable[str] | None = None) -> dict[str, Weights]:
        """Copies of the weights of those policies, or of all, by policy id.

        Each is a dict of arrays. Its attribute ``observation_filter`` takes the policy's filter
        along to ``set_weights``.
        """
        own = self._policies
        wanted = [policies] if isinstance(policies, str) else policies
        keys = own.networks if wanted is None else wanted
        return ByPolicy({key: own.weights_with_filter(own.choose_network(key)) for key in keys})

    def set_weights(self, weights: Mapping[str, Weights]) -> None:
        """Take weights by policy id, for some or all policies. Plain dicts keep the filter.

        Raises:
            ValueError: If some do not fit, or were learnt with another ``observation_filter``
                setting than this trainer learns them with. Nothing has then changed.
        """
        self._policies.set_weights(weights)
        self._weights_changed()

    def export_model(self, directory: PathLike, policy_id: str | None = None) -> str:
        """Write the greedy policy and its filter for use without mpsampler; return the path.

        Raises:
            FileExistsError: If ``directory`` already holds a model.
        """
        policy = self._policies.networks[self._policies.choose_network(policy_id)]
        return str(policy.export_model(directory, policy.observation_filter))

    export_policy_model = export_model

    def _weights_changed(self) -> None:
        """Tell whatever acts with a copy of the policies."""
