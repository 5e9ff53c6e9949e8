"""The batch that samplers return."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data import entries
from mpsampler.data.arguments import fraction, whole_number
from mpsampler.data.episode_dicts import read_episode, write_episode
from mpsampler.data.fields import object_array, to_numpy
from mpsampler.data.infos import Infos, concatenate_infos, size_of
from mpsampler.data.layouts import Padded, Steps, TimeMajor
from mpsampler.data.nest import Array, Index, Nest, leaves, map_nest, take
from mpsampler.data.outcomes import Outcomes
from mpsampler.data.spec import EnvSpec, StepType, longest

#: Version 2 added ``final_states``, and version 3 ``failures``.
FORMAT_VERSION = 3

_LABELS = ("episode_ids", "start_steps", "worker_ids", "env_ids", "policy_versions")
_STEP_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")
_STEP_INFOS = ("env_infos", "agent_infos")
_PER_STEP = (*_STEP_ARRAYS, *_STEP_INFOS)
_ENTRY_ARRAYS = ("lengths", "last_observations", "agent_ids", *_LABELS)
_ENTRY_INFOS = ("episode_infos_by_episode", "initial_states", "final_states")
_PER_ENTRY = (*_ENTRY_ARRAYS, *_ENTRY_INFOS)


class EpisodeBatch(Outcomes):
    """Entries (episodes, or fragments of episodes) one after another in flat arrays.

    The positional arguments are in garage's order, and ``episode_infos`` has a row per entry.
    Give either ``step_types``, or ``terminations`` and ``truncations``. Labels that are left
    out are zero, except that ``episode_ids`` count up and ``agent_ids`` are None.
    The arrays are kept, not copied. The fields are listed in :doc:`/batches`.

    Raises:
        ValueError: If the arrays' lengths disagree, or an episode ends inside an entry.
    """

    env_spec: EnvSpec
    observations: Nest
    actions: Nest
    rewards: NDArray[np.float64]
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    env_infos: Infos
    agent_infos: Infos
    lengths: NDArray[np.int64]
    last_observations: Nest
    episode_infos_by_episode: Infos
    episode_ids: NDArray[np.int64]
    start_steps: NDArray[np.int64]
    worker_ids: NDArray[np.int64]
    env_ids: NDArray[np.int64]
    policy_versions: NDArray[np.int64]
    agent_ids: NDArray[np.object_]
    initial_states: Infos
    final_states: Infos

    def __init__(
        self,
        env_spec: EnvSpec,
        episode_infos: Mapping[Any, ArrayLike],
        observations: Nest,
        last_observations: Nest,
        actions: Nest,
        rewards: ArrayLike,
        env_infos: Mapping[Any, ArrayLike],
        agent_infos: Mapping[Any, ArrayLike],
        step_types: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        terminations: ArrayLike | None = None,
        truncations: ArrayLike | None = None,
        episode_ids: ArrayLike | None = None,
        start_steps: ArrayLike | None = None,
        worker_ids: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        policy_versions: ArrayLike | None = None,
        agent_ids: Sequence[Hashable] | Array | None = None,
        initial_states: Mapping[Any, ArrayLike] | None = None,
        final_states: Mapping[Any, ArrayLike] | None = None,
    ) -> None:
        if lengths is None:
            raise TypeError("EpisodeBatch needs lengths.")
        if step_types is not None and terminations is None and truncations is None:
            kinds = np.asarray(step_types, dtype=np.int8)
            terminations, truncations = kinds == StepType.TERMINAL, kinds == StepType.TIMEOUT
        elif step_types is not None or terminations is None or truncations is None:
            raise TypeError("Give either step_types, or both terminations and truncations.")
        self.env_spec = env_spec
        self.observations = map_nest(np.asarray, observations)
        self.last_observations = map_nest(np.asarray, last_observations)
        self.actions = map_nest(np.asarray, actions)
        self.rewards = np.asarray(rewards)
        self.terminations = np.asarray(terminations, dtype=bool)
        self.truncations = np.asarray(truncations, dtype=bool)
        self.env_infos = _as_infos(env_infos)
        self.agent_infos = _as_infos(agent_infos)
        self.episode_infos_by_episode = _as_infos(episode_infos)
        self.lengths = _as_integers("lengths", lengths)
        n = self.lengths.size
        self.agent_ids = np.empty(n, object) if agent_ids is None else object_array(agent_ids)
        self.initial_states = _as_infos(initial_states or {})
        self.final_states = _as_infos(final_states or {})
        episode_ids = np.arange(n) if episode_ids is None else episode_ids
        labels = (episode_ids, start_steps, worker_ids, env_ids, policy_versions)
        for name, label in zip(_LABELS, labels, strict=True):
            setattr(self, name, _as_integers(name, np.zeros(n) if label is None else label))
        self._check()
        self.truncations = self.truncations & ~self.terminations

    def _check(self) -> None:
        if (self.lengths < 1).any():
            raise ValueError("Every one of lengths must be at least 1.")
        for names, n in (_PER_STEP, self.lengths.sum()), (_PER_ENTRY, len(self.lengths)):
            for name in names:
                for array in leaves(getattr(self, name)):
                    flat = name in ("rewards", "terminations", "truncations")
                    if (array.shape if flat else array.shape[:1]) != (n,):
                        raise ValueError(f"{name} has shape {array.shape}, but needs {n} rows.")
        ended = self.terminations | self.truncations
        if ended.sum() != ended[entries.last_rows(self.lengths)].sum():
            raise ValueError("An episode ends before the last step of its entry. Check lengths.")

    @classmethod
    def concatenate(cls, *batches: "EpisodeBatch") -> "EpisodeBatch":
        """The entries of all ``batches`` in order, with the longest of their time limits."""
        if not batches:
            raise ValueError("There are no batches to concatenate.")
        if not all(isinstance(batch, EpisodeBatch) for batch in batches):
            raise TypeError("concatenate takes batches as separate arguments: use *batches.")
        spec = batches[0].env_spec
        if any(batch.env_spec is not spec for batch in batches):
            limits = [batch.env_spec.max_episode_length for batch in batches]
            spec = batches[limits.index(longest(limits))].env_spec
        fields: dict[str, object] = {"env_spec": spec}
        for name in (*_STEP_ARRAYS, *_ENTRY_ARRAYS):
            try:
                fields[name] = map_nest(_concatenate, *(getattr(b, name) for b in batches))
            except ValueError as error:
                raise ValueError(f"The batches' {name} do not match: {error}") from None
        for name in (*_STEP_INFOS, *_ENTRY_INFOS):
            sizes = [len(b.rewards if name in _STEP_INFOS else b.lengths) for b in batches]
            fields[name] = concatenate_infos([getattr(b, name) for b in batches], sizes)
        return assemble(fields)

    def split(self) -> list["EpisodeBatch"]:
        """One batch per entry. Their arrays are views of this batch's."""
        return [_select(self, slice(i, i + 1), rows) for i, rows in enumerate(self._slices())]

    def to_list(self) -> list[dict[str, Any]]:
        """One dict per entry, which ``from_list`` turns back into this batch."""
        return [write_episode(vars(entry), entry.step_types, _LABELS) for entry in self.split()]

    @classmethod
    def from_list(cls, env_spec: EnvSpec, paths: Sequence[Mapping[str, Any]]) -> "EpisodeBatch":
        """Build a batch from one dict per entry.

        Each dict needs ``observations``, ``actions`` and ``rewards``; ``next_observations``,
        unless ``observations`` has one extra row; and ``step_types``, ``terminations`` with
        ``truncations``, or ``dones``. Infos and the other keys of ``to_list`` are optional.
        """
        return cls.concatenate(
            *(cls(env_spec, **read_episode(path, i, _LABELS)) for i, path in enumerate(paths))
        )

    @property
    def nbytes(self) -> int:
        """The size of the arrays that the batch stores, and of the objects in them."""
        names = (*_PER_STEP, *_PER_ENTRY)
        return size_of([array for name in names for array in leaves(getattr(self, name))])

    @property
    def episode_indices(self) -> NDArray[np.int64]:
        """For each entry, which of the episodes of ``obtain_episodes`` it is."""
        if any(agent is not None for agent in self.agent_ids):
            raise AttributeError("These entries are agents. Their MultiAgentBatch has the indices.")
        return super().episode_indices

    @cached_property
    def step_types(self) -> NDArray[np.int8]:
        """Each step's ``StepType``, as int8. A fragment that continues an episode starts MID."""
        kinds = np.full(len(self.rewards), StepType.MID, np.int8)
        kinds[entries.first_rows(self.lengths)[self.start_steps == 0]] = StepType.FIRST
        kinds[self.truncations] = StepType.TIMEOUT
        kinds[self.terminations] = StepType.TERMINAL
        return kinds

    @property
    def next_observations(self) -> Nest:
        """The observation that each step returned. Every access makes a copy."""
        return map_nest(
            lambda values, last: entries.shift(values, last, self.lengths),
            self.observations,
            self.last_observations,
        )

    @property
    def episode_infos(self) -> Infos:
        """The info from each episode's reset, repeated for each of its steps."""
        infos = self.episode_infos_by_episode
        return {key: np.repeat(values, self.lengths, axis=0) for key, values in infos.items()}

    @property
    def observations_list(self) -> list[Nest]:
        """Each entry's observations, as views."""
        return [take(self.observations, rows) for rows in self._slices()]

    @property
    def actions_list(self) -> list[Nest]:
        """Each entry's actions, as views."""
        return [take(self.actions, rows) for rows in self._slices()]

    @property
    def rewards_list(self) -> list[NDArray[np.float64]]:
        """Each entry's rewards, as views."""
        return [self.rewards[rows] for rows in self._slices()]

    @property
    def valids(self) -> NDArray[np.float32]:
        """1.0 where the ``padded_*`` arrays hold a step, and 0.0 where they are padding."""
        valids: Array = self._pad(np.ones(len(self.rewards), np.float32))
        return valids

    @property
    def padded_observations(self) -> Nest:
        """``observations`` with shape ``(entry, time, ...)``, and zeros after each entry's end.

        The length is ``env_spec.max_episode_length``, or the longest entry's if that is more.
        """
        return self._pad(self.observations)

    @property
    def padded_next_observations(self) -> Nest:
        """``next_observations``, padded like ``padded_observations``."""
        return self._pad(self.next_observations)

    @property
    def padded_actions(self) -> Nest:
        """``actions``, padded like ``padded_observations``."""
        return self._pad(self.actions)

    @property
    def padded_rewards(self) -> NDArray[np.float64]:
        """``rewards``, padded like ``padded_observations``."""
        rewards: Array = self._pad(self.rewards)
        return rewards

    @property
    def padded_step_types(self) -> NDArray[np.int8]:
        """``step_types``, padded like ``padded_observations``."""
        step_types: Array = self._pad(self.step_types)
        return step_types

    @property
    def padded_env_infos(self) -> Infos:
        """``env_infos``, padded like ``padded_observations``."""
        return dict(self._pad(self.env_infos))

    @property
    def padded_agent_infos(self) -> Infos:
        """``agent_infos``, padded like ``padded_observations``."""
        return dict(self._pad(self.agent_infos))

    def returns(self, discount: float = 1.0) -> NDArray[np.float64]:
        """The sum of each entry's rewards, discounted from its first step."""
        weights = fraction("discount", discount) ** entries.offsets(self.lengths)
        return np.add.reduceat(weights * self.rewards, entries.first_rows(self.lengths))

    def advantages(
        self, values: ArrayLike, last_values: ArrayLike, discount: float, gae_lambda: float
    ) -> NDArray[np.float64]:
        """Generalised advantage estimates, one per step.

        Args:
            values: The value of each of ``observations``. If its shape is ``(time, env)`` for
                several envs, this is ``time_major().advantages``, and the result has that shape.
            last_values: The value of each of ``last_observations``. It is used after a
                truncation or a cut fragment, and ignored after a termination.
            discount: The discount factor.
            gae_lambda: 0 gives one-step errors; 1 gives discounted returns less ``values``.
        """
        values = np.asarray(to_numpy(values))
        if values.ndim > 1 and len(values) < values.size == len(self.rewards):
            return self.time_major().advantages(values, last_values, discount, gae_lambda)
        values = _vector("values", values, len(self.rewards), "step")
        last_values = _vector("last_values", last_values, len(self.lengths), "entry")
        factor = fraction("discount", discount) * fraction("gae_lambda", gae_lambda)
        following = entries.shift(values, last_values, self.lengths)
        following[self.terminations] = 0.0
        errors = self.rewards + discount * following - values
        return entries.discounted_sums(errors, self.lengths, factor)

    def time_major(self) -> TimeMajor:
        """The steps with shape ``(time, env, ...)``, if every env took equal steps.

        Raises:
            ValueError: If the envs took unequal steps, or an env's entries are not adjacent.
        """
        return TimeMajor(self)

    def padded(self, length: int | None = None) -> Padded:
        """The steps with shape ``(entry, length, ...)``. By default the longest entry just fits.

        Raises:
            ValueError: If an entry is longer than ``length``.
        """
        most = int(self.lengths.max(initial=0))
        if length is not None and whole_number("length", length) < most:
            raise ValueError(f"length is {length}, but the longest entry has {most} steps.")
        return Padded(self, most if length is None else int(length))

    def minibatches(
        self, size: int, seed: int | np.random.Generator | None = None
    ) -> Iterator[Steps]:
        """Every step once, shuffled, ``size`` at a time. The last minibatch has what is left."""
        size = whole_number("size", size)
        order = np.random.default_rng(seed).permutation(len(self.rewards))
        return (Steps(self, order[start : start + size]) for start in range(0, len(order), size))

    def __repr__(self) -> str:
        return f"<EpisodeBatch of {len(self.rewards)} steps in {len(self.lengths)} entries>"

    def __getstate__(self) -> dict[str, object]:
        names = ("env_spec", "failures", *_PER_STEP, *_PER_ENTRY)
        return {"format_version": FORMAT_VERSION, **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("format_version")
        if version > FORMAT_VERSION:
            raise ValueError(f"This batch has format version {version}. Upgrade mpsampler.")
        self.failures = state.pop("failures", {})
        vars(self).update({"final_states": {}, **state})

    def _slices(self) -> list[slice]:
        ends = np.cumsum(self.lengths).tolist()
        return [slice(end - n, end) for end, n in zip(ends, self.lengths.tolist(), strict=True)]

    def _pad(self, nest: Nest) -> Nest:
        width = max(self.env_spec.max_episode_length or 0, int(self.lengths.max(initial=0)))
        return map_nest(lambda values: entries.pad(values, self.lengths, width), nest)


def assemble(fields: dict[str, object]) -> EpisodeBatch:
    """A batch with these attributes, for callers that know them to be consistent."""
    batch = EpisodeBatch.__new__(EpisodeBatch)
    fields.setdefault("final_states", {})
    batch.__dict__ = fields
    return batch


def in_env_order(batch: EpisodeBatch) -> EpisodeBatch:
    """Sort entries by worker and env, keeping time order, and join fragments that meet."""
    # An entry is named by its episode and agent; its fragments sort to where the first one is.
    first: dict[tuple[int, Hashable], int] = {}
    groups = []
    names = zip(batch.episode_ids.tolist(), batch.agent_ids, strict=True)
    for index, (name, start) in enumerate(zip(names, batch.start_steps.tolist(), strict=True)):
        if start == 0 or name not in first:
            first[name] = index
        groups.append(first[name])
    order = np.lexsort((np.array(groups), batch.env_ids, batch.worker_ids))
    lengths = batch.lengths[order]
    opens = np.array(groups)[order] == order
    result = _select(batch, order[opens], entries.rows_of(batch.lengths, order))
    result.lengths = np.add.reduceat(lengths, np.flatnonzero(opens))
    closes = order[np.append(opens[1:], True)]
    result.last_observations = take(batch.last_observations, closes)
    result.final_states = take(batch.final_states, closes)
    return result


def take_entries(batch: EpisodeBatch, which: Array) -> EpisodeBatch:
    """A copy of the entries with these numbers, in this order."""
    return _select(batch, which, entries.rows_of(batch.lengths, which))


def latest_steps(batch: EpisodeBatch, count: int) -> EpisodeBatch:
    """The last ``count`` steps, for a reader that needs no recurrent states."""
    dropped = len(batch.rewards) - count
    beyond = np.cumsum(batch.lengths) - dropped
    result = _select(batch, beyond > 0, slice(dropped, None))
    lengths = np.minimum(result.lengths, beyond[beyond > 0])
    result.start_steps = result.start_steps + result.lengths - lengths
    result.lengths, result.initial_states = lengths, {}
    return result


def _select(batch: EpisodeBatch, which: Index, rows: Index) -> EpisodeBatch:
    fields = {name: take(getattr(batch, name), rows) for name in _PER_STEP}
    fields.update({name: take(getattr(batch, name), which) for name in _PER_ENTRY})
    return assemble({"env_spec": batch.env_spec, **fields})


def _concatenate(*arrays: Array) -> Array:
    return np.concatenate(arrays)


def _as_infos(infos: Mapping[Any, ArrayLike]) -> Infos:
    return {key: np.asarray(values) for key, values in infos.items()}


def _as_integers(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    if array.ndim != 1 or (array != array.astype(np.int64)).any():
        raise ValueError(f"{name} must be a flat array of whole numbers.")
    return array.astype(np.int64, copy=False)


def _vector(name: str, values: ArrayLike, n: int, unit: str) -> Array:
    array = np.asarray(to_numpy(values), dtype=np.float64)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but needs one value per {unit}: {n}.")
    return array.reshape(n)
