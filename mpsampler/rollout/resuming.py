"""Telling whether a store's episodes are the start of the rollout that is asked for."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.rollout.agents import Agent
from mpsampler.rollout.digests import digest_of_agent
from mpsampler.rollout.episodes import is_cut
from mpsampler.rollout.names import name_of_env
from mpsampler.rollout.playing import Budget
from mpsampler.rollout.summary import Tally, as_json

__all__ = ["check_same", "count_kept", "settings_of"]


def settings_of(agent: Agent, **options: Any) -> dict[str, Any]:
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


def check_same(stored: Mapping[str, Any], asked: Mapping[str, Any], prefix: str = "") -> None:
    for key in {**stored, **asked}:
        then, now = stored.get(key), asked.get(key)
        if isinstance(then, dict) and isinstance(now, dict):
            check_same(then, now, f"{prefix}{key}.")
        elif then != now:
            change = f"{prefix}{key} {json.dumps(then)}, not {json.dumps(now)}"
            if key == "weights":
                change = "other weights, normalisation, policy code or env arguments"
            raise ValueError(f"Cannot resume: the store was made with {change}.")


def count_kept(stored: Iterable[AnyBatch], budget: Budget) -> Tally:
    """A cut episode is left out, and so played again, unless the budget still ends there."""
    tally = Tally()
    for episode in stored:
        used = budget.used(tally.count + 1, tally.steps + env_steps_of(episode))
        if used > budget.total:
            raise ValueError("Cannot resume: the store already holds more than is asked for.")
        if is_cut(episode) and used != budget.steps:
            break
        tally.add(episode)
    return tally
