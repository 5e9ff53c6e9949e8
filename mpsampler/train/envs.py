"""One look at a trainer's env: its spaces, and what its wrappers mean for training."""

import copy
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium import wrappers

from mpsampler import EnvSpec
from mpsampler.envs import resolver, updates
from mpsampler.envs.adapters.dict_envs import DictEnv, as_pettingzoo
from mpsampler.envs.adapters.old_gym import adapt_old_gym_env
from mpsampler.envs.adapters.pettingzoo import is_game, is_turn_based
from mpsampler.envs.adapters.vector import VectorGroup, is_vector
from mpsampler.envs.copying import running_statistics
from mpsampler.errors import one_line
from mpsampler.train.config import presets
from mpsampler.train.config.keys import ConfigError

_log = logging.getLogger("mpsampler")

Wrapper = Callable[[Any], Any]

_RECORDERS = wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics
_REWARD_WRAPPERS = (
    gymnasium.RewardWrapper,
    gymnasium.vector.VectorRewardWrapper,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeReward,
)


@dataclass(frozen=True)
class TrainingEnv:
    """An env, and what one look at it has shown.

    Attributes:
        given: What the config calls it.
        creator: The function behind a name, if the name alone would not find it elsewhere.
        source: For a sampler's ``envs``. None if there is no env that a sampler could step.
        specs: The spaces of each agent. A gymnasium env has one agent, None.
        external: An env that runs on its own. Its ``as_input(ioctx)`` gives a reader.
        vector: Whether it is a vector env.
        layout: The config keys that a list of envs or a vector env decides.
        episodic_life: Whether a wrapper ends episodes at lost lives, above one that records games.
        spaces_from_policies: Whether each agent has its policy's, whenever it first appears.
        running_statistics: The names of the wrappers that adapt to the data they see.
    """

    given: Any
    creator: resolver.Creator | None
    source: Any
    specs: dict[Any, EnvSpec]
    turn_based: bool = False
    vector: bool = False
    external: Any = None
    layout: dict[str, int] = field(default_factory=dict)
    episodic_life: bool = False
    spaces_from_policies: bool = False
    running_statistics: tuple[str, ...] = ()

    @property
    def multi_agent(self) -> bool:
        return None not in self.specs

    @property
    def flat_source(self) -> Any:
        """``source``, with each env of a list of lists on a worker of its own."""
        if not isinstance(self.source, list):
            return self.source
        return [env for own in self.source for env in (own if isinstance(own, list) else [own])]

    def reconfigured(self, env_config: Mapping[str, Any], prepare: Wrapper) -> "TrainingEnv":
        named = self.given if self.creator is None else resolver.NamedEnv(self.given, self.creator)
        return prepare_env(named, env_config, prepare)


def preparation(config: Mapping[str, Any]) -> Wrapper:
    """What a config does to each env that is built. It returns None if there is nothing to do."""
    settings = config["multiagent"]
    specs = {
        policy_id: EnvSpec(entry[1], entry[2])
        for policy_id, entry in settings["policies"].items()
        if isinstance(entry, tuple) and len(entry) == 4 and None not in entry[1:3]
    }
    return functools.partial(_prepared, config["preset"], specs, settings["policy_mapping_fn"])


def _prepared(preset: str | None, specs: dict[str, EnvSpec], mapping: Any, env: Any) -> Any:
    if (modern := adapt_old_gym_env(env)) is not None:
        return presets.wrap(preset, modern)
    if not (specs and isinstance(adapted := as_pettingzoo(env), DictEnv)):
        return None if (result := presets.wrap(preset, env)) is env else result
    # In RLlib the policies' tuples say what the spaces are, and an env needs none of its own.
    first, *others = specs.values()
    if any(spec != first for spec in others):
        if adapted.has_spaces_by_agent:
            return None
        policy_of = as_mapping_function(mapping, list(specs), adapted.possible_agents)
        adapted.spec_of = lambda agent: specs.get(policy_of(agent))
    elif adapted.has_spaces_by_agent or getattr(adapted.env, "action_space", None) is not None:
        return None
    else:
        vars(adapted.env).update(
            observation_space=first.observation_space, action_space=first.action_space
        )
    return adapted


def prepare_env(env: Any, env_config: Mapping[str, Any], prepare: Wrapper) -> TrainingEnv:
    """Build the env once, to learn its spaces and to report a mistake before workers start."""
    if _is_external(env):
        return TrainingEnv(None, None, None, _specs(env), external=env)
    given = env.name if isinstance(env, resolver.NamedEnv) else env
    try:
        source = _each(lambda item: resolver.resolve(item, env_config), env)
        built = _build(_first(source))
    except Exception as error:  # users' envs can raise anything
        settings = f" with env_config {env_config}" if env_config else ""
        kind = ConfigError if env_config else ValueError
        raise kind(f"Cannot make the env {given!r}{settings}. {one_line(error)}") from error
    creator = env.creator if isinstance(env, resolver.NamedEnv) else _creator_of(given)
    if _is_external(built):
        return TrainingEnv(given, creator, None, _specs(built), external=built)
    try:
        if (prepared := prepare(built)) is not None:
            built, source = prepared, _each(lambda item: wrapped(item, prepare), source)
        layers = _all_layers(built)
        say_which_reward(built)
        return TrainingEnv(
            given,
            creator,
            source,
            _specs(built),
            turn_based=is_turn_based(built),
            vector=is_vector(built),
            layout=_layout(source, built),
            episodic_life=any(map(_is_recorder, layers))
            and any(type(layer).__name__.startswith("EpisodicLife") for layer in layers),
            spaces_from_policies=isinstance(built, DictEnv) and built.spec_of is not None,
            running_statistics=running_statistics([built]),
        )
    finally:
        updates.close_env(built)


def _create(build: Callable[..., Any], env_config: dict[str, Any], whole: bool) -> Any:
    """Samplers that were pickled with a saved agent's env refer to this by its name."""
    return updates.MakeFromCreator(build, env_config, whole)()


def _each(function: Any, env: Any) -> Any:
    """Samplers take one env, a list with one for each worker, or lists of lists."""
    return [_each(function, item) for item in env] if isinstance(env, list) else function(env)


def _first(env: Any) -> Any:
    if isinstance(env, list) and not env:
        raise ValueError("The list is empty.")
    return _first(env[0]) if isinstance(env, list) else env


def _creator_of(given: Any) -> resolver.Creator | None:
    return resolver.registered_creator(given) if isinstance(given, str) else None


def _build(source: Any) -> Any:
    """As ``make_env``, except that a creator may return an env that cannot be stepped."""
    if not isinstance(source, updates.MakeFromCreator):
        return resolver.make_env(source)
    built = source(0)
    return built if _is_external(built) else resolver.make_env(lambda: built)


def _is_external(env: Any) -> bool:
    return hasattr(env, "as_input") and not isinstance(env, type)


def wrapped(source: Any, wrapper: Wrapper) -> Any:
    """A source that builds ``wrapper(env)``, and can still be given a render mode."""
    return resolver.resolve(_WrappingCreator(source, wrapper), {})


@dataclass(frozen=True)
class _WrappingCreator:
    source: Any
    wrapper: Wrapper

    def __call__(self, config: updates.EnvContext, seed: int = 0) -> Any:
        mode = config.get("render_mode")
        source = resolver.with_render_mode(self.source, mode) if mode else self.source
        own = copy.deepcopy(source) if updates.is_env(source) else source
        place = config.worker_index, config.vector_index
        return self.wrapper(updates.apply_update(resolver.as_update(own), None, seed, place))


def _specs(env: Any) -> dict[Any, EnvSpec]:
    if is_vector(env):
        spec = VectorGroup(env, None).spec
        return {None: EnvSpec(spec.observation_space, spec.action_space)}
    if not is_game(env):
        return {None: EnvSpec(env.observation_space, env.action_space)}
    agents = getattr(env, "possible_agents", None)
    if not agents:
        env.reset(seed=0)
        agents = env.agents
    return {
        agent: EnvSpec(env.observation_space(agent), env.action_space(agent)) for agent in agents
    }


def _layout(source: Any, built: Any) -> dict[str, int]:
    layout = {"num_envs_per_worker": built.num_envs} if is_vector(built) else {}
    if isinstance(source, list):
        layout["num_workers"] = len(source)
        if isinstance(source[0], list):
            layout.setdefault("num_envs_per_worker", len(source[0]))
    return layout


def _all_layers(env: Any) -> list[Any]:
    """From the outside in; of a vector env, on into the first of its envs."""
    inner = [layer for sub in updates.sub_envs_of(env)[:1] for layer in updates.layers_of(sub)]
    return updates.layers_of(env) + inner


def say_which_reward(env: Any) -> None:
    """Warn if a wrapper changes the rewards that episode statistics will sum."""
    layers = _all_layers(env)
    first = next((i for i, layer in enumerate(layers) if _is_recorder(layer)), 0)
    if names := [type(own).__name__ for own in layers[first:] if isinstance(own, _REWARD_WRAPPERS)]:
        _log.warning(
            "Episode statistics sum the rewards as changed by %s, not the env's own. For those, "
            "put gymnasium.wrappers.RecordEpisodeStatistics beneath it.",
            " and ".join(names),
        )


def _is_recorder(layer: Any) -> bool:
    return isinstance(layer, _RECORDERS) or type(layer).__name__ == "Monitor"  # SB3's


def _call_with_agent(function: Callable[..., Any], unused: int, agent: Any) -> Any:
    return function(agent, *[None] * unused)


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
    table = {policy_id: policy_id for policy_id in policy_ids} if given is None else given
    if lost := [agent for agent in agents if table.get(agent) not in policy_ids]:
        raise ConfigError(
            f"The config key 'multiagent.policy_mapping_fn' must map {lost} to one of {policy_ids}."
        )
    return table.get
