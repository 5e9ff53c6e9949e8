"""Turning each kind of CHECKPOINT into a policy and an env."""

import dataclasses
import inspect
import os
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpsampler.data.arguments import optional_limit
from mpsampler.envs.adapters.pettingzoo import is_game
from mpsampler.envs.modules import import_named
from mpsampler.errors import as_value_error
from mpsampler.policies.interface import check_agent
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.rollout.agents.action_masks import with_legal_actions
from mpsampler.rollout.agents.envs import (
    Wrapper,
    built,
    checked_env,
    each_env,
    single_space,
    wrapped,
)
from mpsampler.rollout.agents.policies import RandomPolicy, with_filter
from mpsampler.rollout.agents.sb3_models import check_is_model, is_sb3_file, load_sb3, outline
from mpsampler.store.files import PathLike
from mpsampler.train.config.files import merge
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.saved import is_checkpoint, load_agent
from mpsampler.train.saving.values import pickled_names

__all__ = ["LoadedAgent", "import_object", "is_import_path", "open_agent", "other_model_kind"]

_OTHER_MODELS = {
    "a torch file": ("*.pt", "*.pth", "*.pt2", "*.ckpt", "*.cleanrl_model"),
    "an ONNX model": ("*.onnx",),
    "a file of weights": ("*.safetensors", "*.npz", "*.npy"),
    "a TensorFlow or Keras model": ("*.h5", "*.keras", "*.pb"),
    "an RLlib checkpoint": ("rllib_checkpoint.json", "*.tune_metadata", "algorithm_state.pkl"),
    "a Python file": ("*.py",),
    "a pickle": ("*.pkl", "*.pickle"),
}


@dataclasses.dataclass(frozen=True)
class LoadedAgent:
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
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    horizon: int | None = None
    observation_filter: Any = None

    def acting_policy(self) -> Any:
        """For a sampler's ``agents``."""
        return with_filter(self.policy, self.observation_filter)

    def stepped_env(self) -> Any:
        """For a sampler's ``envs``. Its batches need ``note_legal_actions``."""
        is_random = isinstance(self.policy, RandomPolicy)
        return each_env(wrapped, self.env, with_legal_actions) if is_random else self.env


class _Request(NamedTuple):
    run: str | None
    env: Any
    config: dict[str, Any]
    explore: bool
    wrapper: Wrapper | None
    allow_pickle: bool


def open_agent(
    source: PathLike,
    *,
    run: str | None = None,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    explore: bool = False,
    wrapper: Wrapper | None = None,
    allow_pickle: bool = False,
) -> LoadedAgent:
    """Load one of our checkpoints, a Stable-Baselines3 zip, ``module:callable`` or ``random``.

    Args:
        source: A ``Path`` is always a file or folder; a string may be any of the four.
        run: The algorithm that the caller expects. Any other is an error.
        env: Replaces a checkpoint's env, and is needed for the other kinds.
        config: Merged over a checkpoint's. The other kinds take ``env_config`` and ``horizon``,
            and a zip also ``vec_normalize``.
        explore: Whether to sample actions as in training, instead of taking the best.
        wrapper: Called on the env.
        allow_pickle: Whether a file may run code that it holds or names. What the caller names
            itself, as ``source``, ``env`` or ``wrapper``, needs no permission.

    Raises:
        ValueError: With one line, if the agent cannot be loaded or does not fit the env.
    """
    name = os.fspath(source)
    request = _Request(run, env, dict(config or {}), explore, wrapper, allow_pickle)
    with as_value_error(f"Cannot load {name}"):
        if isinstance(source, str) and source == "random":
            return _open_random(request)
        if isinstance(source, str) and is_import_path(source) and not os.path.exists(source):
            return _open_callable(source, request)
        path = Path(source)
        if not path.exists() and os.path.isfile(f"{name}.zip"):  # SB3's save adds the suffix
            path = Path(f"{name}.zip")
        if not name or not path.exists():
            raise ValueError("there is no such file or folder.")
        if is_sb3_file(path):
            return _open_sb3(path, request)
        if kind := other_model_kind(path):
            raise ValueError(
                f"it is {kind}, which cannot be played as it is. Name a function that returns a "
                "policy, as module:function."
            )
        return _open_checkpoint(path, request)


def is_import_path(text: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", text) is not None


def import_object(name: str) -> Any:
    import_named(name.partition(":")[0])
    return pkgutil.resolve_name(name)


def other_model_kind(path: Path) -> str | None:
    """What ``path`` is, if it is a model that only the user's own code can load."""
    files = list(path.iterdir()) if path.is_dir() else [path]
    for kind, patterns in _OTHER_MODELS.items():
        fits = any(file.match(pattern) for file in files for pattern in patterns)
        if fits and (path.is_file() or "RLlib" in kind):
            return kind
    return None


def _open_checkpoint(path: Path, request: _Request) -> LoadedAgent:
    run, env, config, explore, wrapper, allow_pickle = request
    if env is not None and wrapper and is_checkpoint(path):  # the wrapper may make the env fit
        own = checkpoints.read(path)[1]["config"].get("env_config") or {}
        env_config = merge(own, config.get("env_config") or {})
        checkpoints.check_allowed(path, pickled_names(env_config), allow_pickle)
        env = wrapped(checked_env(env, checkpoints.unpickled(env_config)), wrapper).creator
    saved = load_agent(path, env=env, config=config, explore=explore, allow_pickle=allow_pickle)
    if run is not None and run.lower() != saved.algorithm.lower():
        raise ValueError(f"it was trained by {saved.algorithm}, not {run}.")
    source = saved.env
    if source is None:
        raise ValueError("it was trained without an env that can be stepped here. Give one.")
    if env is None and wrapper:
        plain, source = source, wrapped(source, wrapper)
        with built(plain) as before, built(source) as after:
            for name in () if is_game(before) else ("observation_space", "action_space"):
                trained = single_space(before, name)
                if outline(trained) != outline(single_space(after, name)):
                    raise ValueError(f"the wrapper changes the {name}, which must stay {trained}.")
    named = {**saved.config, "env": request.env} if env is not request.env else saved.config
    return LoadedAgent(
        saved.policy, source, saved.algorithm, named, saved.horizon, saved.observation_filter
    )


def _open_random(request: _Request) -> LoadedAgent:
    if request.run is not None and request.run.lower() != "random":
        raise ValueError(f"it was not trained by {request.run}. Leave the algorithm out.")
    agent = _without_policy("random", request)
    with built(agent.env) as env:
        policy: Any
        if not is_game(env):
            policy = RandomPolicy(single_space(env, "action_space"))
        elif names := getattr(env, "possible_agents", None):
            policy = PolicyMap({name: RandomPolicy(env.action_space(name)) for name in names})
        else:
            raise ValueError("the env has no possible_agents to take action spaces from.")
    return dataclasses.replace(agent, policy=policy)


def _open_callable(name: str, request: _Request) -> LoadedAgent:
    if request.run is not None:
        raise ValueError(f"it names no algorithm to check against {request.run}. Leave that out.")
    policy, explore = import_object(name), request.explore
    agent = _without_policy(name, request)
    wanted = _builder_parameters(policy)
    if explore and "explore" not in (wanted or ()):
        raise ValueError("it cannot be told to explore, because it has no explore parameter.")
    if wanted is not None:
        with built(agent.env) as env:
            policy = policy(
                **{k: explore if k == "explore" else single_space(env, k) for k in wanted}
            )
    check_agent(policy)
    return dataclasses.replace(agent, policy=policy)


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


def _open_sb3(path: Path, request: _Request) -> LoadedAgent:
    check_is_model(path)
    agent = _without_policy("SB3", request, "vec_normalize")
    scaling = request.config.get("vec_normalize")
    with built(agent.env) as env:
        policy, network = load_sb3(
            path,
            env,
            run=request.run,
            explore=request.explore,
            vec_normalize=scaling,
            allow_pickle=request.allow_pickle,
        )
    return dataclasses.replace(agent, policy=policy, algorithm=f"SB3 {network}")


def _without_policy(algorithm: str, request: _Request, *more_keys: str) -> LoadedAgent:
    config, keys = request.config, ("env_config", "horizon", *more_keys)
    if unknown := [key for key in config if key not in keys]:
        raise ValueError(f"its config has no key {unknown[0]!r}, only {', '.join(keys)}.")
    if request.env is None:
        raise ValueError("it does not say which env it is for. Give one.")
    horizon = optional_limit("horizon", config.get("horizon"))
    env_config = config.get("env_config")
    if not isinstance(env_config, Mapping | None):
        raise ValueError(f"the config key 'env_config' must be a dict, not {env_config!r}.")
    source = checked_env(request.env, env_config or {})
    source = each_env(wrapped, source, request.wrapper) if request.wrapper else source
    return LoadedAgent(None, source, algorithm, {**config, "env": request.env}, horizon)
