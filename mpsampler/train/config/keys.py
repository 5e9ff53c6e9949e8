"""The keys that every trainer has, and checking a config against a trainer's defaults."""

import difflib
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from mpsampler.train.config.files import is_same, merge


class ConfigError(ValueError):
    """A mistake in a config. The message names the key."""


class Rule(NamedTuple):
    """What a value must be. ``convert`` gives an accepted value its usual type."""

    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


def number(wanted: str, accepts: Callable[[Any], bool], kind: type = float) -> Rule:
    def check(value: Any) -> bool:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return real and math.isfinite(value) and accepts(value)

    return Rule(wanted, check, kind)


def whole(least: int) -> Rule:
    """A float such as 1e5 counts, as that is how large numbers are written in files."""
    return number(f"a whole number, {least} or more", lambda x: x >= least and x == int(x), int)


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda x: isinstance(x, str) and x in choices)


def optional(rule: Rule) -> Rule:
    return Rule(
        f"{rule.wanted}, or null",
        lambda value: value is None or rule.accepts(value),
        lambda value: None if value is None else rule.convert(value),
    )


def list_of(rule: Rule, wanted: str, length: int | None = None) -> Rule:
    def check(value: Any) -> bool:
        fits = isinstance(value, list | tuple) and length in (None, len(value))
        return fits and all(map(rule.accepts, value))

    return Rule(wanted, check, lambda value: [rule.convert(item) for item in value])


def unused(reason: str) -> Rule:
    return Rule(f"null, as {reason}", lambda value: value is None)


NUMBER = number("a number", lambda x: True)
POSITIVE = number("a number above 0", lambda x: x > 0)
NOT_NEGATIVE = number("a number, 0 or more", lambda x: x >= 0)
FRACTION = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
FUNCTION = Rule("a function", callable)
MAPPING = Rule("a dict", lambda value: isinstance(value, Mapping))
_SPACE = Rule("a gymnasium space", lambda value: isinstance(value, Space))
_NAMES = list_of(Rule("", lambda value: isinstance(value, str)), "a list of policy ids (strings)")
_SIZE, _SIDES = whole(1), list_of(whole(1), "", 2)
_SIZE_OR_SIDES = Rule(
    "",
    lambda value: _SIZE.accepts(value) or _SIDES.accepts(value),
    lambda value: (_SIZE if _SIZE.accepts(value) else _SIDES).convert(value),
)
_TRIPLE = list_of(_SIZE_OR_SIDES, "", 3)
_CONVOLUTION = _TRIPLE._replace(accepts=lambda x: _TRIPLE.accepts(x) and _SIZE.accepts(x[0]))

CALLBACKS = "on_episode_start", "on_episode_step", "on_episode_end", "on_train_result"
#: The keys that ``evaluation_config`` can change.
EVALUATION_KEYS = "explore", "env_config", "horizon", "num_envs_per_worker"

COMMON_DEFAULTS: dict[str, Any] = {
    "env": None,
    "env_config": {},
    "input": "sampler",
    "observation_space": None,
    "action_space": None,
    "preset": None,
    "applied_preset": None,
    "preprocessor": None,
    "device": "cpu",
    "inference": None,
    "output": None,
    "explore": None,
    "log_level": None,
    "min_iter_time_s": 0.0,
    "min_timesteps_per_iteration": 0,
    "metrics_smoothing_episodes": 100,
    "num_workers": 0,
    "num_envs_per_worker": 1,
    "backend": "multiprocessing",
    "rollout_fragment_length": 200,
    "batch_mode": "truncate_episodes",
    "horizon": None,
    "gamma": 0.99,
    "lr": 3e-4,
    "seed": None,
    "observation_filter": "NoFilter",
    "check_finite": False,
    "evaluation_interval": None,
    "evaluation_num_episodes": 10,
    "evaluation_num_workers": 0,
    "evaluation_config": {},
    "callbacks": dict.fromkeys(CALLBACKS),
    "model": {
        "hidden_sizes": [64, 64],
        "activation": "tanh",
        "conv_filters": None,
        "conv_activation": "relu",
        "vf_share_layers": False,
        "initial_log_std": 0.0,
        "use_lstm": False,
        "lstm_cell_size": 64,
        "max_seq_len": 20,
        "lstm_use_prev_action": False,
        "lstm_use_prev_reward": False,
        "custom_model": None,
        "custom_model_config": {},
    },
    "multiagent": {
        "policies": {},
        "policy_mapping_fn": None,
        "matchmaker": None,
        "policies_to_train": None,
    },
}
COMMON_OPEN_KEYS = (
    "env_config",
    "evaluation_config",
    "model.custom_model_config",
    "multiagent.policies",
)
#: The keys that are read at each use, so that a change after construction takes effect.
COMMON_LIVE_KEYS = (
    *("rollout_fragment_length", "min_iter_time_s", "min_timesteps_per_iteration", "callbacks"),
    *("evaluation_interval", "evaluation_num_episodes", "metrics_smoothing_episodes"),
)
COMMON_RULES = {
    "observation_space": optional(_SPACE),
    "action_space": optional(_SPACE),
    "device": Rule("'cpu', or a torch device such as 'cuda'", lambda value: isinstance(value, str)),
    "inference": optional(one_of("workers", "parent")),
    "preprocessor": optional(
        Rule(
            "'deepmind', 'rllib' or a Preprocessor's class",
            lambda value: isinstance(value, type) or one_of("deepmind", "rllib").accepts(value),
        )
    ),
    "output": optional(
        Rule("a folder's path", lambda x: isinstance(x, str | os.PathLike), os.fspath)
    ),
    "explore": optional(FLAG),
    "log_level": optional(one_of("DEBUG", "INFO", "WARN", "WARNING", "ERROR", "CRITICAL")),
    "min_iter_time_s": NOT_NEGATIVE,
    "min_timesteps_per_iteration": whole(0),
    "metrics_smoothing_episodes": whole(1),
    "num_workers": whole(0),
    "num_envs_per_worker": whole(1),
    "backend": one_of("multiprocessing", "local", "ray"),
    "rollout_fragment_length": whole(1),
    "batch_mode": one_of("truncate_episodes", "complete_episodes"),
    "horizon": optional(whole(1)),
    "gamma": FRACTION,
    "lr": POSITIVE,
    "seed": optional(whole(0)),
    "observation_filter": one_of("NoFilter", "MeanStdFilter"),
    "check_finite": FLAG,
    "evaluation_interval": optional(whole(0)),
    "evaluation_num_episodes": whole(1),
    "evaluation_num_workers": whole(0),
    **{f"callbacks.{name}": optional(FUNCTION) for name in CALLBACKS},
    "model.hidden_sizes": list_of(whole(1), "a list of layer widths"),
    "model.activation": one_of("tanh", "relu", "elu", "linear"),
    "model.conv_filters": optional(list_of(_CONVOLUTION, "a list of [channels, kernel, stride]")),
    "model.conv_activation": one_of("tanh", "relu", "elu"),
    "model.vf_share_layers": FLAG,
    "model.initial_log_std": number("a number from -20 to 20", lambda x: abs(x) <= 20),
    "model.use_lstm": FLAG,
    "model.lstm_cell_size": whole(1),
    "model.max_seq_len": whole(1),
    "model.lstm_use_prev_action": FLAG,
    "model.lstm_use_prev_reward": FLAG,
    "model.custom_model": optional(Rule("a torch module, or a function that builds one", callable)),
    "multiagent.policy_mapping_fn": optional(
        Rule("a function or a dict", lambda value: callable(value) or isinstance(value, dict))
    ),
    "multiagent.matchmaker": optional(Rule("a function", callable)),
    "multiagent.policies_to_train": optional(_NAMES),
}


def resolve(
    defaults: Mapping[str, Any],
    given: Any,
    open_keys: Collection[str] = (),
    rules: Mapping[str, Rule] | None = None,
    prefix: str = "",
    other_names: Collection[str] = (),
) -> dict[str, Any]:
    """``given`` merged over ``defaults`` and checked. Nested keys are named with dots.

    ``other_names`` may be suggested for an unknown key, besides those of ``defaults``.
    """
    if not isinstance(given, Mapping):
        what = f"The config key {prefix[:-1]!r}" if prefix else "A config"
        raise ConfigError(f"{what} must be a dict, not {reprlib.repr(given)}.")
    if prefix[:-1] in open_keys:
        return merge(defaults, given)
    for key in given:
        if key not in defaults:
            raise ConfigError(_unknown(str(key), prefix, defaults, other_names))
    config = merge(defaults, given)
    for key, default in defaults.items():
        name, value = prefix + key, config[key]
        if isinstance(default, dict):
            config[key] = resolve(default, value, open_keys, rules, f"{name}.", other_names)
        elif rule := (rules or {}).get(name):
            config[key] = checked(name, value, rule)
    return config


def checked(name: str, value: Any, rule: Rule) -> Any:
    if not rule.accepts(value):
        raise ConfigError(
            f"The config key {name!r} must be {rule.wanted}, not {reprlib.repr(value)}."
        )
    return rule.convert(value)


def yielding_schedules(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``base`` whose schedules do not override the new values that ``given`` has.

    That of ``lr`` is rescaled to start at the given one, and any other is dropped.
    """
    config = merge(base, {})
    for key, value in given.items():
        points = config.get(name := f"{key}_schedule")
        if points and not is_same(value, config.get(key)):
            if key == "lr" and NOT_NEGATIVE.accepts(value) and (first := points[0][1]):
                config[name] = [[step, lr * (value / first)] for step, lr in points]
            else:
                config[name] = None
    return config


def evaluation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The ``EVALUATION_KEYS`` of ``config``, with its ``evaluation_config`` laid over them."""
    prefix, defaults = "evaluation_config.", {key: config[key] for key in EVALUATION_KEYS}
    if others := (config["evaluation_config"].keys() - defaults.keys()) & config.keys():
        raise ConfigError(
            f"The config key '{prefix}{min(others)}' is not offered. Evaluation can change only "
            f"{', '.join(EVALUATION_KEYS)}."
        )
    rules = {prefix + key: rule for key, rule in COMMON_RULES.items()}
    return resolve(defaults, config["evaluation_config"], [f"{prefix}env_config"], rules, prefix)


def _unknown(key: str, prefix: str, defaults: Mapping[str, Any], others: Collection[str]) -> str:
    paths = [
        *(name.removeprefix(prefix) for name in others if name.startswith(prefix)),
        # A key of a nested dict is offered too, since bad indentation puts it one level up.
        *(f"{k}.{inner}" for k, v in defaults.items() if isinstance(v, dict) for inner in v),
        *defaults,
    ]
    names = {path.rpartition(".")[2]: path for path in paths}
    meant = {"learning_rate": "lr", "discount": "gamma"}.get(key, key.lower())
    nearest = difflib.get_close_matches(meant, names, n=1, cutoff=0.8)
    hint = f" Did you mean {prefix + names[nearest[0]]!r}?" if nearest else ""
    return f"Unknown config key {prefix + key!r}.{hint}"
