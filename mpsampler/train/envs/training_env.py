"""One look at a trainer's env: its spaces, and what its wrappers mean for training."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium import wrappers

from mpsampler import EnvSpec
from mpsampler.envs import resolver, updates
from mpsampler.envs.adapters.dict_envs import DictEnv
from mpsampler.envs.adapters.pettingzoo import is_game, is_turn_based
from mpsampler.envs.adapters.vector import VectorGroup, is_vector
from mpsampler.envs.copying import running_statistics
from mpsampler.errors import one_line
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.envs import statistics
from mpsampler.train.envs.preparation import NO_PREPROCESSOR, Wrapper, is_atari, preparation
from mpsampler.train.envs.statistics import Statistics
from mpsampler.train.rllib.preprocessors import PreprocessedEnv

_log = logging.getLogger("mpsampler")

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
        statistics: Those that its normalising wrappers start with.
        unsaved: The wrappers that adapt to what they see, in a form that a checkpoint cannot hold.
        layers: The class and any arguments of each wrapper and of the env, to tell envs apart.
        atari: Whether it is an ALE game.
        preprocess: What a custom preprocessor does to the env's own observations.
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
    statistics: Statistics = field(default_factory=dict)
    unsaved: tuple[str, ...] = ()
    layers: list[tuple[str, Any]] = field(default_factory=list)
    atari: bool = False
    preprocess: Callable[[Any], Any] | None = None

    @property
    def multi_agent(self) -> bool:
        return None not in self.specs

    def reconfigured(self, config: Mapping[str, Any]) -> "TrainingEnv":
        named = self.given if self.creator is None else resolver.NamedEnv(self.given, self.creator)
        return prepare_env(named, config)

    def source_with(self, saved: list[list[Statistics]], n_workers: int) -> Any:
        """``source``, whose envs start from the statistics that were ``saved`` for each worker."""
        if not self.statistics or not (saved or self.vector):
            return self.source
        own, common = saved if len(saved) == n_workers else [], statistics.pooled(saved)
        return _each(lambda item: resolver.resolve(_Resuming(item, own, common), {}), self.source)

    def source_for_playing(self, saved: list[list[Statistics]]) -> Any:
        """``source`` with a worker for each env of a list, and with fixed statistics."""
        source = self.source
        if isinstance(source, list):
            source = [env for own in source for env in (own if isinstance(own, list) else [own])]
        if not saved or not self.statistics:
            return source
        wrapper = functools.partial(statistics.frozen_with, statistics.pooled(saved))
        return _each(lambda item: wrapped(item, wrapper), source)


def env_of_trainer(env: Any, config: dict[str, Any]) -> TrainingEnv:
    """``env``, or else the config's spaces. The config gets the spaces of a running env."""
    if env is not None:
        prepared = prepare_env(env, config)
        if prepared.given is None:  # so that a checkpoint keeps them
            config.update(observation_space=env.observation_space, action_space=env.action_space)
        if not prepared.multi_agent:
            _check_spaces(prepared.specs[None], config)
    elif config["observation_space"] is None or config["action_space"] is None:
        raise ConfigError(
            "A trainer needs an env, as an argument or as the config key 'env'. With an "
            "'input', the keys 'observation_space' and 'action_space' can stand in for it."
        )
    else:
        spec = EnvSpec(config["observation_space"], config["action_space"])
        prepared = TrainingEnv(None, None, None, {None: spec})
    if callable(config["preprocessor"]) and prepared.source is None:
        raise ConfigError(NO_PREPROCESSOR)
    return prepared


def _check_spaces(spec: EnvSpec, config: Mapping[str, Any]) -> None:
    """The env's spaces are the ones that count. Scripts often repeat them with looser bounds."""
    for key in "observation_space", "action_space":
        given, own = config[key], getattr(spec, key)
        can_compare = given is not None and given.is_np_flattenable and own.is_np_flattenable
        if can_compare and gymnasium.spaces.flatdim(given) != gymnasium.spaces.flatdim(own):
            raise ConfigError(f"The config key {key!r} is {given}, but the env has {own}.")


def prepare_env(env: Any, config: Mapping[str, Any]) -> TrainingEnv:
    """Build the env once, to learn its spaces and to report a mistake before workers start."""
    if _is_external(env):
        return TrainingEnv(None, None, None, _specs(env), external=env)
    given, env_config = (
        env.name if isinstance(env, resolver.NamedEnv) else env,
        config["env_config"],
    )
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
        prepare = preparation(config, built)
        if (prepared := prepare(built)) is not None:
            built, source = prepared, _each(lambda item: wrapped(item, prepare), source)
        layers, found = _all_layers(built), statistics.read(built)
        if is_vector(built) and not isinstance(built, gymnasium.vector.VectorEnv):
            found = {}  # no wrapper could reach them
        say_which_reward(built)
        saved_wrappers = {name.partition(".")[0] for name in found}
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
            statistics=found,
            unsaved=tuple(own for own in running_statistics([built]) if own not in saved_wrappers),
            layers=[_described(layer) for layer in layers],
            atari=is_atari(built),
            preprocess=built.observation if isinstance(built, PreprocessedEnv) else None,
        )
    finally:
        updates.close_env(built)


def _described(layer: Any) -> tuple[str, Any]:
    layer = layer.env if isinstance(layer, DictEnv) else layer
    spec: Any = getattr(layer, "__dict__", {}).get("spec")
    arguments = {**spec.kwargs, "render_mode": None} if hasattr(spec, "kwargs") else None
    return type(layer).__qualname__, arguments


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
        return self.wrapper(_made(self.source, config, seed))


@dataclass(frozen=True)
class _Resuming:
    """Gives an env the statistics of the one that had its place, or else the ``common`` ones."""

    source: Any
    by_worker: list[list[Statistics]]
    common: Statistics

    def __call__(self, config: updates.EnvContext, seed: int = 0) -> Any:
        env = _made(self.source, config, seed)
        try:
            own = self.by_worker[config.worker_index - 1][config.vector_index]
        except IndexError:
            own = self.common
        statistics.write(own, env)
        return statistics.Reachable(env) if isinstance(env, gymnasium.vector.VectorEnv) else env


def _made(source: Any, config: updates.EnvContext, seed: int) -> Any:
    mode = config.get("render_mode")
    source = resolver.with_render_mode(source, mode) if mode else source
    own = copy.deepcopy(source) if updates.is_env(source) else source
    place = config.worker_index, config.vector_index
    return updates.apply_update(resolver.as_update(own), None, seed, place)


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
