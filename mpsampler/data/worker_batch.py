"""What one worker contributes to a batch, and putting those together."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch, assemble
from mpsampler.data.fields import StepFields
from mpsampler.data.infos import Infos, concatenate_infos
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec

# The columns of the table of entries. ARRIVAL counts them in the order in which they ended.
WORKER, ENV, FIRST_TICK, LENGTH, START_STEP, EPISODE, ENDING, VERSION, ARRIVAL = range(9)
ENTRY = struct.Struct("=9q")
# The values of ENDING.
CUT, TERMINATED, TRUNCATED = range(3)


class WorkerBatch(NamedTuple):
    """A worker's steps and entries, in (env, time) order.

    Attributes:
        table: A packed ``ENTRY`` for each entry.
        columns: The steps' arrays. None if they are in the batch's segment (``placed``), or are
            waiting in the worker to be told where in it they go.
        last_observations: Likewise None if they are in the segment.
    """

    steps: int
    placed: bool
    table: bytes
    columns: list[Array] | None
    last_observations: list[Array] | None
    env_infos: Infos
    agent_infos: Infos
    episode_infos: Infos
    initial_states: Infos
    final_states: Infos

    @property
    def n_entries(self) -> int:
        return len(self.table) // ENTRY.size


def read_table(table: bytes) -> Array:
    """An array for each column of a packed table."""
    return np.frombuffer(table, np.int64).reshape(-1, ARRIVAL + 1).T.copy()


def join_infos(batches: Sequence[WorkerBatch]) -> list[Infos]:
    """The five kinds of infos, for these batches one after another."""
    steps, _, _, _, _, *kinds = zip(*batches, strict=True)
    joined = []
    for index, infos in enumerate(kinds):
        if any(infos):
            sizes = steps if index < 2 else [batch.n_entries for batch in batches]
            joined.append(concatenate_infos(infos, sizes))
        else:
            joined.append({})
    return joined


def build_batch(
    batches: Sequence[WorkerBatch],
    columns: list[Array],
    last_observations: list[Array],
    spec: EnvSpec,
    fields: StepFields,
) -> EpisodeBatch:
    """The batch of all ``batches``, whose arrays have been laid one after another."""
    table = read_table(b"".join([batch.table for batch in batches]))
    lengths = table[LENGTH]
    if len(lengths) == len(columns[-1]):  # every step ends its entry
        ending = table[ENDING]
    else:
        ending = np.zeros(len(columns[-1]), np.int8)
        ending[lengths.cumsum() - 1] = table[ENDING]
    env_infos, agent_infos, episode_infos, initial_states, final_states = join_infos(batches)
    first_action = len(last_observations)
    return assemble(
        {
            "env_spec": spec,
            "observations": fields.observation.nest(columns[:first_action]),
            "actions": fields.action.nest(columns[first_action:-1]),
            "rewards": columns[-1],
            "terminations": ending == TERMINATED,
            "truncations": ending == TRUNCATED,
            "env_infos": env_infos,
            "agent_infos": agent_infos,
            "lengths": lengths,
            "last_observations": fields.observation.nest(last_observations),
            "episode_infos_by_episode": episode_infos,
            "initial_states": initial_states,
            "final_states": final_states,
            "agent_ids": np.empty(len(lengths), object),
            "episode_ids": table[EPISODE],
            "start_steps": table[START_STEP],
            "worker_ids": table[WORKER],
            "env_ids": table[ENV],
            "policy_versions": table[VERSION],
        }
    )
