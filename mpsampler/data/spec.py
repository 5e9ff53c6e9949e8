"""What describes an env and its steps."""

import enum
from dataclasses import dataclass
from typing import Any

from gymnasium import Space


class StepType(enum.IntEnum):
    """Where a step stands in its episode. An episode's only step is TERMINAL or TIMEOUT."""

    FIRST = 0
    MID = 1
    TERMINAL = 2
    TIMEOUT = 3


@dataclass(frozen=True)
class EnvSpec:
    """The spaces of one env, and the most steps that an episode can have (None if unknown)."""

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_length: int | None = None
