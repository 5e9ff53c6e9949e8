"""A sampler's state as plain data, for pickling.

Format 1 is a dict. ``payloads`` is a list of pickles, each a list of byte frames as written by
``ipc.pickling.dump``; ``factory`` and the ``recipes`` refer to them by index.
"""

import dataclasses
from typing import Any

from mpsampler.envs.seeding import derive
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.segments import SegmentPool
from mpsampler.pool.desired_state import AgentChange, DesiredState, EnvChange, WorkerState
from mpsampler.pool.options import Options
from mpsampler.samplers.coordinator import Coordinator
from mpsampler.samplers.planning import WholeEpisodePlanner
from mpsampler.workers.context import Filters

FORMAT_VERSION = 1


def save(coordinator: Coordinator, factory: Payload, options: Options) -> dict[str, Any]:
    supervisor = coordinator.supervisor
    payloads: dict[Payload, int] = {}

    def index(payload: Payload) -> int:
        return payloads.setdefault(payload, len(payloads))

    recipes = [
        {
            "agent": recipe.agent and (index(recipe.agent.payload), *recipe.agent[1:]),
            "params": [(index(change.payload), *change[1:]) for change in recipe.params],
            "envs": [(index(change.payload), *change[1:]) for change in recipe.envs],
        }
        for recipe in supervisor.ledger.recipes
    ]
    return {
        "format_version": FORMAT_VERSION,
        "factory": index(factory),
        "options": dataclasses.asdict(options),
        "recipes": recipes,
        "payloads": [[bytes(frame) for frame in payload.frames()] for payload in payloads],
        "agent_version": supervisor.ledger.version,
        "total_env_steps": coordinator.total_env_steps,
        "restarts": supervisor.restarts,
        "next_episode_ids": [post.next_episode_id for post in supervisor.posts],
        "mean_episode_length": coordinator.planner.mean_length,
        "filters": coordinator.filters and tuple(coordinator.filters),
        "turn": coordinator.planner.turn,
        # The copy's streams are new, and depend on how far the original had come.
        "stream_seed": derive(supervisor.seed, "copy", coordinator.calls),
    }


def read(state: dict[str, Any], pool: SegmentPool) -> tuple[Payload, Options, DesiredState]:
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This sampler has format version {state['format_version']}. Upgrade mpsampler."
        )
    payloads = [Payload(frames, pool) for frames in state["payloads"]]
    recipes = tuple(
        WorkerState(
            saved["agent"] and AgentChange(payloads[saved["agent"][0]], *saved["agent"][1:]),
            tuple(AgentChange(payloads[index], *rest) for index, *rest in saved["params"]),
            tuple(EnvChange(payloads[index], *rest) for index, *rest in saved["envs"]),
        )
        for saved in state["recipes"]
    )
    ledger = DesiredState(recipes, state["agent_version"])
    return payloads[state["factory"]], Options(**state["options"]), ledger


def restore_counters(state: dict[str, Any], coordinator: Coordinator) -> None:
    coordinator.total_env_steps = state["total_env_steps"]
    coordinator.set_filters(state["filters"] and Filters(*state["filters"]))
    coordinator.planner = WholeEpisodePlanner(state["mean_episode_length"], state["turn"])
    coordinator.supervisor.restarts = state["restarts"]
    for post, first in zip(coordinator.supervisor.posts, state["next_episode_ids"], strict=True):
        post.next_episode_id = first
