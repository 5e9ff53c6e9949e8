"""RLlib's forms of the config keys ``multiagent.policies`` and ``policy_mapping_fn``."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gymnasium.spaces import Box

from mpsampler import EnvSpec
from mpsampler.train.config.keys import MAPPING, ConfigError, checked
from mpsampler.train.policies import Policy
from mpsampler.train.rllib.fixed_policies import adapted
from mpsampler.train.rllib.names import AlgorithmPolicy


def is_spec(entry: Any) -> bool:
    """Whether it is meant as ``(class, observation_space, action_space, config)``."""
    return isinstance(entry, tuple | list)


def read_spec(
    entry: Any,
    key: str,
    usual: Callable[[], EnvSpec],
    known: Collection[EnvSpec] | None,
    lineage: Collection[str],
) -> tuple[Any, EnvSpec]:
    """A spec as a fixed policy or an entry in our form, and its spaces.

    Args:
        usual: Gives the spaces that the spec leaves out.
        known: The spaces of the env's agents, unless the specs decide those.
        lineage: The names of the trainer and its bases, whose policies are its own.
    """
    if len(entry) != 4:
        raise ConfigError(
            f"The config key {key!r} must have four items: a class or None, the observation "
            "space, the action space and a config."
        )
    kind, observations, actions, config = entry
    observations = usual().observation_space if observations is None else observations
    actions = usual().action_space if actions is None else actions
    spec = EnvSpec(observations, actions)
    if known is not None and not any(_have_same_shapes(spec, own) for own in known):
        raise ConfigError(
            f"The config key {key!r} observes {observations} and acts in {actions}, but no "
            "agent of the env does."
        )
    if isinstance(kind, type) and issubclass(kind, AlgorithmPolicy):
        kind = None if kind.algorithm in lineage else kind.algorithm
    if kind is None or isinstance(kind, str) or hasattr(kind, "training_step"):
        return {"run": getattr(kind, "name", kind), "config": config}, spec
    if not isinstance(kind, type) or issubclass(kind, Policy):
        raise ConfigError(
            f"The config key {key!r} must start with None, PPOTorchPolicy, DQNTorchPolicy, a "
            f"trainer's class or name, or the class of a fixed policy of your own, not {kind!r}."
        )
    build: Callable[..., Any] = kind
    return adapted(build(observations, actions, config or {}), observations), spec


def users_keys(config: Any, key: str, taken: Collection[str]) -> dict[Any, Any]:
    """The part of a spec's config that is the user's own: no key in ``taken``, nor a slip."""
    return {
        name: value
        for name, value in checked(key, config, MAPPING).items()
        if not difflib.get_close_matches(str(name), taken, n=1, cutoff=0.8)
    }


def as_mapping_function(given: Any, policy_ids: list[str], agents: list[Any]) -> Any:
    """The config's ``policy_mapping_fn`` as a function from an agent to its policy id."""
    if inspect.isfunction(given):
        # Later versions of RLlib also pass the episode and the worker.
        unused = given.__code__.co_argcount - len(given.__defaults__ or ()) - 1
        return functools.partial(_call_with_agent, given, unused) if unused > 0 else given
    if callable(given):
        return given
    if given is None and len(policy_ids) == 1:
        return lambda agent: policy_ids[0]
    table: Mapping[Any, str] = {name: name for name in policy_ids} if given is None else given
    if lost := [agent for agent in agents if table.get(agent) not in policy_ids]:
        raise ConfigError(
            f"The config key 'multiagent.policy_mapping_fn' must map {lost} to one of {policy_ids}."
        )
    return table.get


def _call_with_agent(function: Callable[..., Any], unused: int, agent: Any) -> Any:
    return function(agent, *[None] * unused)


def _have_same_shapes(a: EnvSpec, b: EnvSpec) -> bool:
    """Scripts often give looser bounds for observations than their env does."""
    ours, theirs = a.observation_space, b.observation_space
    loosely = isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape
    return (loosely or ours == theirs) and a.action_space == b.action_space
