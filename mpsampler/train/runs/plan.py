"""What ``--config`` says: a trainer's config, and perhaps its algorithm and when to stop."""

from typing import Any, NamedTuple

from mpsampler.train.config.files import read_config, source_name
from mpsampler.train.config.keys import NUMBER, ConfigError, Rule, checked, optional, resolve, whole

_NAME = optional(Rule("an algorithm's name", lambda value: isinstance(value, str)))
_STOP_RULES = {
    "stop.episode_reward_mean": optional(NUMBER),
    "stop.timesteps_total": optional(whole(1)),
}


class Plan(NamedTuple):
    run: str | None
    settings: dict[str, Any]
    stop_reward: float | None = None
    stop_timesteps: int | None = None


def read_plan(config: str | None, run: str | None = None) -> Plan:
    """``run`` is the option, which overrides the config's key."""
    settings = {} if config is None else read_config(config)
    if config is None or run == "script":  # whose function may have its own use for those keys
        return Plan(run, settings)
    limits = dict.fromkeys(("episode_reward_mean", "timesteps_total"))
    try:
        named = checked("run", settings.pop("run", None), _NAME)
        stop = resolve(limits, settings.pop("stop", {}), rules=_STOP_RULES, prefix="stop.")
    except ConfigError as error:
        raise ValueError(f"{source_name(config)}: {error}") from None
    return Plan(run or named, settings, stop["episode_reward_mean"], stop["timesteps_total"])
