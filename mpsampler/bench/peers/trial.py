"""Finding a peer's best configuration by a short trial."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from mpsampler.bench.peers.base import PeerRunner
from mpsampler.bench.task import Task

__all__ = ["fastest"]

_WINDOW_SECONDS = 0.1


def _rate(runner: PeerRunner, to_beat: float = 0.0) -> float:
    # Noise only ever slows a run, and the first window is cold, so the best one counts.
    rate = 0.0
    for _ in range(3):
        window = runner.window(time.monotonic(), _WINDOW_SECONDS)
        rate = max(rate, window.rate)
        if window.seconds > 1 and rate < to_beat / 2:
            break  # too long and too far behind for either to explain
    return rate


def _torch_threads(runner: PeerRunner, rate: float, cores: int) -> int:
    """Let a policy in the parent use all the cores that our workers get, if that is faster."""
    torch = sys.modules["torch"]
    torch.set_num_threads(cores)
    threads = cores if _rate(runner, rate) > rate else 1
    torch.set_num_threads(threads)
    return threads


def fastest(peer: type[PeerRunner], task: Task, fixed: Mapping[str, Any]) -> PeerRunner:
    """Vary one setting at a time, keeping each change that helps."""
    build: Callable[..., PeerRunner] = peer
    choices = peer.choices(task) | {key: [value] for key, value in fixed.items()}
    settings = {key: values[0] for key, values in choices.items()}
    best = build(task, **settings)
    best_rate = _rate(best)
    for key, values in choices.items():
        for value in list(dict.fromkeys(values))[1:]:
            rival = build(task, **settings | {key: value})
            rate = _rate(rival, best_rate)
            if rate > best_rate:
                best, rival, best_rate, settings[key] = rival, best, rate, value
            rival.close()
    # Last, because forking is unsafe once OpenMP has started threads.
    if peer.policy_in_parent and task.workers > 1 and "torch" in sys.modules:
        settings["torch_threads"] = _torch_threads(best, best_rate, task.workers)
    best.configuration = ", ".join(f"{key}={value}" for key, value in settings.items())
    return best
