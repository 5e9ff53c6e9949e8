"""Telling whether a store's episodes are the start of the rollout that is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.envs.resolver import name_of_env
from mpsampler.rollout.agents.digests import digest_of_agent
from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.agents.sources import digests_of_code
from mpsampler.rollout.episodes import Budget
from mpsampler.rollout.summary import RolloutStats, as_json
from mpsampler.store.episodes import is_cut, separate
from mpsampler.store.manifest import first_difference

__all__ = ["continued_settings", "count_kept", "settings_of"]


def settings_of(agent: LoadedAgent, **options: Any) -> dict[str, Any]:
    """All that decides what a store holds, but the seed and the budget."""
    settings: dict[str, Any] = as_json(
        {
            "algorithm": agent.algorithm,
            "env": name_of_env(agent.config["env"]),
            **options,
            "config": {key: value for key, value in agent.config.items() if key != "env"},
            "weights": digest_of_agent(agent),
            "code": digests_of_code(agent),
        }
    )
    return settings


def continued_settings(
    manifest: Mapping[str, Any], seed: int, settings: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """``settings`` as the store that is resumed keeps them.

    Args:
        given: The config that the user has put over the agent's own.

    Raises:
        ValueError: If the store was made otherwise.
    """
    stored = {"seed": manifest["seed"], **manifest["settings"]}
    config = _without_new_keys(settings["config"], stored.get("config", {}), given)
    asked = {"seed": seed, **settings, "config": config}
    then, now = stored.pop("code", settings["code"]), asked.pop("code")  # it was once not kept
    if change := first_difference(stored, asked):
        if change.startswith("weights "):
            change = "other weights, normalisation, policy code or env arguments"
        raise ValueError(f"Cannot resume: the store was made with {change}.")
    if edited := [name for name in then | now if then.get(name) != now.get(name)]:
        raise ValueError(
            f"Cannot resume: the store was made with other code in the module {edited[0]}. Undo "
            "the edit, or choose another folder."
        )
    return {**settings, "config": config}


def _without_new_keys(
    config: Mapping[str, Any], stored: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """An upgrade adds keys to a trainer's config, with defaults that keep what it did before."""
    result = {key: value for key, value in config.items() if key in stored or key in given}
    for key in "model", "multiagent":
        if isinstance(stored.get(key), dict) and isinstance(config.get(key), dict):
            result[key] = _without_new_keys(config[key], stored[key], given.get(key) or {})
    return result


def count_kept(stored: Iterable[AnyBatch], budget: Budget) -> RolloutStats:
    """A cut episode is left out, and so run again, unless the budget still ends there."""
    stats = RolloutStats()
    for batch in stored:
        count = len(batch.episode_ids)
        used = budget.used(stats.count + count, stats.steps + env_steps_of(batch))
        if used > budget.total:
            raise ValueError("Cannot resume: the store already holds more than is asked for.")
        if is_cut(batch) and used != budget.steps:  # only a store's last episode can be
            for episode in list(separate(batch, 0))[:-1]:
                stats.add(episode)
            break
        stats.add(batch)
    return stats
