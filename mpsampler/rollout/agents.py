"""Turning each kind of CHECKPOINT into a policy and an env."""

import contextlib
import inspect
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from mpsampler.common.files import PathLike
from mpsampler.data.arguments import optional_limit
from mpsampler.envs import updates
from mpsampler.envs.pettingzoo import is_game
from mpsampler.policies.interface import check_agent
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.rollout.names import import_object, is_import_path
from mpsampler.rollout.policies import RandomPolicy
from mpsampler.train.envs import prepare_env
from mpsampler.train.saved import load_agent

__all__ = ["Agent", "as_value_error", "built", "holds_sb3_model", "one_line", "open_agent"]


@dataclass(frozen=True)
class Agent:
    """What a sampler needs to run an agent.

    Attributes:
        env: In a form that samplers take. ``config["env"]`` is what it was called.
        observation_filter: What must be applied to observations before the policy sees them:
            None, a filter, or for PettingZoo envs a dict of them by policy id.
        horizon: The length at which episodes are truncated, if not only by the env.
    """

    policy: Any
    env: Any
    algorithm: str
    config: Mapping[str, Any] = field(default_factory=dict)
    horizon: int | None = None
    observation_filter: Any = None


def open_agent(
    source: PathLike,
    *,
    run: str | None = None,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    explore: bool = False,
) -> Agent:
    """Load one of our checkpoints, a Stable-Baselines3 zip, ``module:callable`` or ``random``.

    Args:
        source: A ``Path`` is always a file or folder; a string may be any of the four.
        run: The algorithm that the caller expects. Any other is an error.
        env: Replaces a checkpoint's env, and is needed for the other kinds.
        config: Merged over a checkpoint's. The other kinds take ``env_config`` and ``horizon``,
            and a zip also ``vec_normalize``.
        explore: Whether to sample actions as in training, instead of taking the best.

    Raises:
        ValueError: With one line, if the agent cannot be loaded or does not fit the env.
    """
    name, config = os.fspath(source), dict(config or {})
    with as_value_error(f"Cannot load {name}"):
        if isinstance(source, str) and source == "random":
            return _open_random(run, env, config)
        if isinstance(source, str) and is_import_path(source) and not os.path.exists(source):
            return _open_callable(source, run, env, config, explore)
        path = Path(source)
        if not path.exists() and os.path.isfile(f"{name}.zip"):  # SB3's save adds the suffix
            path = Path(f"{name}.zip")
        if not name or not path.exists():
            raise ValueError("there is no such file or folder.")
        if path.is_file() and (path.suffix.lower() == ".zip" or holds_sb3_model(path)):
            return _open_sb3(path, run, env, config, explore)
        return _open_checkpoint(path, run, env, config, explore)


def one_line(error: BaseException) -> str:
    """The error's own message on one line, with its type unless it was written for users."""
    text = " ".join(str(error).partition("\n\nIn the worker:")[0].split())
    ours = type(error).__module__.startswith("mpsampler.")
    if text and (ours or isinstance(error, ValueError | TypeError | OSError | ImportError)):
        return text
    return f"{type(error).__name__}: {text}".rstrip(": ")


@contextlib.contextmanager
def as_value_error(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # unpickling, and users' modules and envs, can raise anything
        reason = one_line(error)
        raise ValueError(f"{context}: {reason}") from error


def _open_checkpoint(
    path: Path, run: str | None, env: Any, config: dict[str, Any], explore: bool
) -> Agent:
    saved = load_agent(path, env=env, config=config, explore=explore)
    if run is not None and run.lower() != saved.algorithm.lower():
        raise ValueError(f"it was trained by {saved.algorithm}, not {run}.")
    return Agent(
        saved.policy,
        saved.env,
        saved.algorithm,
        saved.config,
        saved.horizon,
        saved.observation_filter,
    )


def _open_random(run: str | None, env: Any, config: dict[str, Any]) -> Agent:
    if run is not None and run.lower() != "random":
        raise ValueError(f"it was not trained by {run}. Leave the algorithm out.")
    source, horizon = _env_and_horizon(env, config)
    with built(source) as made:
        policy: Any
        if not is_game(made):
            policy = RandomPolicy(made.action_space)
        elif agents := getattr(made, "possible_agents", None):
            policy = PolicyMap({agent: RandomPolicy(made.action_space(agent)) for agent in agents})
        else:
            raise ValueError("the env has no possible_agents to take action spaces from.")
    return Agent(policy, source, "random", {**config, "env": env}, horizon)


def _open_callable(
    name: str, run: str | None, env: Any, config: dict[str, Any], explore: bool
) -> Agent:
    if run is not None:
        raise ValueError(f"it names no algorithm to check against {run}. Leave that out.")
    policy = import_object(name)
    source, horizon = _env_and_horizon(env, config)
    wanted = _builder_parameters(policy)
    if explore and "explore" not in (wanted or ()):
        raise ValueError("it cannot be told to explore, because it has no explore parameter.")
    if wanted is not None:
        with built(source) as made:
            policy = policy(**{k: explore if k == "explore" else getattr(made, k) for k in wanted})
    check_agent(policy)
    return Agent(policy, source, name, {**config, "env": env}, horizon)


def _builder_parameters(obj: Any) -> list[str] | None:
    """What to give ``obj`` if it builds a policy; None if it is one, and takes observations."""
    if not (inspect.isclass(obj) or inspect.isfunction(obj)):
        return None
    signature = inspect.signature(obj)
    names = [
        n for n in ("observation_space", "action_space", "explore") if n in signature.parameters
    ]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        if inspect.isclass(obj):
            raise ValueError(f"it cannot be built from the env's spaces: {error}.") from None
        return None
    return names


def holds_sb3_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "policy.pth" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _open_sb3(
    path: Path, run: str | None, env: Any, config: dict[str, Any], explore: bool
) -> Agent:
    if not holds_sb3_model(path):
        raise ValueError("it is damaged, or is not a Stable-Baselines3 model.")
    from mpsampler.integrations.sb3 import from_sb3

    # isort: split
    import stable_baselines3
    from stable_baselines3.common.save_util import load_from_zip_file
    from stable_baselines3.common.vec_env import VecTransposeImage

    source, horizon = _env_and_horizon(env, config, "vec_normalize")
    policy = from_sb3(path, deterministic=not explore, vec_normalize=config.get("vec_normalize"))
    saved = load_from_zip_file(path, device="cpu")[0] or {}
    network = saved["policy_class"]
    if run is not None:
        known = getattr(getattr(stable_baselines3, run.upper(), None), "policy_aliases", {})
        if not issubclass(network, tuple(known.values())):
            raise ValueError(f"it holds SB3's {network.__name__}, which {run} does not train.")
    with built(source) as made:
        if is_game(made):
            raise ValueError("an SB3 model cannot play a PettingZoo env.")
        seen, actions = made.observation_space, made.action_space

    def as_sb3_sees(space: Any, trained: Any) -> Any:
        """SB3 moves an image's channels to the front, both in training and in ``predict``."""
        if isinstance(space, spaces.Dict) and isinstance(trained, spaces.Dict):
            own = trained.spaces
            return spaces.Dict({k: as_sb3_sees(s, own.get(k, s)) for k, s in space.items()})
        with contextlib.suppress(AssertionError):  # it is not an image
            return space if space == trained else VecTransposeImage.transpose_space(space)
        return space

    trained = saved["observation_space"]
    if _outline(as_sb3_sees(seen, trained)) != _outline(trained):
        raise ValueError(f"it observes {trained}, but the env gives {seen}.")
    if actions != saved["action_space"]:
        raise ValueError(f"it acts in {saved['action_space']}, but the env takes {actions}.")
    return Agent(policy, source, f"SB3 {network.__name__}", {**config, "env": env}, horizon)


def _outline(space: Space[Any]) -> Any:
    """A space without its Boxes' bounds, which ``VecNormalize`` and env options change."""
    if isinstance(space, spaces.Dict):
        return {key: _outline(item) for key, item in space.items()}
    return space.shape if isinstance(space, spaces.Box) else space


def _env_and_horizon(env: Any, config: dict[str, Any], *more_keys: str) -> tuple[Any, int | None]:
    keys = ("env_config", "horizon", *more_keys)
    if unknown := [key for key in config if key not in keys]:
        raise ValueError(f"its config has no key {unknown[0]!r}, only {', '.join(keys)}.")
    if env is None:
        raise ValueError("it does not say which env it is for. Give one.")
    horizon = optional_limit("horizon", config.get("horizon"))
    env_config = config.get("env_config")
    if not isinstance(env_config, Mapping | None):
        raise ValueError(f"the config key 'env_config' must be a dict, not {env_config!r}.")
    return prepare_env(env, dict(env_config or {})).source, horizon


@contextlib.contextmanager
def built(source: Any) -> Iterator[Any]:
    """The env, in this process, to look at."""
    env = updates.apply_update(updates.as_update(source), None, 0)
    try:
        yield env
    finally:
        updates.close_env(env)
