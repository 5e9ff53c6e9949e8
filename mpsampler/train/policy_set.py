"""A trainer's policies and filters, and the agents that they play."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.spaces import Box

from mpsampler import EnvSpec, MeanStdFilter, PolicyMap
from mpsampler.seeding.generators import derive
from mpsampler.train.config.keys import ConfigError, resolve
from mpsampler.train.envs import TrainingEnv, as_mapping_function
from mpsampler.train.policies import Policy, Weights
from mpsampler.train.rllib.fixed_policies import adapted

_log = logging.getLogger("mpsampler")

DEFAULT_POLICY_ID = "default"
RLLIB_POLICY_ID = "default_policy"

_POLICY_DEFAULTS: dict[str, Any] = {"run": None, "agent": None, "config": None}

#: From an algorithm's name, the spaces, a policy's own config, that config's key and a seed.
PolicyBuilder = Callable[[str, EnvSpec, Mapping[str, Any], str, int], Policy]


class ByPolicy(dict[str, Any]):
    """A dict by policy id, in which RLlib's name for the single policy finds it too."""

    def __missing__(self, key: str) -> Any:
        if key == RLLIB_POLICY_ID and DEFAULT_POLICY_ID in self:
            return self[DEFAULT_POLICY_ID]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        has = super().__contains__
        return has(key) or (key == RLLIB_POLICY_ID and has(DEFAULT_POLICY_ID))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class PolicySet:
    """The policies that ``config["multiagent"]`` asks for; by default one for all agents.

    Attributes:
        policies: Every policy by id, including the user's own fixed ones.
        networks: Those whose weights the trainer keeps.
        own_configs: For each of those, the keys that its entry in the config changes.
        trained: Those that it learns.
        filters: By policy id, once they have seen data. None if observations are not filtered.
    """

    def __init__(
        self, algorithm: str, config: Mapping[str, Any], env: TrainingEnv, build: PolicyBuilder
    ) -> None:
        self.env = env
        settings = config["multiagent"]
        wanted = settings["policies"] or {DEFAULT_POLICY_ID: None}
        if not env.multi_agent:
            if list(wanted) not in ([DEFAULT_POLICY_ID], [RLLIB_POLICY_ID]) or (
                settings["policy_mapping_fn"] and not settings["policies"]
            ):
                raise ConfigError(
                    "The config key 'multiagent' needs a PettingZoo env, or one that returns "
                    "dicts with '__all__'."
                )
            wanted = {DEFAULT_POLICY_ID: next(iter(wanted.values()))}
        self._mapping = as_mapping_function(
            settings["policy_mapping_fn"], list(wanted), list(env.specs)
        )
        if settings["policy_mapping_fn"] and list(wanted) == [DEFAULT_POLICY_ID]:
            self._mapping = functools.partial(_without_alias, self._mapping)
        self._warned = False
        self.own_configs: dict[str, Mapping[str, Any]] = {}
        self.policies: dict[str, Any] = ByPolicy()
        self.networks: dict[str, Policy] = {}
        own = []
        for policy_id, entry in wanted.items():
            key = f"multiagent.policies.{policy_id}"
            if not isinstance(policy_id, str):
                raise ConfigError(f"The config key {key!r} must be a string. Put it in quotes.")
            spec = None
            if isinstance(entry, tuple):
                entry, spec = self._from_tuple(policy_id, entry, key)
            if callable(entry) or hasattr(entry, "get_actions") or hasattr(entry, "get_action"):
                self.policies[policy_id] = entry
                continue
            entry = resolve(_POLICY_DEFAULTS, {} if entry is None else entry, prefix=f"{key}.")
            run = algorithm if entry["run"] is None else str(entry["run"])
            if run == algorithm:
                own.append(policy_id)
            spec, seed = (
                spec or self._spec(policy_id, entry["agent"]),
                derive(config["seed"], policy_id),
            )
            self.own_configs[policy_id] = entry["config"] or {}
            network = build(run, spec, self.own_configs[policy_id], f"{key}.config", seed)
            self.policies[policy_id] = self.networks[policy_id] = network
        self._of_other_algorithms = self.networks.keys() - own
        chosen = own if settings["policies_to_train"] is None else settings["policies_to_train"]
        chosen = list(map(self._own_name, chosen))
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
        if isinstance(weights, Mapping):
            weights = {self._own_name(key): own for key, own in weights.items()}
        if not isinstance(weights, Mapping) or not weights.keys() <= self.networks.keys():
            raise ValueError(f"Weights must be a dict with keys from {list(self.networks)}.")
        for policy_id, own in weights.items():
            try:
                self.networks[policy_id].check_weights(own)
            except ValueError as error:
                if policy_id not in self._of_other_algorithms:
                    raise
                raise ValueError(
                    f"{error} Another algorithm's policy has that algorithm's default 'model', "
                    f"unless its own config in 'multiagent.policies.{policy_id}' gives one."
                ) from None
        for policy_id, own in weights.items():
            self.networks[policy_id].set_param_values(own)

    def signatures(self) -> dict[str, dict[str, Any]]:
        filtered = {"observation_filter": self.filters is not None}
        return {policy_id: own.signature() | filtered for policy_id, own in self.networks.items()}

    def choose(self, policy_id: str | None) -> str:
        """``policy_id`` if there is such a policy; by default the only one that is trained."""
        if policy_id is None and len(self.trained) == 1:
            return next(iter(self.trained))
        if policy_id is None or self._own_name(policy_id) not in self.policies:
            raise ValueError(f"policy_id must be one of {list(self.policies)}, not {policy_id!r}.")
        return self._own_name(policy_id)

    def choose_network(self, policy_id: str | None) -> str:
        policy_id = self.choose(policy_id)
        if policy_id not in self.networks:
            raise ValueError(f"{policy_id!r} is your own fixed policy. Use get_policy to reach it.")
        return policy_id

    def get_state(self, *, warn: bool = True) -> dict[str, Any]:
        if warn:
            self._warn_of_wrappers()
        filters = {key: own.state_dict() for key, own in (self.filters or {}).items()}
        return {"policies": self.signatures(), "weights": self.weights(), "filters": filters}

    def set_state(self, state: Mapping[str, Any], *, warn: bool = True) -> None:
        """Raises ``ValueError`` if the state does not fit, and may by then have taken part."""
        saved = state["policies"]
        _check_same("policies", sorted(saved), sorted(self.networks))
        for policy_id, network in self.networks.items():
            network.adopt(saved[policy_id])
        for policy_id, signature in self.signatures().items():
            for key, own in signature.items():
                _check_same(key, saved[policy_id].get(key, own), own)
        self.set_weights(state["weights"])
        if self.filters is not None:
            saved_filters = state["filters"].items()
            self.filters = {key: MeanStdFilter.from_state_dict(own) for key, own in saved_filters}
        if warn:
            self._warn_of_wrappers()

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

    def _own_name(self, policy_id: str) -> str:
        is_alias = policy_id == RLLIB_POLICY_ID and policy_id not in list(self.policies)
        return DEFAULT_POLICY_ID if is_alias else policy_id

    def _warn_of_wrappers(self) -> None:
        if self.env.running_statistics and not self._warned:
            self._warned = True
            _log.warning(
                "A checkpoint does not hold the running statistics of %s, which start anew in "
                "each env that is built. Use the config's 'observation_filter' and PPO's "
                "'normalize_rewards' instead: those are saved.",
                " and ".join(self.env.running_statistics),
            )

    def _from_tuple(self, policy_id: str, entry: Any, key: str) -> tuple[Any, EnvSpec]:
        """RLlib's ``(class, observation_space, action_space, config)`` as an entry and spaces."""
        if len(entry) != 4:
            raise ConfigError(
                f"The config key {key!r} must have four items: a class or None, the observation "
                "space, the action space and a config."
            )
        kind, observations, actions, config = entry
        if observations is None or actions is None:
            known = self._spec(policy_id, None)
            observations = known.observation_space if observations is None else observations
            actions = known.action_space if actions is None else actions
        spec = EnvSpec(observations, actions)
        fits = (_have_same_shapes(spec, own) for own in self.env.specs.values())
        if not (self.env.spaces_from_policies or any(fits)):
            raise ConfigError(
                f"The config key {key!r} observes {observations} and acts in {actions}, but no "
                f"agent of the env does."
            )
        if kind is None or isinstance(kind, str) or hasattr(kind, "training_step"):
            return {"run": getattr(kind, "name", kind), "config": config}, spec
        if not isinstance(kind, type) or issubclass(kind, Policy):
            raise ConfigError(
                f"The config key {key!r} must start with None, a trainer's class or name, or the "
                f"class of a fixed policy of your own, not {kind!r}."
            )
        build: Callable[..., Any] = kind
        return adapted(build(observations, actions, config or {}), observations), spec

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


def _without_alias(mapping: Callable[[Any], str], agent: Any) -> str:
    return DEFAULT_POLICY_ID if (policy_id := mapping(agent)) == RLLIB_POLICY_ID else policy_id


def _have_same_shapes(a: EnvSpec, b: EnvSpec) -> bool:
    """Scripts often give looser bounds for observations than their env does."""
    ours, theirs = a.observation_space, b.observation_space
    loosely = isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape
    return (loosely or ours == theirs) and a.action_space == b.action_space


def _check_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"it has {what} {saved}, where this env and config have {own}.")
