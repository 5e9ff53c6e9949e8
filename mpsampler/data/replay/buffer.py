"""The replay buffer, and what it gives."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data.arguments import fraction, whole_number
from mpsampler.data.batch import EpisodeBatch, latest_steps
from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest, map_nest, take
from mpsampler.data.replay.observations import Observations, row_bytes, without_rows
from mpsampler.data.replay.priorities import Priorities
from mpsampler.data.replay.streams import Streams
from mpsampler.ipc.process.resources import available_memory

FORMAT_VERSION = 1

_BYTES_PER_STEP = 42  # of the columns that every buffer has, and a priority


class Transitions(NamedTuple):
    """A row for each transition, whose target is ``rewards + discounts * value(next)``.

    Attributes:
        observations: What the policy saw at the first step.
        actions: What it did there.
        rewards: The discounted sum of k rewards. k is ``n_step``, or fewer at an episode's end,
            before a gap, and where the later steps have not been added yet.
        next_observations: What the last of those k steps returned.
        discounts: ``discount ** k``, or 0 after a termination.
        indices: How many steps had been added before the first step.
        weights: The importance weights, of which the largest is 1. Without priorities all are 1.
    """

    observations: Nest
    actions: Nest
    rewards: NDArray[np.float64]
    next_observations: Nest
    discounts: NDArray[np.float64]
    indices: NDArray[np.int64]
    weights: NDArray[np.float64]


class Sequences(NamedTuple):
    """Arrays of shape ``(sequence, time, ...)``, under the names that a batch has for them.

    They are ``observations``, ``actions``, ``rewards``, ``next_observations``, ``terminations``,
    ``truncations``, and ``is_first``, which marks an episode's first step.
    """

    observations: Nest
    actions: Nest
    rewards: NDArray[np.float64]
    next_observations: Nest
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    is_first: NDArray[np.bool_]


class ReplayBuffer:
    """Keeps the latest ``capacity`` steps, and joins the fragments of each episode.

    Each observation is stored once, and so is each frame of overlapping stacks, whether the
    frames lie along the first axis or the last. Infos are not kept. A buffer can be pickled.

    Args:
        capacity: The number of steps.
        seed: Seeds ``rng``, from which it draws.
        alpha: If it is above 0, ``sample`` draws a step in proportion to
            ``(abs(error) + epsilon) ** alpha``, for the error that ``update_priorities`` was last
            given (Schaul et al., 2016). A new step gets the highest priority so far.
        epsilon: See ``alpha``.

    Raises:
        MemoryError: If that many steps cannot fit in the memory that is free. The first ``add``
            checks again, since it shows how large a step is.
    """

    def __init__(
        self, capacity: int, seed: int | None = None, *, alpha: float = 0.0, epsilon: float = 1e-6
    ) -> None:
        self.capacity = capacity = whole_number("capacity", capacity)
        self.rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
        if not 0 < epsilon < np.inf:
            raise ValueError(f"epsilon must be a number above 0, not {epsilon!r}.")
        self._alpha, self._epsilon = fraction("alpha", alpha), float(epsilon)
        self._check_fits(0)
        self._added = self._size = 0
        self._streams = Streams()
        self._priorities = Priorities(capacity) if alpha else None
        self._actions: Nest = None
        self._rewards = np.zeros(capacity)
        # What multiplies the discount after each step: 0 at a termination, and otherwise 1. Only
        # a step that stands for several, as those from an old checkpoint do, has less.
        self._continuations = np.zeros(capacity)
        self._ended, self._is_first = np.zeros((2, capacity), bool)
        # The slot of the env's next step, or -1. That step is newer, so it is never dropped first.
        self._following = np.zeros(capacity, np.int64)
        self._next_places = np.zeros(capacity, np.int64)  # see ``Observations``

    def __len__(self) -> int:
        return self._size

    def add(self, batch: EpisodeBatch, source: Hashable = None) -> None:
        """Copy a batch's steps in, and drop the oldest to make room.

        An entry follows the latest one from its worker, env and agent if it goes on with that
        episode, or starts one after that has ended. Otherwise there is a gap between them.

        Args:
            batch: For a multi-agent env, the batch of one policy.
            source: If several samplers take turns, a name for this batch's. Without it, they
                are not confused either, but their fragments are seldom joined.
        """
        if not isinstance(batch, EpisodeBatch):
            raise TypeError(
                f"add takes an EpisodeBatch, not a {type(batch).__name__}. For a multi-agent "
                "batch, pass batch[policy_id]."
            )
        if not (total := len(batch.rewards)):
            return
        if self._actions is None:
            self._allocate(Observations.like(batch), without_rows(batch.actions))
        self._check_like_the_first(batch)
        capacity, added = self.capacity, self._added + total
        if total > capacity:
            batch = latest_steps(batch, capacity)
        first, rows = added - len(batch.rewards), batch.lengths.cumsum() - 1
        ring = np.arange(first, added + 1) % capacity
        slots = ring[:-1]
        ended = batch.terminations | batch.truncations
        before = self._streams.follow(batch, first + rows, ended[rows], source)
        if added // capacity > self._added // capacity:
            self._streams.forget_before(added - capacity)
        self._added, self._size = added, min(self._size + total, capacity)

        # A slice is much faster to write to, and will do unless the steps wrap around.
        span = slots if slots[-1] < slots[0] else slice(slots[0], slots[-1] + 1)
        self._observations.release(self._next_places[span])
        places, lasts = self._observations.new_ends(len(rows)), slots[rows]
        self._following[span] = self._next_places[span] = ring[1:]
        self._following[lasts], self._next_places[lasts] = -1, places
        map_nest(lambda own, values: own.__setitem__(span, values), self._actions, batch.actions)
        self._rewards[span], self._continuations[span] = batch.rewards, ~batch.terminations
        self._ended[span], self._is_first[span] = ended, False
        firsts = slots[rows + 1 - batch.lengths]
        self._is_first[firsts] = starts = batch.start_steps == 0
        if self._priorities is not None:
            self._priorities.set(slots, np.full(len(slots), self._priorities.highest))

        linked, before = before >= added - self._size, before % capacity
        goes_on = linked & ~starts
        self._observations.write(batch, slots, places, self._next_places[before] * goes_on)
        self._following[before[linked]] = firsts[linked]
        if len(cuts := before[goes_on]):
            self._join(cuts, firsts[goes_on])

    def sample(
        self, size: int, n_step: int = 1, discount: float = 0.99, beta: float = 0.4
    ) -> Transitions:
        """Transitions of up to ``n_step`` steps, drawn with replacement.

        With priorities, ``weights`` undo their bias fully if ``beta`` is 1, and not at all at 0.
        """
        size, beta = whole_number("size", size), fraction("beta", beta)
        oldest = self._oldest()
        if self._priorities is None:
            indices = self.rng.integers(oldest, self._added, size)
            return self._transitions(indices, n_step, discount, np.ones(size))
        slots = self._priorities.draw(size, self.rng)
        priorities = self._priorities.values[slots]
        indices = oldest + (slots - oldest) % self.capacity
        return self._transitions(indices, n_step, discount, (priorities.min() / priorities) ** beta)

    def transitions(self, n_step: int = 1, discount: float = 0.99) -> Transitions:
        """The transition from every step, the oldest first."""
        indices = np.arange(self._oldest(), self._added)
        return self._transitions(indices, n_step, discount, np.ones(len(indices)))

    def sample_sequences(self, size: int, length: int) -> Sequences:
        """Runs of one env's consecutive steps, drawn uniformly and with replacement.

        A sequence may cross an episode's end, and never crosses a gap.

        Raises:
            ValueError: If no env has ``length`` consecutive steps in the buffer.
        """
        size, length = whole_number("size", size), whole_number("length", length)
        slots = self._sequence_starts(size, length)[:, None].repeat(length, axis=1)
        for time in range(1, length):
            slots[:, time] = self._following[slots[:, time - 1]]
        observations, next_observations = self._observations.read(slots, self._next_places[slots])
        terminations = self._continuations[slots] == 0
        return Sequences(
            observations,
            take(self._actions, slots),
            self._rewards[slots],
            next_observations,
            terminations,
            self._ended[slots] & ~terminations,
            self._is_first[slots],
        )

    def update_priorities(self, indices: ArrayLike, errors: ArrayLike) -> None:
        """Give the errors of some ``Transitions``. Steps that it no longer holds are skipped."""
        if self._priorities is None:
            raise ValueError("This buffer has no priorities. Build it with an alpha above 0.")
        indices, errors = np.asarray(indices), np.abs(to_numpy(errors), dtype=np.float64).ravel()
        if errors.shape != indices.shape or not np.isfinite(errors).all():
            raise ValueError(f"errors must be {indices.size} finite numbers, one for each index.")
        if ((indices < 0) | (indices >= self._added)).any():
            raise ValueError("indices must be those of Transitions from this buffer.")
        held = indices >= self._added - self._size
        priorities = (errors[held] + self._epsilon) ** self._alpha
        self._priorities.set(indices[held] % self.capacity, priorities)

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, in dicts, lists, tuples, numbers and arrays, with a version."""
        state: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "settings": {"capacity": self.capacity, "alpha": self._alpha, "epsilon": self._epsilon},
            "rng": self.rng.bit_generator.state,
            "added": self._added,
            "streams": self._streams.state_dict(),
        }
        if not self._size:
            return state
        # Steps are saved from the oldest on, and point to each other by those positions.
        oldest = self._oldest()
        slots = np.arange(oldest, self._added) % self.capacity
        following, places = self._following[slots], self._next_places[slots]
        next_rows = (places - oldest) % self.capacity
        next_rows[places < 0] = len(slots) + np.arange(np.count_nonzero(places < 0))
        if self._priorities is not None:
            state["priorities"] = self._priorities.values[slots], self._priorities.highest
        return state | {
            "observations": self._observations.state_dict(slots, places[places < 0]),
            "next_rows": next_rows,
            "following": np.where(following < 0, -1, (following - oldest) % self.capacity),
            "actions": take(self._actions, slots),
            **{name: column[slots] for name, column in self._plain_columns().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with a ``state_dict``'s. A smaller buffer keeps the latest steps."""
        if (version := state["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"This replay buffer has format version {version}. Upgrade mpsampler.")
        new = ReplayBuffer(self.capacity, alpha=self._alpha, epsilon=self._epsilon)
        new.rng.bit_generator.state = state["rng"]
        new._added = state["added"]
        new._streams.load(state["streams"])
        if "rewards" in state:
            new._load_steps(state)
        vars(self).update(vars(new))

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format_version"] <= FORMAT_VERSION:
            ReplayBuffer.__init__(self, **state["settings"])
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<ReplayBuffer with {self._size} of {self.capacity} steps>"

    def _oldest(self) -> int:
        if not self._size:
            raise ValueError("The replay buffer is empty. Add a batch first.")
        return self._added - self._size

    def _check_fits(self, more_bytes: int) -> None:
        each, free = _BYTES_PER_STEP + more_bytes, available_memory()
        if self.capacity * each > free:
            raise MemoryError(
                f"A replay buffer of {self.capacity:,} steps needs at least "
                f"{self.capacity * each / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. Lower "
                f"its capacity to under {free // each:,}."
            )

    def _allocate(self, observations: Observations, actions: Nest) -> None:
        self._check_fits(observations.bytes_per_step + row_bytes(actions))
        observations.allocate(self.capacity)
        self._observations = observations
        self._actions = map_nest(
            lambda own: np.empty((self.capacity, *own.shape[1:]), own.dtype), actions
        )

    def _check_like_the_first(self, batch: EpisodeBatch) -> None:
        def check(own: Array, new: Array) -> None:
            castable = new.dtype == own.dtype or np.can_cast(new.dtype, own.dtype)
            if new.shape[1:] != own.shape[1:] or not castable:
                raise ValueError(
                    f"It has {new.dtype}{list(new.shape[1:])} for {own.dtype}{list(own.shape[1:])}."
                )

        try:
            for observations in batch.observations, batch.last_observations:
                map_nest(check, self._observations.example, observations)
            map_nest(check, self._actions, batch.actions)
        except (ValueError, AttributeError) as error:
            raise ValueError(
                f"The batch's observations or actions are unlike those in the buffer. {error}"
            ) from None

    def _join(self, cuts: Array, firsts: Array) -> None:
        """Let the steps at which episodes were cut share the observation of their next steps."""
        places = self._next_places[cuts]
        # They differ if a filter's statistics have moved on in between, and then both are kept;
        # or if the labels of two samplers have matched by chance, and then there is a gap.
        same = self._observations.are_equal(firsts, places)
        self._observations.release(places[same])
        self._next_places[cuts] = np.where(same, firsts, places)
        if self._streams.mixed:
            self._following[cuts[~same]] = -1

    def _transitions(
        self, indices: Array, n_step: int, discount: float, weights: Array
    ) -> Transitions:
        n_step, discount = whole_number("n_step", n_step), fraction("discount", discount)
        slots = indices % self.capacity
        lasts = slots.copy()
        rewards, discounts = self._rewards[slots], discount * self._continuations[slots]
        rows = np.arange(len(slots))  # of the transitions that can take another step
        for _ in range(n_step - 1):
            following = self._following[lasts[rows]]
            goes_on = (following >= 0) & ~self._ended[lasts[rows]]
            rows, following = rows[goes_on], following[goes_on]
            if not len(rows):
                break
            rewards[rows] += discounts[rows] * self._rewards[following]
            discounts[rows] *= discount * self._continuations[following]
            lasts[rows] = following
        observations, next_observations = self._observations.read(slots, self._next_places[lasts])
        return Transitions(
            observations,
            map_nest(lambda own: own.take(slots, axis=0), self._actions),
            rewards,
            next_observations,
            discounts,
            indices,
            weights,
        )

    def _sequence_starts(self, size: int, length: int) -> Array:
        """Tries ever more random steps, and at last all, until enough start a whole sequence."""
        oldest, tries = self._oldest(), 2 * size
        while True:
            tries_all = tries >= self._size
            offsets = (
                np.arange(self._size) if tries_all else self.rng.integers(self._size, size=tries)
            )
            starts = reached = (oldest + offsets) % self.capacity
            for _ in range(min(length - 1, self._size)):
                reached = self._following[reached]
                starts, reached = starts[reached >= 0], reached[reached >= 0]
            if tries_all and not len(starts):
                raise ValueError(f"No env has {length} consecutive steps in the replay buffer.")
            if tries_all:
                return self.rng.choice(starts, size)
            if len(starts) >= size:
                return starts[:size]
            tries *= 4

    def _plain_columns(self) -> dict[str, Array]:
        return {
            "rewards": self._rewards,
            "continuations": self._continuations,
            "ended": self._ended,
            "is_first": self._is_first,
        }

    def _load_steps(self, state: Mapping[str, Any]) -> None:
        saved = len(state["rewards"])
        self._size = min(saved, self.capacity)
        rows, shift = np.arange(saved - self._size, saved), self._added - saved
        slots = (rows + shift) % self.capacity
        observations = Observations.like_state(state["observations"])
        self._allocate(observations, without_rows(state["actions"]))
        following, next_rows = state["following"][rows], state["next_rows"][rows]
        places, at_ends = (next_rows + shift) % self.capacity, next_rows >= saved
        places[at_ends] = observations.new_ends(int(at_ends.sum()))
        observations.load(
            state["observations"], np.r_[rows, next_rows[at_ends]], np.r_[slots, places[at_ends]]
        )
        self._next_places[slots] = places
        self._following[slots] = np.where(following < 0, -1, (following + shift) % self.capacity)
        map_nest(lambda own, x: own.__setitem__(slots, x[rows]), self._actions, state["actions"])
        for name, column in self._plain_columns().items():
            column[slots] = state[name][rows]
        if self._priorities is not None:
            priorities, self._priorities.highest = state.get("priorities", (np.ones(saved), 1.0))
            self._priorities.set(slots, priorities[rows])
