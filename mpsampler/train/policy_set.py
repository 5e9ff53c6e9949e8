"""A trainer's policies and filters, and the agents that they play."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from mpsampler import EnvSpec, MeanStdFilter, PolicyMap
from mpsampler.envs.seeding import derive
from mpsampler.train.config import ConfigError, resolve
from mpsampler.train.envs import TrainingEnv
from mpsampler.train.policies import Policy, Weights

DEFAULT_POLICY_ID = "default"

_POLICY_DEFAULTS: dict[str, Any] = {"run": None, "agent": None, "config": None}

#: From an algorithm's name, the spaces, a policy's own config, that config's key and a seed.
PolicyBuilder = Callable[[str, EnvSpec, Mapping[str, Any], str, int], Policy]


class PolicySet:
    """The policies that ``config["multiagent"]`` asks for; by default one for all agents.

    Attributes:
        policies: Every policy by id, including the user's own fixed ones.
        networks: Those whose weights the trainer keeps.
        trained: Those that it learns.
        filters: By policy id, once they have seen data. None if observations are not filtered.
    """

    def __init__(
        self, algorithm: str, config: Mapping[str, Any], env: TrainingEnv, build: PolicyBuilder
    ) -> None:
        self.env = env
        settings = config["multiagent"]
        wanted = settings["policies"] or {DEFAULT_POLICY_ID: None}
        if not env.multi_agent and (settings["policies"] or settings["policy_mapping_fn"]):
            raise ConfigError("The config key 'multiagent' needs a PettingZoo env.")
        self._mapping = _mapping(settings["policy_mapping_fn"], list(wanted), list(env.specs))
        self.policies: dict[str, Any] = {}
        self.networks: dict[str, Policy] = {}
        own = []
        for policy_id, entry in wanted.items():
            key = f"multiagent.policies.{policy_id}"
            if not isinstance(policy_id, str):
                raise ConfigError(f"The config key {key!r} must be a string. Put it in quotes.")
            if callable(entry) or hasattr(entry, "get_actions") or hasattr(entry, "get_action"):
                self.policies[policy_id] = entry
                continue
            entry = resolve(_POLICY_DEFAULTS, {} if entry is None else entry, prefix=f"{key}.")
            run = algorithm if entry["run"] is None else str(entry["run"])
            if run == algorithm:
                own.append(policy_id)
            spec, seed = self._spec(policy_id, entry["agent"]), derive(config["seed"], policy_id)
            network = build(run, spec, entry["config"] or {}, f"{key}.config", seed)
            self.policies[policy_id] = self.networks[policy_id] = network
        chosen = own if settings["policies_to_train"] is None else settings["policies_to_train"]
        if not chosen or not set(chosen) <= set(own):
            raise ConfigError(
                f"The config key 'multiagent.policies_to_train' is {chosen}, but must name some "
                f"of the policies that {algorithm} can train: {own}."
            )
        self.trained: dict[str, Policy] = {
            policy_id: self.networks[policy_id] for policy_id in chosen
        }
        self.filters: dict[str, MeanStdFilter] | None = None
        if config["observation_filter"] != "NoFilter":
            self.filters = {}
            if others := [policy_id for policy_id in wanted if policy_id not in own]:
                raise ConfigError(
                    f"The config key 'observation_filter' would also change what {others} see, "
                    "which were not trained with this trainer's statistics."
                )

    def agent(self, *, explore: bool, reports_value: bool = False) -> Any:
        """A copy of the policies, for a sampler."""
        policies = dict(self.policies)
        for policy_id, network in self.networks.items():
            policies[policy_id] = twin = copy.deepcopy(network)
            twin.explore, twin.reports_value = explore, reports_value
        if self.env.multi_agent:
            return PolicyMap(policies, self._mapping)
        return policies[DEFAULT_POLICY_ID]

    def weights(self) -> dict[str, Weights]:
        return {policy_id: own.get_param_values() for policy_id, own in self.networks.items()}

    def as_update(self, weights: Mapping[str, Weights]) -> Any:
        """Weights by policy id, in the form that a sampler with ``agent()`` takes."""
        return dict(weights) if self.env.multi_agent else weights[DEFAULT_POLICY_ID]

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Nothing changes unless all of them fit."""
        if not isinstance(weights, Mapping) or not weights.keys() <= self.networks.keys():
            raise ValueError(f"Weights must be a dict with keys from {list(self.networks)}.")
        for policy_id, own in weights.items():
            self.networks[policy_id].check_weights(own)
        for policy_id, own in weights.items():
            self.networks[policy_id].set_param_values(own)

    def signatures(self) -> dict[str, dict[str, Any]]:
        filtered = {"observation_filter": self.filters is not None}
        return {policy_id: own.signature() | filtered for policy_id, own in self.networks.items()}

    def choose(self, policy_id: str | None) -> str:
        """``policy_id`` if there is such a policy; by default the only one that is trained."""
        if policy_id is None and len(self.trained) == 1:
            return next(iter(self.trained))
        if policy_id is None or policy_id not in self.policies:
            raise ValueError(f"policy_id must be one of {list(self.policies)}, not {policy_id!r}.")
        return policy_id

    @property
    def sampler_filter(self) -> Any:
        """The filters in the form of a sampler's ``observation_filter``."""
        if self.filters is None or self.env.multi_agent:
            return self.filters
        return self.filters.get(DEFAULT_POLICY_ID, MeanStdFilter())

    @sampler_filter.setter
    def sampler_filter(self, value: Any) -> None:
        self.filters = (
            value if value is None or self.env.multi_agent else {DEFAULT_POLICY_ID: value}
        )

    def _spec(self, policy_id: str, agent: Any) -> EnvSpec:
        specs = self.env.specs
        if agent is not None:
            found = [spec for name, spec in specs.items() if name == agent]
        else:
            found = list(specs.values())
            if any(spec != found[0] for spec in found):
                found = [spec for name, spec in specs.items() if self._mapping(name) == policy_id]
        if not found or any(spec != found[0] for spec in found):
            raise ConfigError(
                f"The spaces of the policy {policy_id!r} are unclear. In 'multiagent.policies', "
                f"give agents with different spaces different policies, each with an 'agent' "
                f"from {list(specs)}."
            )
        return found[0]


def _mapping(given: Any, policy_ids: list[str], agents: list[Any]) -> Any:
    if callable(given):
        return given
    if given is None and len(policy_ids) == 1:
        return lambda agent: policy_ids[0]
    table = {policy_id: policy_id for policy_id in policy_ids} if given is None else given
    if lost := [agent for agent in agents if table.get(agent) not in policy_ids]:
        raise ConfigError(
            f"The config key 'multiagent.policy_mapping_fn' must map {lost} to one of {policy_ids}."
        )
    return table.get
