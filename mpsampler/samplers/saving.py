"""A sampler's state as plain data, for pickling.

The format is a dict. ``payloads`` is a list of pickles, each a list of byte frames as written by
``ipc.pickling.dump``; the other keys refer to them by index. ``recipes`` has each worker's state.
Version 2 added ``reset_options``, ``parent_policy``, and options that version 1 lacks.
Version 3 added to each recipe the ``calls`` that had changed the envs.
Version 4 has the roster of a PolicyMap where its agent and parameters had a set of keys.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from mpsampler.errors import warn_caller
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.call_log import EnvCall
from mpsampler.pool.context import Filters
from mpsampler.pool.desired_state import (
    AgentChange,
    DesiredState,
    EnvChange,
    ParentPolicy,
    WorkerState,
)
from mpsampler.pool.options import Options
from mpsampler.pool.pool import WorkerPool
from mpsampler.samplers.collect import Collector
from mpsampler.samplers.freezing import Freezer
from mpsampler.samplers.planning import WholeEpisodePlanner
from mpsampler.seeding.generators import derive, for_this_rank
from mpsampler.workers.factory import make_driver

FORMAT_VERSION = 4

ChangeT = TypeVar("ChangeT", AgentChange, EnvChange)


def save(collector: Collector) -> dict[str, Any]:
    pool = collector.pool
    pool.complete_call_logs()
    collector.try_updates()  # with a bad one, the pickle could never be loaded
    if unsaved := pool.failures.unsaved:
        warn_caller(
            f"{unsaved} are not pickled with a sampler, and start anew when it is loaded. "
            "Those of an observation_filter are kept."
        )
    payloads: dict[Payload, int] = {}

    def index(payload: Payload) -> int:
        return payloads.setdefault(payload, len(payloads))

    states = pool.versions.current.workers
    logs = list(zip(pool.call_logs, states, strict=True))
    calls = [log.lasting(own.replaced_at()) for log, own in logs]
    states = tuple(own._replace(envs=tuple(log.env_changes(own))) for log, own in logs)
    for gap in dict.fromkeys(filter(None, (log.gap(own.replaced_at()) for log, own in logs))):
        warn_caller(f"When this sampler is loaded, its envs will lack {gap}.")
    # In the order in which they were made, which their new serial numbers will then show too.
    made = [payload for own in states for payload in own.payloads()]
    made += [call.request for own in calls for call, _ in own]
    for payload in sorted(made, key=lambda own: own.serial):
        index(payload)
    recipes = [
        {
            "agent": own.agent and (index(own.agent.payload), *own.agent[1:]),
            "params": [(index(change.payload), *change[1:]) for change in own.params],
            "envs": [(index(change.payload), *change[1:]) for change in own.envs],
            "calls": [
                (index(call.request), call.name, call.sets, reset) for call, reset in changes
            ],
        }
        for own, changes in zip(states, calls, strict=True)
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
        "restarts": pool.failures.restarts,
        "next_episode_ids": pool.next_episode_ids,
        "mean_episode_length": collector.planner.mean_length,
        "filters": collector.filters and tuple(collector.filters),
        "turn": collector.planner.turn,
        # The copy's streams are new, and depend on how far the original had come.
        "stream_seed": derive(pool.seed, "copy", collector.calls),
    }


def load_pool(
    state: dict[str, Any], make_backend: Callable[[Options], Backend]
) -> tuple[WorkerPool, Freezer, int]:
    """The pool, its freezer, and the seed that the sampler was given."""
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This sampler has format version {state['format_version']}. Upgrade mpsampler."
        )
    segments = SegmentPool()
    payloads = dict(enumerate(Payload(frames, segments) for frames in state["payloads"]))
    workers, calls = [], []
    for saved in state["recipes"]:
        agent = saved["agent"] and AgentChange(payloads[saved["agent"][0]], *saved["agent"][1:])
        params = tuple(AgentChange(payloads[index], *rest) for index, *rest in saved["params"])
        if state["format_version"] < 4:
            ids = agent and agent.roster
            agent = agent and agent._replace(roster=ids and dict.fromkeys(sorted(ids, key=repr), 0))
            params = tuple(own._replace(roster=None) for own in params)
        envs = tuple(EnvChange(payloads[index], *rest) for index, *rest in saved["envs"])
        params, envs = _numbered_in_order(params), _numbered_in_order(envs)
        workers.append(WorkerState(agent, params, envs, any(own.per_env for own in envs)))
        calls.append(
            [
                (EnvCall(payloads[index], name, sets=sets), reset)
                for index, name, sets, reset in saved.get("calls", ())
            ]
        )
    policy = None
    if frozen := payloads.get(state.get("parent_policy", -1)):
        policy = ParentPolicy(loaded := frozen.load(), loaded)
    desired = DesiredState(tuple(workers), state["agent_version"], policy)
    options, frozen = Options(**state["options"]), payloads[state["factory"]]
    backend, factory = make_backend(options), frozen.load()
    seed = for_this_rank(state["stream_seed"])
    pool = WorkerPool(backend, options, segments, make_driver, frozen, desired, seed)
    pool.settings = None, payloads.get(state.get("reset_options", -1))
    for log, own, worker in zip(pool.call_logs, calls, workers, strict=True):
        log.hold(worker.envs)
        log.keep(own)
    return pool, Freezer(factory, segments, options, backend), factory.seed


def _numbered_in_order(changes: tuple[ChangeT, ...]) -> tuple[ChangeT, ...]:
    """A worker is sent the changes whose serial numbers follow the one that it holds."""
    if all(a.payload.serial <= b.payload.serial for a, b in itertools.pairwise(changes)):
        return changes
    return tuple(own._replace(payload=Payload(own.payload.frames())) for own in changes)


def restore_counters(state: dict[str, Any], collector: Collector) -> None:
    collector.total_env_steps = state["total_env_steps"]
    collector.set_filters(state["filters"] and Filters(*state["filters"]))
    collector.planner = WholeEpisodePlanner(state["mean_episode_length"], state["turn"])
    collector.pool.failures.restarts = state["restarts"]
    collector.pool.next_episode_ids = state["next_episode_ids"]
