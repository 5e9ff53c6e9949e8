"""From a trainer's ``env`` and ``env_config`` to something that a sampler can build."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs import registration

from mpsampler import EnvSpec
from mpsampler.envs.modules import import_named
from mpsampler.train.config import ConfigError

Creator = Callable[[dict[str, Any]], Any]

_creators: dict[str, Creator] = {}


def register_env(name: str, creator: Creator) -> None:
    """Let ``name`` stand for the gymnasium or PettingZoo env that ``creator(env_config)`` gives."""
    if not isinstance(name, str) or not callable(creator):
        raise TypeError(f"register_env takes a name and a function, not {name!r} and {creator!r}.")
    _creators[name] = creator


def is_registered(name: str) -> bool:
    return name in _creators


@dataclass(frozen=True)
class NamedEnv:
    """A registered env that a checkpoint has brought into a process that does not know it."""

    name: str
    creator: Creator


@dataclass(frozen=True)
class TrainingEnv:
    """An env, and what one look at it has shown.

    Attributes:
        given: What the config calls it.
        creator: The function behind a name, if the name alone would not find it elsewhere.
        source: For a sampler's ``envs``. None if there is no env that a sampler could step.
        specs: The spaces of each agent. A gymnasium env has one agent, None.
        external: An env that runs on its own. Its ``as_input(ioctx)`` gives a reader.
    """

    given: Any
    creator: Creator | None
    source: Any
    specs: dict[Any, EnvSpec]
    turn_based: bool
    external: Any = None

    @property
    def multi_agent(self) -> bool:
        return None not in self.specs


def prepare_env(given: Any, env_config: dict[str, Any]) -> TrainingEnv:
    """Build the env once, to learn its spaces and to report a mistake before workers start."""
    creator = None
    if isinstance(given, NamedEnv):
        given, creator = given.name, given.creator
    elif isinstance(given, str):
        creator = _creators.get(given)
    elif _is_external(given):
        return TrainingEnv(None, None, None, _specs(given), turn_based=False, external=given)
    elif not callable(given) and not isinstance(given, registration.EnvSpec):
        raise ValueError(
            f"env must be an id, a class or a name given to register_env, not {given!r}."
        )
    try:
        source = _factory(given, creator, env_config)
        env = source()
    except Exception as error:
        settings = f" with env_config {env_config}" if env_config else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        kind = ConfigError if env_config else ValueError
        raise kind(f"Cannot make the env {given!r}{settings}. {cause}") from error
    if _is_external(env):
        return TrainingEnv(given, creator, None, _specs(env), turn_based=False, external=env)
    if not hasattr(env, "step"):
        raise ValueError(f"The env {given!r} was built as {env!r}, which is not an env.")
    try:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise ValueError(f"{given!r} is a vector env. Give one, and set num_envs_per_worker.")
        if source.func is gymnasium.make:
            source = env.spec  # which a worker can build without having registered the id
        return TrainingEnv(given, creator, source, _specs(env), hasattr(env, "agent_iter"))
    finally:
        if hasattr(env, "close"):
            env.close()


def _is_external(env: Any) -> bool:
    return hasattr(env, "as_input") and not isinstance(env, type)


def _factory(given: Any, creator: Creator | None, env_config: dict[str, Any]) -> Any:
    if creator is None and isinstance(given, str):
        module, _, name = given.rpartition(":")
        if module or name.startswith("ALE/"):
            found = getattr(import_named(module or "ale_py"), name, None)
            if callable(found) and name not in _creators and name not in gymnasium.registry:
                given = found
        creator = _creators.get(name)
    if creator is None and not callable(given):
        return functools.partial(gymnasium.make, given, **copy.deepcopy(env_config))
    whole = creator is not None or _takes_whole_config(given, env_config)
    return functools.partial(_create, creator or given, env_config, whole)


def _takes_whole_config(build: Callable[..., Any], env_config: dict[str, Any]) -> bool:
    first = next(iter(inspect.signature(build).parameters.values()), None)
    if first is None or first.name in env_config or first.kind > first.POSITIONAL_OR_KEYWORD:
        return False
    return first.name in ("config", "env_config") or first.default is first.empty


def _create(build: Callable[..., Any], env_config: dict[str, Any], whole: bool) -> Any:
    own = copy.deepcopy(env_config)  # creators often pop from it
    return build(own) if whole else build(**own)


def _specs(env: Any) -> dict[Any, EnvSpec]:
    if not callable(env.observation_space):
        return {None: EnvSpec(env.observation_space, env.action_space)}
    agents = getattr(env, "possible_agents", None)
    if not agents:
        env.reset(seed=0)
        agents = env.agents
    return {
        agent: EnvSpec(env.observation_space(agent), env.action_space(agent)) for agent in agents
    }
