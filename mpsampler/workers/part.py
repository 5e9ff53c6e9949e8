"""One worker's part of a batch, and putting parts together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch, assemble
from mpsampler.data.fields import StepFields
from mpsampler.data.infos import Infos, concatenate_infos
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec

# The columns of a part's table of entries.
ENV, LENGTH, START_STEP, EPISODE, ENDING, FIRST_TICK = range(6)
# The values of ENDING.
CUT, TERMINATED, TRUNCATED = range(3)


class Part(NamedTuple):
    """A worker's steps and entries, in (env, time) order.

    The steps' ``columns`` are None if they are already in the batch's segment (``placed``), or
    are waiting in the worker to be told where in it they go.
    """

    worker: int
    steps: int
    columns: list[Array] | None
    placed: bool
    table: Array
    last_observations: list[Array]
    env_infos: Infos
    agent_infos: Infos
    episode_infos: Infos
    initial_states: Infos


def join_parts(
    parts: Sequence[Part], columns: list[Array], spec: EnvSpec, fields: StepFields, version: int
) -> EpisodeBatch:
    """The batch of ``parts``, whose steps are in ``columns`` one part after another."""
    steps = [part.steps for part in parts]
    entries = [len(part.table) for part in parts]
    table = np.concatenate([part.table for part in parts]).T.copy()
    ending = np.zeros(sum(steps), np.int8)
    ending[table[LENGTH].cumsum() - 1] = table[ENDING]
    last = zip(*[part.last_observations for part in parts], strict=True)
    split = len(fields.observation.flat)
    return assemble(
        {
            "env_spec": spec,
            "observations": fields.observation.nest(columns[:split]),
            "actions": fields.action.nest(columns[split:-1]),
            "rewards": columns[-1],
            "terminations": ending == TERMINATED,
            "truncations": ending == TRUNCATED,
            "env_infos": concatenate_infos([part.env_infos for part in parts], steps),
            "agent_infos": concatenate_infos([part.agent_infos for part in parts], steps),
            "lengths": table[LENGTH],
            "last_observations": fields.observation.nest([np.concatenate(a) for a in last]),
            "episode_infos_by_episode": concatenate_infos(
                [p.episode_infos for p in parts], entries
            ),
            "initial_states": concatenate_infos([part.initial_states for part in parts], entries),
            "agent_ids": np.empty(table.shape[1], object),
            "episode_ids": table[EPISODE],
            "start_steps": table[START_STEP],
            "worker_ids": np.array([part.worker for part in parts]).repeat(entries),
            "env_ids": table[ENV],
            "policy_versions": np.full(table.shape[1], version),
        }
    )
