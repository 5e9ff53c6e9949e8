"""The steps that wait for the trainer, and the batch that they become."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.columns import column, holds_text
from mpsampler.data.fields import object_array
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Nest, map_nest
from mpsampler.data.spec import EnvSpec

#: The version of an action that no policy of the trainer's chose.
LOGGED = -1

#: A batch has a full column for each key, so keys that change at every step must be bounded.
_MOST_INFO_KEYS = 256


@dataclass
class Step:
    """An action and what followed it. ``observation`` and ``action`` have one row.

    Attributes:
        state: What a recurrent policy remembered before it acted, with one row.
    """

    observation: Nest
    action: Nest
    policy_version: int
    agent_infos: Mapping[str, Any]
    state: Infos
    reward: float = 0.0
    info: Mapping[Any, Any] = field(default_factory=dict)


@dataclass
class Fragment:
    """Consecutive steps of one episode, which become one entry of a batch."""

    episode_number: int
    env_id: int
    start_step: int
    steps: list[Step] = field(default_factory=list)
    policy_version: int = LOGGED
    last_observation: Nest = None
    terminated: bool = False
    truncated: bool = False
    taken: bool = False


class StepQueue:
    """Fragments in the order in which they began. A queued fragment may grow until it is taken.

    Attributes:
        n_steps: The steps that are waiting.
    """

    def __init__(self, limit: int) -> None:
        self.n_steps = 0
        self._limit = limit
        self._fragments: list[Fragment] = []
        self._full_since: float | None = None
        self._seconds_full = 0.0

    @property
    def full(self) -> bool:
        return self._full_since is not None

    def clock(self) -> float:
        """Seconds that pass only while there is room: a client that we hold up has not vanished."""
        now = time.monotonic() if self._full_since is None else self._full_since
        return now - self._seconds_full

    def add(self, fragment: Fragment) -> None:
        self._fragments.append(fragment)

    def count(self, n_steps: int) -> None:
        """Note that the queued fragments have that many more steps."""
        self.n_steps += n_steps
        self._check_room()

    def allow(self, n_steps: int) -> None:
        """Raise the limit to a batch of that size, which could otherwise never be filled."""
        self._limit = max(self._limit, n_steps)
        self._check_room()

    def take(self) -> list[Fragment]:
        fragments, self._fragments, self.n_steps = self._fragments, [], 0
        for fragment in fragments:
            fragment.taken = True
        self._check_room()
        return fragments

    def _check_room(self) -> None:
        if self.n_steps >= self._limit:
            self._full_since = self._full_since or time.monotonic()
        elif self._full_since is not None:
            self._seconds_full += time.monotonic() - self._full_since
            self._full_since = None


def build_batch(spec: EnvSpec, fragments: Sequence[Fragment]) -> EpisodeBatch:
    steps = [step for fragment in fragments for step in fragment.steps]
    lengths = [len(fragment.steps) for fragment in fragments]
    terminations, truncations = np.zeros((2, len(steps)), bool)
    last_rows = np.cumsum(lengths) - 1
    terminations[last_rows] = [fragment.terminated for fragment in fragments]
    truncations[last_rows] = [fragment.truncated for fragment in fragments]
    versions = np.array([step.policy_version for step in steps])
    return EpisodeBatch(
        spec,
        episode_infos={},
        observations=_join(step.observation for step in steps),
        last_observations=_join(fragment.last_observation for fragment in fragments),
        actions=_join(step.action for step in steps),
        rewards=[step.reward for step in steps],
        env_infos=_columns([step.info for step in steps]),
        agent_infos={**_columns([step.agent_infos for step in steps]), "policy_version": versions},
        lengths=lengths,
        terminations=terminations,
        truncations=truncations,
        episode_ids=[fragment.episode_number for fragment in fragments],
        start_steps=[fragment.start_step for fragment in fragments],
        env_ids=[fragment.env_id for fragment in fragments],
        policy_versions=[fragment.policy_version for fragment in fragments],
        initial_states=_join(fragment.steps[0].state for fragment in fragments),
    )


def _join(rows: Iterable[Nest]) -> Nest:
    return map_nest(lambda *arrays: np.concatenate(arrays), *rows)


def _columns(infos: Sequence[Mapping[Any, Any]]) -> Infos:
    """Arrays that few steps have stay objects, or one info would take its size in every row."""
    rows: dict[Any, list[int]] = defaultdict(list)
    for row, info in enumerate(infos):
        for key in info:
            rows[key].append(row)
    log = InfoLog()
    for key in sorted(rows, key=lambda key: -len(rows[key]))[:_MOST_INFO_KEYS]:
        given = [infos[row][key] for row in rows[key]]
        values = object_array(given) if holds_text(given) else column(given)
        if values.ndim > 1 and 2 * len(values) < len(infos):
            values = object_array(values)
        log.add_scattered(np.array(rows[key]), key, values)
    return log.arrays(len(infos))
