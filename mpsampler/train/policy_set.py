"""A trainer's policies and filters, and the agents that they play."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mpsampler import EnvSpec, MeanStdFilter, PolicyMap
from mpsampler.policies.interface import is_policy
from mpsampler.policies.policy_map import DEFAULT_POLICY_ID as DEFAULT_POLICY_ID
from mpsampler.seeding.generators import derive
from mpsampler.train import registry
from mpsampler.train.config.files import is_same
from mpsampler.train.config.keys import ConfigError, resolve
from mpsampler.train.envs import TrainingEnv
from mpsampler.train.policies import Policy, Weights
from mpsampler.train.rllib.policy_specs import as_mapping_function, is_spec, read_spec
from mpsampler.train.weights import SelfFiltering, TrainedWeights, with_clip_of

RLLIB_POLICY_ID = "default_policy"

_POLICY_DEFAULTS: dict[str, object] = {"run": None, "agent": None, "config": None}

#: From an algorithm's name, the spaces, a policy's own config, that config's key, a seed, and
#: whether that config may have keys of the user's.
PolicyBuilder = Callable[[str, EnvSpec, Mapping[str, Any], str, int, bool], Policy]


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

    Args:
        lineage: The name of the trainer, and then those of its bases.
        timestep: Gives the env steps so far.

    Attributes:
        entries: Each policy's entry in the config, oldest first.
        policies: Every policy by id, including the user's own fixed ones.
        networks: Those whose weights the trainer keeps.
        own_configs: For each of those, the keys that its entry in the config changes.
        trained: Those that it learns.
        filters: Those that a sampler applies and updates, by policy id, once they have seen data.
            None if the trainer does not filter.
        filters_changed: Whether a sampler that is running has yet to be given ``filters``.
        outsiders: The policies that are not this algorithm's. They get raw observations.
    """

    def __init__(
        self,
        lineage: Sequence[str],
        config: Mapping[str, Any],
        env: TrainingEnv,
        build: PolicyBuilder,
        timestep: Callable[[], int],
    ) -> None:
        self.env, self._timestep, algorithm = env, timestep, lineage[0]
        settings = config["multiagent"]
        wanted = settings["policies"] or {DEFAULT_POLICY_ID: None}
        if not env.multi_agent:
            if (
                list(wanted) not in ([DEFAULT_POLICY_ID], [RLLIB_POLICY_ID])
                or (settings["policy_mapping_fn"] and not settings["policies"])
                or settings["matchmaker"]
            ):
                raise ConfigError(
                    "The config key 'multiagent' needs a PettingZoo env, or one that returns "
                    "dicts with '__all__'."
                )
            wanted = {DEFAULT_POLICY_ID: next(iter(wanted.values()))}
        self.matchmaker, self._mapping = settings["matchmaker"], None
        if self.matchmaker is None:
            self._mapping = as_mapping_function(
                settings["policy_mapping_fn"], list(wanted), list(env.specs)
            )
        elif settings["policy_mapping_fn"] is not None:
            raise ConfigError("Give only one of 'multiagent.matchmaker' and 'policy_mapping_fn'.")
        if self._mapping and settings["policy_mapping_fn"] and list(wanted) == [DEFAULT_POLICY_ID]:
            self._mapping = functools.partial(_without_alias, self._mapping)
        self._lineage, self._build, self._seed = lineage, build, config["seed"]
        self.entries: dict[str, object] = {}
        self.own_configs: dict[str, Mapping[str, Any]] = {}
        self.policies: dict[str, Any] = ByPolicy()
        self.networks: dict[str, Policy] = {}
        self.outsiders: list[str] = []
        for policy_id, entry in wanted.items():
            self._add(policy_id, entry)
        own = [policy_id for policy_id in wanted if policy_id not in self.outsiders]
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
        self.filters_changed = False
        if config["observation_filter"] != "NoFilter":
            self._set_filters({})

    def _add(self, policy_id: str, entry: object) -> None:
        key, algorithm = f"multiagent.policies.{policy_id}", self._lineage[0]
        if not isinstance(policy_id, str):
            raise ConfigError(f"The config key {key!r} must be a string. Put it in quotes.")
        policy: Any = entry
        run = spec = None
        if from_spec := is_spec(entry):
            known = None if self.env.spaces_from_policies else self.env.specs.values()
            usual = functools.partial(self._spec, policy_id, None)
            policy, spec = read_spec(entry, key, usual, known, self._lineage)
        if not is_policy(policy):
            settings = resolve(_POLICY_DEFAULTS, {} if policy is None else policy, prefix=f"{key}.")
            run = algorithm if settings["run"] is None else str(settings["run"])
            spec, config = (
                spec or self._spec(policy_id, settings["agent"]),
                settings["config"] or {},
            )
            seed = derive(self._seed, policy_id)
            policy = self._build(run, spec, config, f"{key}.config", seed, from_spec)
            self.networks[policy_id], self.own_configs[policy_id] = policy, config
        self.entries[policy_id], self.policies[policy_id] = entry, policy
        if run != algorithm:
            self.outsiders.append(policy_id)

    def add_copy(self, policy_id: str, policy: Policy | None) -> Policy:
        """Add a copy of one of ``networks``, by default of the only one that is trained."""
        self._check_matchmaker()
        if not isinstance(policy_id, str) or policy_id in self.policies:
            raise ValueError(
                f"policy_id must be a string other than {list(self.policies)}, not {policy_id!r}."
            )
        sources = [key for key, own in self.networks.items() if own is policy]
        if policy is None:
            sources = list(self.trained)
        if len(sources) != 1:
            raise ValueError(
                f"policy must be what get_policy returns for one of {list(self.networks)}. For "
                "other weights, add a copy of one of those, and then use set_weights."
            )
        (source,) = sources
        twin = copy.deepcopy(self.networks[source])
        self.policies[policy_id] = self.networks[policy_id] = twin
        self.entries[policy_id] = self.entries[source]
        self.own_configs[policy_id] = self.own_configs[source]
        if source in self.outsiders:
            self.outsiders.append(policy_id)
        elif self.filters is not None and source in self.filters:
            self.filters[policy_id] = self.filters[source]
        return twin

    def remove(self, policy_id: str) -> str:
        """Returns the id under which the policy stood."""
        self._check_matchmaker()
        if (own_name := self._own_name(policy_id)) not in self._opponents():
            raise ValueError(
                f"Only one of {self._opponents()} can be removed, not {policy_id!r}. Those that "
                "are trained, and your own fixed ones, stay."
            )
        self._drop(own_name)
        return own_name

    def _drop(self, policy_id: str) -> None:
        for table in (
            self.entries,
            self.own_configs,
            self.policies,
            self.networks,
            self.filters or {},
        ):
            table.pop(policy_id, None)
        self.outsiders = [key for key in self.outsiders if key != policy_id]

    def _opponents(self) -> list[str]:
        return [key for key in self.networks if key not in self.trained]

    def _check_matchmaker(self) -> None:
        if self.matchmaker is None:
            raise ValueError(
                "Policies can join and leave only if the config has a 'multiagent.matchmaker', "
                "which is told of the present ones."
            )

    def take_opponents(self, networks: Collection[str], entries: Mapping[str, object]) -> None:
        """Have the opponents among ``networks``, ready for their state, and no others.

        Args:
            entries: Those of the config that they come from, oldest first.
        """
        for policy_id in self._opponents():
            own = self.entries[policy_id]
            if policy_id not in networks or not is_same(entries.get(policy_id, own), own):
                self._drop(policy_id)
        for policy_id, entry in entries.items():
            if policy_id in networks and policy_id not in self.entries:
                self._add(policy_id, entry)
        for policy_id in [
            key for key in dict.fromkeys([*entries, *self.entries]) if key in self.entries
        ]:
            for table in self.entries, self.policies:
                table[policy_id] = table.pop(policy_id)

    def agent(self, *, explore: bool, reports_value: bool = False, device: str = "cpu") -> Any:
        """A copy of the policies, for a sampler, which act on ``device``."""
        policies = dict(self.policies) | {
            policy_id: self.twin(policy_id, explore, reports_value, device)
            for policy_id in self.networks
        }
        if self.env.multi_agent:
            return PolicyMap(policies, self._mapping, matchmaker=self.matchmaker)
        return policies[DEFAULT_POLICY_ID]

    def twin(
        self, policy_id: str, explore: bool, reports_value: bool, device: str
    ) -> Policy | SelfFiltering:
        """What stands for one of ``networks`` in ``agent()``."""
        twin = copy.deepcopy(self.networks[policy_id])
        twin.explore, twin.reports_value = explore, reports_value
        weights = {key: self.networks[key].get_param_values() for key in (policy_id, *self.trained)}
        twin.set_param_values(self._exploring_no_more(weights)[policy_id])
        if device != "cpu":
            twin.to(device)
        return SelfFiltering(twin) if policy_id in self.outsiders else twin

    def weights(self) -> dict[str, Weights]:
        return {policy_id: own.get_param_values() for policy_id, own in self.networks.items()}

    def weights_with_filter(self, policy_id: str) -> Weights:
        """A plain dict if nothing is known of the observations that they were learnt from."""
        network = self.networks[policy_id]
        if network.observation_filter is None and policy_id not in self.trained:
            return network.get_param_values()
        weights = TrainedWeights(network.get_param_values())
        weights.observation_filter = network.observation_filter
        return weights

    def as_update(self, weights: Mapping[str, Weights]) -> Any:
        """Weights by policy id, in the form that a sampler with ``agent()`` takes."""
        update: dict[str, Any] = self._exploring_no_more(weights)
        for key in update.keys() & self.outsiders:
            update[key] = {"weights": update[key], "filter": self.networks[key].observation_filter}
        return update if self.env.multi_agent else update[DEFAULT_POLICY_ID]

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
                if policy_id not in self.outsiders:
                    raise
                raise ValueError(
                    f"{error} Another algorithm's policy has that algorithm's default 'model', "
                    f"unless its own config in 'multiagent.policies.{policy_id}' gives one."
                ) from None
            if isinstance(own, TrainedWeights):
                self._check_filter(policy_id, own.observation_filter)
        for policy_id, own in weights.items():
            self.networks[policy_id].set_param_values(own)
            if isinstance(own, TrainedWeights):
                self._adopt_filter(policy_id, own.observation_filter)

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

    def get_state(self) -> dict[str, Any]:
        filters = dict(self.filters or {})
        for key in self.networks.keys() & self.outsiders:
            if (own := self.networks[key].observation_filter) is not None:
                filters[key] = own
        states = {key: own.state_dict() for key, own in filters.items()}
        return {"policies": self.signatures(), "weights": self.weights(), "filters": states}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Raises ``ValueError`` if the state does not fit, and may by then have taken part."""
        saved = state["policies"]
        _check_same("policies", sorted(saved), sorted(self.networks))
        for policy_id, network in self.networks.items():
            network.adopt(saved[policy_id])
        for policy_id, signature in self.signatures().items():
            for key, own in signature.items():
                _check_same(key, saved[policy_id].get(key, own), own)
        self.set_weights(state["weights"])
        filters = {key: MeanStdFilter.from_state_dict(own) for key, own in state["filters"].items()}
        for key in self.networks.keys() & self.outsiders:
            self.networks[key].observation_filter = filters.get(key)
        if self.filters is not None:
            self._set_filters(filters)

    @property
    def sampler_filter(self) -> Any:
        """The filters in the form of a sampler's ``observation_filter``."""
        if self.filters is None or self.env.multi_agent:
            return self.filters
        return self.filters.get(DEFAULT_POLICY_ID, MeanStdFilter())

    @sampler_filter.setter
    def sampler_filter(self, value: Any) -> None:
        if value is not None:
            self._set_filters(value if self.env.multi_agent else {DEFAULT_POLICY_ID: value})

    def _set_filters(self, filters: Mapping[str, MeanStdFilter]) -> None:
        # A filter without statistics changes nothing, so outsiders' are dropped after each call.
        self.filters = {key: own for key, own in filters.items() if key not in self.outsiders}
        self.filters_changed |= len(self.filters) < len(filters)
        for key in self.networks.keys() - self.outsiders:
            self.networks[key].observation_filter = self.filters.get(key, MeanStdFilter())

    def _check_filter(self, policy_id: str, expected: MeanStdFilter | None) -> None:
        has_statistics = expected is not None and expected.count > 0
        if policy_id in self.outsiders:
            encoder = self.networks[policy_id].encoder
            if has_statistics and any(own.dtype == np.uint8 for own in encoder.part_spaces):
                raise ValueError(
                    f"The weights of {policy_id!r} expect filtered bytes, which another "
                    "algorithm's trainer cannot give them. Train them with 'NoFilter'."
                )
        elif has_statistics if self.filters is None else expected is None:
            setting = "MeanStdFilter" if has_statistics else "NoFilter"
            raise ValueError(
                f"The weights of {policy_id!r} were learnt with the 'observation_filter' "
                f"{setting!r}. Give this trainer the same."
            )

    def _adopt_filter(self, policy_id: str, expected: MeanStdFilter | None) -> None:
        if policy_id in self.outsiders:
            own = with_clip_of(MeanStdFilter(), expected) if expected and expected.count else None
            self.networks[policy_id].observation_filter = own
        elif self.filters is not None and expected is not None:
            own = with_clip_of(self.filters.get(policy_id, MeanStdFilter()), expected)
            self._set_filters(self.filters | {policy_id: own})
            self.filters_changed = True

    def _exploring_no_more(self, weights: Mapping[str, Weights]) -> dict[str, Weights]:
        """A frozen policy's epsilon is at most that of those that learn, or else DQN's default."""
        rates = {key: own["epsilon"] for key, own in weights.items() if "epsilon" in own}
        result, frozen = dict(weights), rates.keys() - self.trained
        if frozen:
            learning = [float(rates[key]) for key in rates.keys() & self.trained]
            limit = max(learning) if learning else _default_epsilon(self._timestep())
            for key in frozen:
                result[key] = weights[key] | {"epsilon": np.asarray(rates[key].clip(max=limit))}
        return result

    def _own_name(self, policy_id: str) -> str:
        is_alias = policy_id == RLLIB_POLICY_ID and policy_id not in list(self.policies)
        return DEFAULT_POLICY_ID if is_alias else policy_id

    def _spec(self, policy_id: str, agent: object) -> EnvSpec:
        specs = self.env.specs
        if agent is not None:
            found = [spec for name, spec in specs.items() if name == agent]
        else:
            found = list(specs.values())
            if self._mapping and any(spec != found[0] for spec in found):
                found = [spec for name, spec in specs.items() if self._mapping(name) == policy_id]
        if not found or any(spec != found[0] for spec in found):
            raise ConfigError(
                f"The spaces of the policy {policy_id!r} are unclear. In 'multiagent.policies', "
                f"give agents with different spaces different policies, each with an 'agent' "
                f"from {list(specs)}."
            )
        return found[0]


def _without_alias(mapping: Callable[[object], str], agent: object) -> str:
    return DEFAULT_POLICY_ID if (policy_id := mapping(agent)) == RLLIB_POLICY_ID else policy_id


def _default_epsilon(timestep: int) -> float:
    config = registry.get_trainer_class("DQN").default_config
    ends = config["initial_epsilon"], config["final_epsilon"]
    return float(np.interp(timestep, (0, config["epsilon_timesteps"]), ends))


def _check_same(what: str, saved: object, own: object) -> None:
    if saved != own:
        raise ValueError(f"it has {what} {saved}, where this env and config have {own}.")
