"""Batches that hold one episode: making them and cutting them short.

An episode is *cut* if the step budget ended it. Like a fragment, it then has a last step that is
neither terminated nor truncated.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch, assemble
from mpsampler.data.columns import column
from mpsampler.data.infos import Infos, mask_key, mask_of, with_own_flags_marked
from mpsampler.data.multi_agent import EARLY_REWARD, AnyBatch, MultiAgentBatch, policy_batches
from mpsampler.data.nest import Array, map_nest, take
from mpsampler.data.returns import RECORD, episode_returns

__all__ = [
    "ENV_STEP",
    "INFOS",
    "concatenate",
    "copy_of",
    "cut_to",
    "each_part",
    "info_rows",
    "is_cut",
    "rewards_without_action",
    "separate",
    "whole_episodes",
    "with_fields",
    "without_infos",
]

#: In a multi-agent episode's ``env_infos``: the step of the env at which the agent acted.
ENV_STEP = "env_step"
_STEP_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")
INFOS = ("env_infos", "agent_infos", "episode_infos_by_episode", "initial_states", "final_states")


def separate(batch: AnyBatch, first: int) -> Iterator[AnyBatch]:
    """Each episode, numbered from ``first``, with no trace of the call or worker that it had."""
    if isinstance(batch, EpisodeBatch):
        for index, entry in enumerate(batch.split(), first):
            yield _alone(entry, index)
        return
    found: dict[int, dict[Any, list[EpisodeBatch]]] = defaultdict(lambda: defaultdict(list))
    for policy_id in sorted(batch, key=repr):
        for entry in batch[policy_id].split():
            found[int(entry.episode_ids[0])][policy_id].append(entry)
    for row, episode in enumerate(batch.episode_ids.tolist()):
        index = first + row
        parts = {
            policy_id: _alone(EpisodeBatch.concatenate(*own), index)
            for policy_id, own in found.pop(episode).items()
        }
        idle = [batch.idle_rewards[row]], [batch.idle_policies[row]]
        yield MultiAgentBatch(parts, [index], [batch.lengths[row]], *idle)


def _alone(part: EpisodeBatch, index: int) -> EpisodeBatch:
    zeros = np.zeros(len(part.lengths), np.int64)
    return with_fields(
        part,
        episode_ids=zeros + index,
        worker_ids=zeros,
        env_ids=zeros,
        **{name: _tidy(getattr(part, name)) for name in INFOS},
    )


def copy_of(episode: AnyBatch, index: int) -> AnyBatch:
    """The episode in arrays of its own, with another number."""

    def copy(part: EpisodeBatch) -> EpisodeBatch:
        own = {name: nest for name, nest in vars(part).items() if name != "env_spec"}
        fields = map_nest(np.ndarray.copy, own)
        fields["episode_ids"][:] = index
        return assemble({**fields, "env_spec": part.env_spec})

    if isinstance(episode, EpisodeBatch):
        return copy(episode)
    parts = {policy_id: copy(part) for policy_id, part in episode.items()}
    return MultiAgentBatch(
        parts, [index], episode.lengths, episode.idle_rewards, episode.idle_policies
    )


def concatenate(batches: Sequence[Any]) -> AnyBatch:
    joined: AnyBatch = type(batches[0]).concatenate(*batches)
    return joined


def _tidy(infos: Infos) -> Infos:
    """Undo what other episodes did to these infos: added keys, masks, and object dtypes."""
    result = {}
    for key, values, mask in sorted(_columns(infos), key=lambda item: repr(item[0])):
        if mask is None or mask.all():
            result[key] = column(values.tolist()) if values.dtype.hasobject else values
        elif mask.any():
            result[key], result[mask_key(key)] = values, mask
    return with_own_flags_marked(result, (key for key, _, _ in _columns(infos) if key in result))


def _columns(infos: Infos) -> Iterator[tuple[Any, Array, Array | None]]:
    """Each info's key, values and mask."""
    masks = {key: mask for key in infos if (mask := mask_of(infos, key)) is not None}
    taken = set(map(mask_key, masks))
    return ((key, values, masks.get(key)) for key, values in infos.items() if key not in taken)


def info_rows(infos: Infos, n: int) -> list[dict[Any, Any]]:
    """The ``n`` dicts that ``infos`` was made from."""
    rows: list[dict[Any, Any]] = [{} for _ in range(n)]
    for key, values, mask in _columns(infos):
        for row in range(n) if mask is None else np.flatnonzero(mask).tolist():
            rows[row][key] = values[row]
    return rows


def each_part(episode: AnyBatch, change: Callable[[EpisodeBatch], EpisodeBatch]) -> AnyBatch:
    if isinstance(episode, EpisodeBatch):
        return change(episode)
    parts = {policy_id: change(part) for policy_id, part in episode.items()}
    idle = episode.idle_rewards, episode.idle_policies
    return MultiAgentBatch(parts, episode.episode_ids, episode.lengths, *idle)


def without_infos(episode: AnyBatch, recorded: Collection[str] = ()) -> AnyBatch:
    """Drop what the env reported, but not what mpsampler itself noted or recorded among it."""
    ours = [*recorded, *(() if isinstance(episode, EpisodeBatch) else (ENV_STEP, EARLY_REWARD))]
    if isinstance(episode, EpisodeBatch) and (episode_returns(episode) != episode.returns()).any():
        ours.append(RECORD)  # a wrapper has changed the rewards, so only this has the return

    def keep(infos: Infos) -> Infos:
        return {k: v for k, v in infos.items() if k in ours or k in map(mask_key, ours)}

    return each_part(
        episode,
        lambda part: with_fields(
            part,
            env_infos=keep(part.env_infos),
            episode_infos_by_episode=keep(part.episode_infos_by_episode),
        ),
    )


def cut_to(episode: AnyBatch, steps: int) -> AnyBatch:
    """The first ``steps`` env steps of a longer episode."""
    if isinstance(episode, EpisodeBatch):
        return _head(episode, steps)
    parts = {}
    for policy_id, part in episode.items():
        counts = [(e, int((e.env_infos[ENV_STEP] < steps).sum())) for e in part.split()]
        if heads := [_head(entry, count) for entry, count in counts if count]:
            parts[policy_id] = EpisodeBatch.concatenate(*heads)
    result = MultiAgentBatch(parts, episode.episode_ids, [steps])
    if not is_cut(result):  # only agents that had not acted yet played on
        for part in parts.values():
            last = part.env_infos[ENV_STEP] == steps - 1
            part.terminations[last] = part.truncations[last] = False
    return result


def _head(entry: EpisodeBatch, steps: int) -> EpisodeBatch:
    if steps == len(entry.rewards):
        return entry
    return with_fields(
        entry,
        lengths=np.array([steps]),
        final_states={},
        last_observations=take(entry.observations, [steps]),
        **{name: take(getattr(entry, name), slice(steps)) for name in _STEP_ARRAYS},
        **{name: _tidy(take(getattr(entry, name), slice(steps))) for name in INFOS[:2]},
    )


def is_cut(episode: AnyBatch) -> bool:
    return not whole_episodes(episode).all()


def whole_episodes(batch: AnyBatch) -> Array:
    """For each of ``batch.episode_ids``, whether all its entries end in this batch."""
    whole = np.ones(len(batch.episode_ids), bool)
    for part in policy_batches(batch):
        ended = (part.terminations | part.truncations)[entries.last_rows(part.lengths)]
        whole[_episode_rows(batch, part)[~ended]] = False
    return whole


def _episode_rows(batch: AnyBatch, part: EpisodeBatch) -> Array:
    """For each entry, its episode's place in a batch whose episodes are numbered in order."""
    rows: Array = part.episode_ids - batch.episode_ids[0]
    return rows


def rewards_without_action(episode: AnyBatch) -> Iterator[tuple[int, Any, float]]:
    """The rewards that no entry's steps hold, each with its agent and the env step to show it at.

    That is the step before the agent's first action, or the last if it never acted.
    """
    if isinstance(episode, EpisodeBatch):
        return
    for entry in (entry for part in episode.values() for entry in part.split()):
        if early := float(np.sum(entry.episode_infos_by_episode.get(EARLY_REWARD, 0))):
            yield max(int(entry.env_infos[ENV_STEP][0]) - 1, 0), entry.agent_ids[0], early
    for agent, reward in episode.idle_rewards[0].items():
        yield episode.env_steps - 1, agent, float(reward)


def with_fields(part: EpisodeBatch, **fields: Any) -> EpisodeBatch:
    kept = {name: value for name, value in vars(part).items() if name != "step_types"}
    return assemble({**kept, **fields})
