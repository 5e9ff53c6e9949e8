"""Telling whether a store's episodes are the start of the rollout that is asked for."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.envs.resolver import name_of_env
from mpsampler.rollout.agents.digests import digest_of_agent
from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.episodes import Budget
from mpsampler.rollout.summary import RolloutStats, as_json
from mpsampler.store.episodes import is_cut, separate

__all__ = ["check_same_run", "count_kept", "settings_of"]


def settings_of(agent: LoadedAgent, **options: Any) -> dict[str, Any]:
    """All that decides what a store holds, but the seed and the budget."""
    settings: dict[str, Any] = as_json(
        {
            "algorithm": agent.algorithm,
            "env": name_of_env(agent.config["env"]),
            **options,
            "config": {key: value for key, value in agent.config.items() if key != "env"},
            "weights": digest_of_agent(agent),
        }
    )
    return settings


def check_same_run(manifest: Mapping[str, Any], seed: int, settings: Mapping[str, Any]) -> None:
    stored = {"seed": manifest["seed"], **manifest["settings"]}
    asked = {"seed": seed, **settings}
    if manifest["format_version"] == 1 and "num_workers" in stored.get("config", ()):
        # A trainer's config has gained keys since, whose defaults keep what it did then.
        asked["config"] = _keys_of(stored["config"], asked["config"])
    _check_same(stored, asked, "")


def _keys_of(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in asked.items() if key in stored}
    if isinstance(stored.get("model"), dict) and isinstance(asked.get("model"), dict):
        result["model"] = _keys_of(stored["model"], asked["model"])
    return result


def _check_same(stored: Mapping[str, Any], asked: Mapping[str, Any], prefix: str) -> None:
    for key in {**stored, **asked}:
        then, now = stored.get(key), asked.get(key)
        if isinstance(then, dict) and isinstance(now, dict):
            _check_same(then, now, f"{prefix}{key}.")
        elif then != now:
            change = f"{prefix}{key} {json.dumps(then)}, not {json.dumps(now)}"
            if key == "weights":
                change = "other weights, normalisation, policy code or env arguments"
            raise ValueError(f"Cannot resume: the store was made with {change}.")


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
