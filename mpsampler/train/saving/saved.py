"""Using a checkpoint without training: what it holds, and its agent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.envs.resolver import NamedEnv, registered_creator
from mpsampler.errors import as_value_error
from mpsampler.store.files import PathLike
from mpsampler.store.tagged_json import Pickled
from mpsampler.train.config.files import merge
from mpsampler.train.config.keys import yielding_schedules
from mpsampler.train.registry import get_trainer_class
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.values import pickled_names
from mpsampler.train.trainer import Trainer
from mpsampler.train.weights import SelfFiltering

__all__ = ["SavedAgent", "describe_checkpoint", "is_checkpoint", "load_agent"]


@dataclass(frozen=True)
class SavedAgent:
    """What a sampler needs to run a checkpoint.

    Attributes:
        policy: A policy, or for a PettingZoo env a ``PolicyMap``. PPO and DQN report the agent
            info "value", and their layers are under ``network``.
        env: For a sampler's ``envs``. An env that was given by id is a gymnasium spec. A
            list of envs is a list with one for each worker.
        observation_filter: None, a ``MeanStdFilter``, or for a PettingZoo env a dict of them by
            policy id. Build the sampler with ``MeanStdFilter()``, then assign this.
        config: The trainer's config, without callbacks.
        algorithm: The trainer's name, such as "PPO".
        horizon: For a sampler's ``max_episode_length``.
    """

    policy: Any
    env: Any
    observation_filter: Any
    config: dict[str, Any]
    algorithm: str
    horizon: int | None


def is_checkpoint(path: PathLike) -> bool:
    """Whether ``path`` is a checkpoint, even a damaged one, or a folder that holds one."""
    return checkpoints.find(path) is not None


def describe_checkpoint(path: PathLike) -> dict[str, Any]:
    """A summary in plain JSON values. It imports no torch and unpickles nothing.

    The keys are ``path``, ``format_version``, ``algorithm``, ``env``, ``training_iteration``,
    ``timesteps_total``, ``episodes_total``, ``time_total_s``, ``episode_reward_mean``,
    ``policies``, ``config``, ``pickled`` and ``imports``. The last two list what loading would
    unpickle and import, if ``allow_pickle`` lets it.
    """
    folder, contents = checkpoints.read(path)
    config = _plain(contents["config"])
    rewards = [episode["reward"] for episode in contents["recent_episodes"]]
    return {
        "path": str(folder),
        "format_version": contents["format_version"],
        "algorithm": contents["algorithm"],
        "env": config["env"],
        **_plain(contents["counters"]),
        "episode_reward_mean": _plain(float(np.mean(rewards))) if rewards else None,
        "policies": _plain(contents["policies"]),
        "config": config,
        "pickled": list(pickled_names(contents)),
        "imports": _imports(contents["config"]),
    }


def load_agent(
    path: PathLike,
    *,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    explore: bool = False,
    allow_pickle: bool = False,
) -> SavedAgent:
    """The agent of a checkpoint, or of the latest one in a folder. It starts no workers.

    Args:
        env: Replaces the checkpoint's env, and must have the same spaces.
        config: Merged over the checkpoint's.
        explore: Whether the policy acts as it does in training, rather than greedily.
        allow_pickle: Whether to run the code that the checkpoint holds or names, which can do
            anything. What ``env`` and ``config`` replace is never run.

    Raises:
        ValueError: With one line, if the checkpoint is missing, damaged, newer or mismatched,
            or needs ``allow_pickle``.
    """
    try:
        # With no input, no server is opened and no stored data is read.
        trainer = load_trainer(
            path,
            env=env,
            config=config,
            allow_pickle=allow_pickle,
            input=None,
            device="cpu",
            log_level=None,
        )
    except ImportError as error:
        raise ValueError(str(error)) from None
    with trainer:
        policies = trainer._policies
        if trainer.name == "script" and policies.env.source is None:
            raise ValueError(f"{path} is from a script with no env, so it holds no agent.")
        agent = policies.agent(explore=explore, reports_value=True)
        observation_filter = policies.sampler_filter
        if observation_filter is not None and policies.outsiders:  # whom a sampler's would reach
            own = {key: SelfFiltering(agent.policies[key]) for key in observation_filter}
            agent, observation_filter = agent.with_policies(agent.policies | own), None
        return SavedAgent(
            policy=agent,
            env=policies.env.source_for_playing(trainer._collector.env_statistics),
            observation_filter=observation_filter,
            config=trainer.config,
            algorithm=trainer.name,
            horizon=trainer.config["horizon"],
        )


def saved_env(path: PathLike, *, allow_pickle: bool = False) -> tuple[Any, dict[str, Any]]:
    """A checkpoint's env and ``env_config``. It raises as ``load_agent`` does."""
    folder, contents = checkpoints.read(path)
    keys = {key: contents["config"].get(key) for key in ("env", "env_config")}
    config = _loaded(folder, contents["env_creator"], keys, {}, allow_pickle)
    return config["env"], config["env_config"] or {}


def load_trainer(
    path: PathLike,
    *,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    **overrides: Any,
) -> Trainer:
    """A trainer built from a checkpoint's own config, and restored from it."""
    folder, contents = checkpoints.read(path)
    if not isinstance(config, Mapping | None):
        raise ValueError(f"config must be a dict, not {config!r}.")
    cannot = f"The checkpoint {folder} cannot be loaded"
    own_parts = [contents["trainer_class"], contents["learner"]]
    checkpoints.check_allowed(folder, pickled_names(own_parts), allow_pickle)
    with as_value_error(cannot):
        own_class = checkpoints.unpickled(contents["trainer_class"])
    trainer_class: type[Trainer] = own_class or get_trainer_class(contents["algorithm"])
    preset = contents["config"].get("preset")
    if (config or {}).get("preset", preset) != preset:
        raise ValueError(
            f"{cannot} with another preset, as its config already has a value for every key. "
            "Give the keys that are to change."
        )
    saved = merge(trainer_class._defaults(), contents["config"]) | {"applied_preset": preset}
    changes = trainer_class._translate(config or {}, saved)
    saved = yielding_schedules(saved, changes)
    changes |= overrides | ({} if env is None else {"env": env})
    if contents.get("had_reader") and "input" not in changes:
        raise ValueError(
            f"{cannot} without its 'input', a function, which is not saved. Give --listen again, "
            "or the 'input' 'sampler' to learn from the env."
        )
    trainer = trainer_class(_loaded(folder, contents["env_creator"], saved, changes, allow_pickle))
    try:
        if any(pickled_names(contents["learner"])):
            trainer.restore(folder, allow_pickle=allow_pickle)
        else:  # a subclass's restore may take only the path
            trainer.restore(folder)
    except BaseException:
        trainer.stop()
        raise
    return trainer


def _loaded(
    folder: Path,
    creator: Pickled | None,
    saved: Mapping[str, Any],
    changes: Mapping[str, Any],
    allow_pickle: bool,
) -> dict[str, Any]:
    """The saved config under the user's changes. What those replace is never run."""
    name, kept = saved["env"], _not_replaced(saved, changes)
    given = changes.get("env", name)
    is_unknown = isinstance(given, str) and given == name and not registered_creator(name)
    creator = creator if is_unknown else None
    code = [*pickled_names([kept, creator]), *_imports(kept)]
    checkpoints.check_allowed(folder, code, allow_pickle)
    with as_value_error(f"The checkpoint {folder} cannot be loaded"):
        config = merge(checkpoints.unpickled(kept), changes)
        if creator is not None:
            config["env"] = NamedEnv(name, checkpoints.unpickled(creator))
    return config


def _not_replaced(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A plain dict is merged into what was saved, which may be a pickled subclass of dict."""
    kept = {}
    for key, value in saved.items():
        if key not in changes:
            kept[key] = value
        elif isinstance(value, dict) and isinstance(changes[key], Mapping):
            kept[key] = _not_replaced(value, changes[key]) if type(value) is dict else value
        elif isinstance(value, Pickled) and value.data and type(changes[key]) is dict:
            kept[key] = value
    return kept


def _imports(config: Mapping[str, Any]) -> list[str]:
    """The ``module:name`` strings that a trainer would import: its envs, and a script."""

    def names(value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [name for item in value for name in names(item)]
        return [value] if isinstance(value, str) and ":" in value else []

    envs = [name for name in names(config.get("env")) if not registered_creator(name)]
    return envs + names(config.get("function"))


def _plain(value: Any) -> Any:
    if isinstance(value, Pickled):
        return f"<{value.name}>"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else repr(value)
