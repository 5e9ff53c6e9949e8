"""Dividing a request into shares, before any step is taken."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mpsampler.data.nest import Array
from mpsampler.envs.seeding import derive
from mpsampler.workers.share import Quota

#: For each worker that can work, its number of envs.
Team = Mapping[int, int]


class Plan(NamedTuple):
    """Shares by worker, and how many steps each active env will take if that can be foreseen."""

    shares: dict[int, Quota]
    steps_per_env: int | None
    least_steps: int


def plan_fragments(team: Team, num_samples: int, multiple: int, *, balanced: bool) -> Plan:
    if balanced:
        shares = {w: Quota("fragment", (multiple,) * n, num_samples) for w, n in team.items()}
        return Plan(shares, None, num_samples)
    total = sum(team.values())
    steps = _ceil_div(num_samples, total * multiple) * multiple
    return Plan({w: Quota("fragment", (steps,) * n) for w, n in team.items()}, steps, steps * total)


def plan_episodes(team: Team, n_episodes: int, seed: int, first: int = 0) -> Plan:
    """Episode ``first + k`` goes to the k-th place in (worker, env, time) order."""
    shares = {}
    for (worker, n), count in zip(team.items(), _spread(n_episodes, len(team)), strict=True):
        amounts, seeds = _spread(count, n), []
        for amount in amounts:
            seeds.append(tuple(derive(seed, "episode", index=first + k) for k in range(amount)))
            first += amount
        shares[worker] = Quota("episodes", amounts, 0, tuple(seeds))
    return Plan(shares, None, n_episodes)


class WholeEpisodePlanner:
    """Chooses how many envs collect whole episodes, and which.

    Every active env finishes the episode that it is in, so with long episodes and all envs
    active a small request would get a huge answer. Choosing beforehand, from earlier calls,
    avoids that without favouring short episodes.
    """

    def __init__(self, mean_length: float | None = None, turn: int = 0) -> None:
        self.mean_length = mean_length
        self.turn = turn
        self._constant_length: int | None = None

    def learn(self, lengths: Array) -> None:
        mean = float(lengths.mean())
        self.mean_length = mean if self.mean_length is None else (self.mean_length + mean) / 2
        self._constant_length = int(mean) if lengths.min() == lengths.max() else None

    def plan_steps(
        self, team: Team, num_samples: int, limit: int | None, *, use_all: bool, balanced: bool
    ) -> Plan:
        total = active = sum(team.values())
        length = self.mean_length or limit
        if length is not None and not use_all:
            episodes = math.ceil(num_samples / length)
            rounds = _ceil_div(episodes, total)
            active = _ceil_div(episodes, rounds)
            if rounds > 1:  # the workers finish together only if their loads are equal
                active = min(total, _ceil_div(active, len(team)) * len(team))
            if self.mean_length is None:  # a time limit is too weak a guess to idle a worker on
                active = max(active, len(team))
        active = min(active, total if use_all else num_samples)
        share = _ceil_div(num_samples, active)
        shares = {
            worker: Quota("steps", tuple(share * on for on in flags), num_samples * balanced)
            for worker, flags in self._take_turns(team, active).items()
        }
        length = None if balanced else self._constant_length
        return Plan(shares, length and _ceil_div(share, length) * length, num_samples)

    def plan_exact(self, team: Team, n_per_worker: int) -> Plan:
        """Where the episodes do not divide evenly, the envs take turns at the extra ones."""
        shares = {}
        for worker, n in team.items():
            amounts, shift = _spread(n_per_worker, n), self.turn // len(team) % n
            shares[worker] = Quota("episodes", amounts[n - shift :] + amounts[: n - shift])
        self.turn += n_per_worker * len(team)
        return Plan(shares, None, n_per_worker * len(team))

    def _take_turns(self, team: Team, active: int) -> dict[int, list[bool]]:
        queue = [(w, env) for env in range(max(team.values())) for w, n in team.items() if env < n]
        flags = {worker: [False] * n for worker, n in team.items()}
        for place in range(self.turn, self.turn + active):
            worker, env = queue[place % len(queue)]
            flags[worker][env] = True
        self.turn += active
        return flags


def _spread(count: int, places: int) -> tuple[int, ...]:
    return tuple(count // places + (place < count % places) for place in range(places))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
