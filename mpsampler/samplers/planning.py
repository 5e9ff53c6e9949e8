"""Dividing a request into quotas, before any step is taken."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpsampler.data.nest import Array
from mpsampler.pool.protocol import Quota
from mpsampler.seeding.generators import derive

#: For each worker that can work, its number of envs.
EnvCounts = Mapping[int, int]
#: One job's episodes, by index: some for each of a worker's first envs.
Share = tuple[range, ...]
#: For each worker, the jobs that wait for it. Workers that can do each other's share one queue.
Queues = dict[int, deque[Share]]


class Plan(NamedTuple):
    """Quotas by worker, and how many steps each active env will take if that is known."""

    quotas: dict[int, Quota]
    steps_per_env: int | None
    least_steps: int


def plan_fragments(n_envs: EnvCounts, num_samples: int, multiple: int, *, balanced: bool) -> Plan:
    if balanced:
        quotas = {w: Quota("fragment", (multiple,) * n, num_samples) for w, n in n_envs.items()}
        return Plan(quotas, None, num_samples)
    total = sum(n_envs.values())
    steps = _ceil_div(num_samples, total * multiple) * multiple
    return Plan(
        {w: Quota("fragment", (steps,) * n) for w, n in n_envs.items()}, steps, steps * total
    )


def plan_episodes(n_envs: EnvCounts, count: int, *, anywhere: bool, one_each: bool) -> Queues:
    """Divide episodes into jobs. That never depends on timing, though who gets a job may.

    Args:
        anywhere: Whether any worker may take any job. If not, episode k has the k-th place in
            (worker, env, time) order.
        one_each: Whether no env may have more than one episode in a job.
    """
    queues: Queues = {worker: deque() for worker in n_envs}
    if anywhere:
        queue, n, left = deque[Share](), min(n_envs.values()), range(count)
        least = min(n, _ceil_div(count, len(n_envs)))
        while left:
            # Large jobs save messages, and small ones at the end let the workers finish together.
            size = least if one_each else max(least, len(left) // (4 * len(n_envs) * n) * n)
            queue.append(_divide(left[:size], n))
            left = left[size:]
        return dict.fromkeys(n_envs, queue)
    for (worker, n), own in zip(n_envs.items(), _divide(range(count), len(n_envs)), strict=True):
        share = _divide(own, n)
        size = 1 if one_each else count
        for first in range(0, len(share[0]), size):
            queues[worker].append(tuple(episodes[first : first + size] for episodes in share))
    return queues


def plan_candidates(n_envs: EnvCounts, parameters: Sequence[object], *, anywhere: bool) -> Queues:
    """A job has one set of parameters, and so only neighbours with the same one share a job.

    Unless jobs can go ``anywhere``, all the envs take an episode in turn.
    """
    shared, n = deque[Share](), min(n_envs.values())
    queues: Queues = {worker: shared if anywhere else deque() for worker in n_envs}
    places = [(worker, env) for worker, own in n_envs.items() for env in range(own)]
    worker, env = places[0][0], -1
    for index, own in enumerate(parameters):
        is_same = index > 0 and own is parameters[index - 1]
        worker, env = (worker, (env + 1) % n * is_same) if anywhere else places[index % len(places)]
        earlier = queues[worker].pop() if env and is_same else (range(0),) * env
        queues[worker].append((*earlier, range(index, index + 1)))
    return queues


def episode_seeds(seed: int, first: int, count: int) -> Sequence[int]:
    """The seeds of episodes ``first`` to ``first + count``, without listing them if it can."""
    start, last = (derive(seed, "episode", index=k) for k in (first, first + count - 1))
    if last - start == count - 1:
        return range(start, last + 1)
    return [*range(start, start + count - last - 1), *range(last + 1)]  # they have wrapped around


def without_repeats(seeds: Sequence[int]) -> list[int]:
    """Each seed stays where it first occurs. Its repeats get others that follow from it."""
    result, seen = [], Counter[int]()
    for seed in seeds:
        result.append(derive(seed, "repeat", index=seen[seed]) if seen[seed] else seed)
        seen[seed] += 1
    return result


class WholeEpisodePlanner:
    """Chooses how many envs collect whole episodes, and which.

    Every active env finishes the episode that it is in, so with long episodes and all envs
    active a small request would get a huge answer. Choosing beforehand, from earlier calls,
    avoids that without favouring short episodes.
    """

    def __init__(self, mean_length: float | None = None, turn: int = 0) -> None:
        self.mean_length = mean_length
        self.turn = turn

    def learn(self, lengths: Array) -> None:
        mean = float(lengths.mean())
        self.mean_length = mean if self.mean_length is None else (self.mean_length + mean) / 2

    def plan_steps(
        self,
        n_envs: EnvCounts,
        num_samples: int,
        limit: int | None,
        *,
        use_all: bool,
        balanced: bool,
    ) -> Plan:
        total = active = sum(n_envs.values())
        length = self.mean_length or limit
        if length is not None and not use_all:
            episodes = math.ceil(num_samples / length)
            rounds = _ceil_div(episodes, total)
            active = _ceil_div(episodes, rounds)
            if rounds > 1:  # the workers finish together only if their loads are equal
                active = min(total, _ceil_div(active, len(n_envs)) * len(n_envs))
            if self.mean_length is None:  # a time limit is too weak a guess to idle a worker on
                active = max(active, len(n_envs))
        active = min(active, total if use_all else num_samples)
        amount = _ceil_div(num_samples, active)
        quotas = {
            worker: Quota("steps", tuple(amount * on for on in flags), num_samples * balanced)
            for worker, flags in self._take_turns(n_envs, active).items()
        }
        return Plan(quotas, None, num_samples)

    def plan_exact(self, n_envs: EnvCounts, n_per_worker: int) -> Plan:
        """Where the episodes do not divide evenly, the envs take turns at the extra ones."""
        quotas = {}
        for worker, n in n_envs.items():
            amounts, shift = _spread(n_per_worker, n), self.turn // len(n_envs) % n
            quotas[worker] = Quota("episodes", amounts[n - shift :] + amounts[: n - shift])
        self.turn += n_per_worker * len(n_envs)
        return Plan(quotas, None, n_per_worker * len(n_envs))

    def _take_turns(self, n_envs: EnvCounts, active: int) -> dict[int, list[bool]]:
        queue = [
            (w, env) for env in range(max(n_envs.values())) for w, n in n_envs.items() if env < n
        ]
        flags = {worker: [False] * n for worker, n in n_envs.items()}
        for place in range(self.turn, self.turn + active):
            worker, env = queue[place % len(queue)]
            flags[worker][env] = True
        self.turn += active
        return flags


def _divide(episodes: range, places: int) -> Share:
    bounds = itertools.accumulate(_spread(len(episodes), places), initial=0)
    return tuple(episodes[start:stop] for start, stop in itertools.pairwise(bounds))


def _spread(count: int, places: int) -> tuple[int, ...]:
    return tuple(count // places + (place < count % places) for place in range(places))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
