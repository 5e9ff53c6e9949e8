"""What describes an env and its steps."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gymnasium import Space

#: A space of any kind of value.
AnySpace: TypeAlias = Space[Any]


class StepType(enum.IntEnum):
    """Where a step stands in its episode. An episode's only step is TERMINAL or TIMEOUT."""

    FIRST = 0
    MID = 1
    TERMINAL = 2
    TIMEOUT = 3


@dataclass(frozen=True)
class EnvSpec:
    """The spaces of one env, and the most steps that an episode can have (None if unknown)."""

    observation_space: AnySpace
    action_space: AnySpace
    max_episode_length: int | None = None


def longest(limits: Iterable[int | None]) -> int | None:
    """Of time limits, where None is no limit."""
    return max(limits, key=lambda limit: limit or math.inf)
