"""A sampler's state as plain data, for pickling.

The format is a dict. ``payloads`` is a list of pickles, each a list of byte frames as written by
``ipc.pickling.dump``; the other keys refer to them by index. ``recipes`` has each worker's state.
Version 2 added ``reset_options``, ``parent_policy``, and options that version 1 lacks.
"""

import dataclasses
import itertools
from typing import Any

from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.pool.context import Filters
from mpsampler.pool.desired_state import (
    AgentChange,
    DesiredState,
    EnvChange,
    ParentPolicy,
    WorkerState,
)
from mpsampler.pool.options import Options
from mpsampler.samplers.collect import Collector
from mpsampler.samplers.planning import WholeEpisodePlanner
from mpsampler.seeding.generators import derive

FORMAT_VERSION = 2


def save(collector: Collector) -> dict[str, Any]:
    pool = collector.pool
    payloads: dict[Payload, int] = {}

    def index(payload: Payload) -> int:
        return payloads.setdefault(payload, len(payloads))

    recipes = [
        {
            "agent": own.agent and (index(own.agent.payload), *own.agent[1:]),
            "params": [(index(change.payload), *change[1:]) for change in own.params],
            "envs": [(index(change.payload), *change[1:]) for change in own.envs],
        }
        for own in pool.versions.current.workers
    ]
    options, policy = pool.settings[1], pool.versions.current.policy
    return {
        "format_version": FORMAT_VERSION,
        "factory": index(pool.factory),
        "options": dataclasses.asdict(pool.options),
        "recipes": recipes,
        "reset_options": options and index(options),
        "parent_policy": policy and index(freeze(policy.original, "the agent")),
        "payloads": [[bytes(frame) for frame in payload.frames()] for payload in payloads],
        "agent_version": pool.versions.current.version,
        "total_env_steps": collector.total_env_steps,
        "restarts": pool.restarts,
        "next_episode_ids": pool.next_episode_ids,
        "mean_episode_length": collector.planner.mean_length,
        "filters": collector.filters and tuple(collector.filters),
        "turn": collector.planner.turn,
        # The copy's streams are new, and depend on how far the original had come.
        "stream_seed": derive(pool.seed, "copy", collector.calls),
    }


def read(
    state: dict[str, Any], segments: SegmentPool
) -> tuple[Payload, Options, DesiredState, Payload | None]:
    """The worker factory, the options, the workers' states and the reset options."""
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This sampler has format version {state['format_version']}. Upgrade mpsampler."
        )
    payloads = dict(enumerate(Payload(frames, segments) for frames in state["payloads"]))
    workers = []
    for saved in state["recipes"]:
        agent = saved["agent"] and AgentChange(payloads[saved["agent"][0]], *saved["agent"][1:])
        params = tuple(AgentChange(payloads[index], *rest) for index, *rest in saved["params"])
        if any(a.payload.serial > b.payload.serial for a, b in itertools.pairwise(params)):
            # A worker is sent the parameters whose serial numbers follow the one that it holds.
            params = tuple(own._replace(payload=Payload(own.payload.frames())) for own in params)
        envs = tuple(EnvChange(payloads[index], *rest) for index, *rest in saved["envs"])
        workers.append(WorkerState(agent, params, envs, 0, any(own.per_env for own in envs)))
    policy = None
    if frozen := payloads.get(state.get("parent_policy", -1)):
        policy = ParentPolicy(loaded := frozen.load(), loaded)
    desired = DesiredState(tuple(workers), state["agent_version"], policy)
    reset_options = payloads.get(state.get("reset_options", -1))
    return payloads[state["factory"]], Options(**state["options"]), desired, reset_options


def restore_counters(state: dict[str, Any], collector: Collector) -> None:
    collector.total_env_steps = state["total_env_steps"]
    collector.set_filters(state["filters"] and Filters(*state["filters"]))
    collector.planner = WholeEpisodePlanner(state["mean_episode_length"], state["turn"])
    collector.pool.restarts = state["restarts"]
    collector.pool.next_episode_ids = state["next_episode_ids"]
