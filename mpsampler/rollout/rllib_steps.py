"""Episodes as ``rllib rollout`` kept them: lists of ``[obs, action, next_obs, reward, done]``.

A step may have the info as a sixth item. In a multi-agent env, all but ``done`` are dicts by agent.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.columns import column
from mpsampler.data.infos import InfoLog
from mpsampler.data.multi_agent import EARLY_REWARD, AnyBatch, MultiAgentBatch
from mpsampler.data.nest import Nest, take
from mpsampler.data.spec import EnvSpec
from mpsampler.store.episodes import (
    ENV_STEP,
    info_rows,
    is_cut,
    rewards_without_action,
)

__all__ = ["from_steps", "to_steps"]

# How the old gym package told a time limit from a true end.
_TRUNCATED = "TimeLimit.truncated"

Step = list[Any]


def to_steps(episode: AnyBatch, *, save_info: bool) -> list[Step]:
    width = 6 if save_info else 5
    if isinstance(episode, EpisodeBatch):
        return [step[:width] for step in _steps_of(episode)]
    steps: list[Step] = [[{}, {}, {}, {}, False, {}][:width] for _ in range(episode.env_steps)]
    for entry in (entry for part in episode.values() for entry in part.split()):
        for own in _steps_of(entry):
            step = steps[own[5].pop(ENV_STEP)]
            for place in {*range(width)} - {4}:
                step[place][entry.agent_ids[0]] = own[place]
    for t, agent, reward in rewards_without_action(episode):
        steps[t][3][agent] = steps[t][3].get(agent, 0.0) + reward
    steps[-1][4] = not is_cut(episode)
    return steps


def _steps_of(entry: EpisodeBatch) -> list[Step]:
    n = len(entry.rewards)
    # Views would keep the sampler's whole batch alive.
    arrays = entry.observations, entry.last_observations, entry.actions, entry.env_infos
    observations, last, actions, infos = copy.deepcopy(arrays)
    seen = [*(take(observations, t) for t in range(n)), take(last, 0)]
    steps: list[Step] = [
        [seen[t], take(actions, t), seen[t + 1], reward, False, info]
        for t, (reward, info) in enumerate(
            zip(entry.rewards.tolist(), info_rows(infos, n), strict=True)
        )
    ]
    steps[-1][4] = not is_cut(entry)
    if entry.truncations[-1]:
        steps[-1][5][_TRUNCATED] = True
    return steps


def from_steps(steps: Sequence[Step], index: int) -> AnyBatch:
    """In a multi-agent episode, each agent's id serves as its policy id."""
    if not all(isinstance(step, list | tuple) and len(step) in (5, 6) for step in steps):
        raise ValueError("a step is not [obs, action, next_obs, reward, done] with or without info")
    if not isinstance(steps[0][3], Mapping):
        return _entry(steps, index, None, None)
    tracks: dict[Any, list[Step]] = defaultdict(list)
    early: dict[Any, float] = {}
    for t, (observations, actions, following, rewards, _, *infos) in enumerate(steps):
        for agent, action in actions.items():
            seen = observations[agent]
            tracks[agent].append([seen, action, seen, 0.0, False, {ENV_STEP: t}])
        # Where agents take turns, what follows from an action arrives during the others' steps.
        for agent, track in tracks.items():
            track[-1][2] = following.get(agent, track[-1][2])
            track[-1][3] += rewards.get(agent, 0.0)
            track[-1][5].update(infos[0].get(agent, {}) if infos else {})
        for agent, reward in rewards.items():
            if reward and agent not in tracks:
                early[agent] = early.get(agent, 0.0) + float(reward)
    for track in tracks.values():
        track[-1][4] = bool(steps[-1][4])
    parts = {agent: _entry(own, index, agent, early.get(agent)) for agent, own in tracks.items()}
    idle = {agent: reward for agent, reward in early.items() if agent not in tracks}
    return MultiAgentBatch(parts, [index], [len(steps)], [idle], [{a: a for a in idle}])


def _entry(steps: Sequence[Step], index: int, agent: Any, early: float | None) -> EpisodeBatch:
    n, infos = len(steps), InfoLog()
    for t, step in enumerate(steps):
        if len(step) == 6 and step[5]:
            infos.add(t, step[5])
    dones = np.array([step[4] for step in steps], bool)
    timed_out = len(steps[-1]) == 6 and bool((steps[-1][5] or {}).get(_TRUNCATED))
    seen = _stack([*(step[0] for step in steps), steps[-1][2]])
    actions = _stack([step[1] for step in steps])
    return EpisodeBatch(
        EnvSpec(_space_of(seen), _space_of(actions)),
        {} if early is None else {EARLY_REWARD: np.array([early])},
        take(seen, slice(n)),
        take(seen, [n]),
        actions,
        np.array([step[3] for step in steps], np.float64).reshape(n),
        infos.arrays(n),
        {},
        lengths=[n],
        terminations=dones & (not timed_out),
        truncations=dones & timed_out,
        episode_ids=[index],
        agent_ids=[agent],
    )


def _stack(values: Sequence[Any]) -> Nest:
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _stack([value[key] for value in values]) for key in first}
    if type(first) is tuple and all(len(value) == len(first) for value in values):
        return tuple(_stack(own) for own in zip(*values, strict=True))
    return column(values)


def _space_of(nest: Nest) -> Space[Any]:
    """The old files name no spaces, so this is the widest one of the data's shape and dtype."""
    if isinstance(nest, dict):
        return spaces.Dict([(key, _space_of(item)) for key, item in nest.items()])
    if isinstance(nest, tuple):
        return spaces.Tuple(map(_space_of, nest))
    shape, dtype = nest.shape[1:], nest.dtype
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    return spaces.Box(-np.inf, np.inf, shape, dtype) if dtype.kind == "f" else Space()
