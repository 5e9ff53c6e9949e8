"""Names that RLlib's scripts import."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class AlgorithmPolicy:
    """As the class in an entry of ``multiagent.policies``, it asks for an algorithm's policy."""

    algorithm: ClassVar[str]


class PPOTorchPolicy(AlgorithmPolicy):
    """Stands for PPO's policy in ``multiagent.policies``."""

    algorithm = "PPO"


class DQNTorchPolicy(AlgorithmPolicy):
    """Stands for DQN's policy in ``multiagent.policies``."""

    algorithm = "DQN"


def pretty_print(result: Mapping[Any, Any]) -> str:
    """A trainer's result as indented lines of ``key: value``, sorted by key."""
    lines = []
    for key in sorted(result, key=str):
        value = result[key]
        if isinstance(value, Mapping) and value:
            lines += [f"{key}:", *(f"  {line}" for line in pretty_print(value).splitlines())]
        else:
            lines.append(f"{key}: {json.dumps(value, default=_plain, ensure_ascii=False)}")
    return "".join(f"{line}\n" for line in lines)


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)
