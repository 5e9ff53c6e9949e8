"""A worker's share of a call."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Quota(NamedTuple):
    """What each of a worker's envs must collect.

    Attributes:
        unit: With ``"fragment"`` every env takes ``amounts[i]`` steps, wherever its episode
            stands. With ``"steps"`` env i runs whole episodes until it has that many steps, and
            with ``"episodes"`` it runs that many episodes. An env whose amount is 0 stays idle.
        amounts: One number for each env.
        total: If not 0, the quota is balanced: envs go on until all workers together have this
            many steps, and a fragment is a multiple of its amount.
        seeds: For each env, the seed of each of its episodes, if they are prescribed.
    """

    unit: Literal["fragment", "steps", "episodes"]
    amounts: tuple[int, ...]
    total: int = 0
    seeds: tuple[tuple[int, ...], ...] | None = None

    def wants_another(
        self, remaining: list[int], row: int, length: int, steps_of_all_workers: Callable[[], int]
    ) -> bool:
        """Count a finished episode against ``remaining``, and say if its env starts another."""
        if self.total:
            return steps_of_all_workers() < self.total
        remaining[row] -= length if self.unit == "steps" else 1
        return remaining[row] > 0
