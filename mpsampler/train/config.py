"""The keys that every trainer has, and checking a config against a trainer's defaults."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from mpsampler.train.config_files import merge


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

COMMON_DEFAULTS: dict[str, Any] = {
    "env": None,
    "env_config": {},
    "input": "sampler",
    "observation_space": None,
    "action_space": None,
    "preset": None,
    "device": "cpu",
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
    "callbacks": {"on_episode_end": None, "on_train_result": None},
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
    "multiagent": {"policies": {}, "policy_mapping_fn": None, "policies_to_train": None},
}
COMMON_OPEN_KEYS = ("env_config", "model.custom_model_config", "multiagent.policies")
COMMON_RULES = {
    "observation_space": optional(_SPACE),
    "action_space": optional(_SPACE),
    "device": Rule("'cpu', or a torch device such as 'cuda'", lambda value: isinstance(value, str)),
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
    "evaluation_interval": optional(whole(1)),
    "evaluation_num_episodes": whole(1),
    "evaluation_num_workers": whole(0),
    "callbacks.on_episode_end": optional(FUNCTION),
    "callbacks.on_train_result": optional(FUNCTION),
    "model.hidden_sizes": list_of(whole(1), "a list of layer widths"),
    "model.activation": one_of("tanh", "relu", "elu"),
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
    "multiagent.policies_to_train": optional(_NAMES),
}


def resolve(
    defaults: Mapping[str, Any],
    given: Any,
    open_keys: Collection[str] = (),
    rules: Mapping[str, Rule] | None = None,
    prefix: str = "",
) -> dict[str, Any]:
    """``given`` merged over ``defaults`` and checked. Nested keys are named with dots."""
    if not isinstance(given, Mapping):
        what = f"The config key {prefix[:-1]!r}" if prefix else "A config"
        raise ConfigError(f"{what} must be a dict, not {reprlib.repr(given)}.")
    if prefix[:-1] in open_keys:
        return merge(defaults, given)
    for key in given:
        if key not in defaults:
            raise ConfigError(_unknown(str(key), prefix, defaults))
    config = merge(defaults, given)
    for key, default in defaults.items():
        name, value = prefix + key, config[key]
        if isinstance(default, dict):
            config[key] = resolve(default, value, open_keys, rules, f"{name}.")
        elif rule := (rules or {}).get(name):
            if not rule.accepts(value):
                raise ConfigError(
                    f"The config key {name!r} must be {rule.wanted}, not {reprlib.repr(value)}."
                )
            config[key] = rule.convert(value)
    return config


def _unknown(key: str, prefix: str, defaults: Mapping[str, Any]) -> str:
    # A key of a nested dict is offered too, since bad indentation puts it one level up.
    names = {
        inner: f"{outer}.{inner}"
        for outer, value in defaults.items()
        if isinstance(value, dict)
        for inner in map(str, value)
    } | {name: name for name in defaults}
    aliases = {"learning_rate": "lr", "discount": "gamma", "fcnet_hiddens": "hidden_sizes"}
    nearest = difflib.get_close_matches(aliases.get(key, key.lower()), names, n=1, cutoff=0)
    hint = f" Did you mean {prefix + names[nearest[0]]!r}?" if nearest else ""
    return f"Unknown config key {prefix + key!r}.{hint}"
