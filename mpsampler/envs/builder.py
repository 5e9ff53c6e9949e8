"""Building, updating and closing the envs of one worker."""

import functools
from typing import Any

from mpsampler.envs import updates
from mpsampler.envs.adapters.dict_envs import as_pettingzoo
from mpsampler.envs.adapters.pettingzoo import PettingZooEnvs, is_game
from mpsampler.envs.adapters.vector import VectorGroup, check_flavour, is_envpool, is_vector
from mpsampler.envs.calls import check_async
from mpsampler.envs.concurrent import ConcurrentEnvs
from mpsampler.envs.copies import copy_of
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.group import Envs
from mpsampler.envs.recording import Recording
from mpsampler.envs.resolver import as_update, with_rendering
from mpsampler.envs.threads import EnvThreads, WorkerThread
from mpsampler.ipc.memory.progress_counters import BEAT, ITEM
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.seeding.entropy import watching_entropy
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import find_generators, generators_of_env, without


class EnvBuilder:
    """Holds ``n_envs`` envs (one if that is None), or a single vector env.

    ``worker_index`` is the worker's number, from 0.
    """

    def __init__(
        self,
        n_envs: int | None,
        max_episode_length: int | None,
        recording: Recording,
        worker_index: int = 0,
    ) -> None:
        self._worker_index = worker_index
        self._recording = recording
        self.envs: list[Any] = []
        self.group: Envs | None = None
        #: Where the envs run. It may be replaced while there are none.
        self.threads = WorkerThread()
        self._n_envs = n_envs
        self._max_episode_length = max_episode_length
        self._generators: dict[int, list[Any]] = {}

    def update(self, source: Any, seed: int, cells: Any) -> Envs:
        """Apply one source to every env, or a list with a source or None for each env."""
        per_env = isinstance(source, list)
        n = self._n_envs or 1
        if per_env and len(source) != n:
            raise ValueError(f"The worker has {n} envs, but was given a list of {len(source)}.")
        items = source if per_env else [source] * n
        self.group = None
        items = [None if item is None else as_update(item) for item in items]
        for row, update in enumerate(items):
            cells[ITEM] = row
            cells[BEAT] += 1
            if update is None:
                continue
            if any(_shares_state(update, later) for later in items[row + 1 :]):
                update = _copy(update)
            self._apply(row, update, derive(seed, "make", index=row))
            if is_vector(self.envs[row]):
                if row or (per_env and n > 1):
                    raise ValueError("A vector env must be the only env of its worker.")
                self._close_from(1)
                break
        else:
            if len(self.envs) < n:
                raise ValueError("Each of a worker's envs must be given before it is left alone.")
        cells[ITEM] = -1
        self.group = self._make_group()
        self.group.cells = cells
        self.seed(seed)
        return self.group

    def update_row(self, row: int, update: updates.EnvUpdate, seed: int) -> None:
        """Update one env between two of its episodes, while those of the others go on."""
        assert self.group is not None
        self._apply(row, update, derive(seed, "make"))
        is_games = isinstance(self.group, PettingZooEnvs)
        self.group.replace_env(row, self._as_game(row) if is_games else self.envs[row])
        self.seed_own_generators(row, derive(seed, "copy"))
        self.group.seed_env(row, derive(seed, "reset"))

    def set_attributes(self, source: Any, cells: Any) -> None:
        """Like ``update`` for ``SetAttrUpdate``s, but nothing is seeded and episodes go on."""
        if self.group is None:
            raise ValueError("SetAttrUpdate changes an env, so it cannot be a worker's first.")
        items = source if isinstance(source, list) else [source] * len(self.envs)
        for row, (env, update) in enumerate(zip(self.envs, items, strict=True)):
            cells[ITEM] = row
            if update is not None:
                self.threads.run(row, functools.partial(update, env))
        cells[ITEM] = -1

    def _apply(self, row: int, update: updates.EnvUpdate, seed: int) -> None:
        self.envs += [None] * (row + 1 - len(self.envs))
        old = self.envs[row]
        if self._recording.frames:
            update = with_rendering(update)
        if updates.replaces(update):
            self.envs[row] = None  # the update closes it, even if it then fails
            self._generators.pop(row, None)
        copies = self._generators.get(row, []) + find_generators(update)
        place = self._worker_index + 1, row
        with watching_entropy() as unseeded:
            env = self.threads.build(row, lambda: updates.apply_update(update, old, seed, place))
            self.envs[row] = env
        check_flavour(env)
        check_async(updates.layers_of(env), concurrent=isinstance(self.threads, EnvThreads))
        # Searched at every update, because a class that is sent again brings new globals.
        self._generators[row] = generators_of_env(env, copies, unseeded)
        if is_envpool(env) and env is not old and not updates.takes_seed(update):
            raise ValueError(
                "EnvPool ignores reset(seed=), so all workers would share its random streams. "
                "Give the factory a seed parameter, and pass that to envpool.make."
            )

    def _make_group(self) -> Envs:
        first = self.envs[0]
        threads = self.threads if isinstance(self.threads, EnvThreads) else None
        if is_vector(first):
            if threads:
                raise ValueError(
                    "concurrent_envs cannot reach into a vector env. Give ordinary envs and n_envs."
                )
            if self._n_envs not in (None, first.num_envs):
                raise ValueError(
                    f"n_envs is {self._n_envs}, but the vector env has {first.num_envs} envs. "
                    "Leave n_envs out."
                )
            if self._recording:
                raise ValueError("record_frames and record_state do not work with a vector env.")
            return VectorGroup(first, self._max_episode_length)
        if len({id(updates.layers_of(env)[-1]) for env in self.envs}) < len(self.envs):
            raise ValueError(
                "The env factory returned the same env twice. Make a new one each time."
            )
        if is_game(first := self._as_game(0)):
            games = [first, *map(self._as_game, range(1, len(self.envs)))]
            return PettingZooEnvs(games, self._max_episode_length, self.threads)
        if threads:
            return ConcurrentEnvs(self.envs, self._max_episode_length, self._recording, threads)
        return EnvList(self.envs, self._max_episode_length, self._recording)

    def _as_game(self, row: int) -> Any:
        """An env in RLlib's style is reset to learn its agents, and so on its own thread."""
        return self.threads.run(row, functools.partial(as_pettingzoo, self.envs[row]))

    def seed(self, seed: int) -> None:
        for row in self._generators:
            self.seed_own_generators(row, derive(seed, "copy", index=row))
        if self.group is not None:
            self.group.seed(seed)

    def seed_own_generators(self, row: int, seed: int) -> None:
        """Seed the generators that an env has of its own, which the group's ``seed_env`` misses."""
        own, env = self._generators.get(row, []), self.envs[row]
        if isinstance(self.group, EnvList):
            own = without(own, [env.action_space, env.observation_space])
        seed_generators(own, seed)

    def close(self) -> None:
        self.group = None
        self._close_from(0)

    def _close_from(self, first: int) -> None:
        for row in range(first, len(self.envs)):
            self._generators.pop(row, None)
        self.threads.close(self.envs, first)


def _shares_state(update: updates.EnvUpdate, other: updates.EnvUpdate | None) -> bool:
    if isinstance(update, updates.ExistingEnvUpdate):
        return isinstance(other, updates.ExistingEnvUpdate) and update.env is other.env
    return update is other and not isinstance(update, updates.NewEnvUpdate)


def _copy(update: updates.EnvUpdate) -> updates.EnvUpdate:
    try:
        return copy_of(update)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        raise TypeError(
            f"Each env needs a copy of the env or update, but copying failed ({error}). "
            "Pass a factory that builds the env instead."
        ) from error
