"""Finding a peer's best configuration by a short trial."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mpsampler.bench.harness.runner import Window
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers.base import PeerRunner

__all__ = ["fastest"]

_WINDOW_SECONDS = 0.1
_PAIRS = 5
# Some peers import torch whatever the policy; only building a torch policy imports this.
_TORCH_POLICY = "mpsampler.bench.workloads.torch_policy"


def _window(runner: PeerRunner, torch_threads: int | None = None) -> Window:
    if torch_threads:
        sys.modules["torch"].set_num_threads(torch_threads)
    return runner.trial_window(time.perf_counter(), _WINDOW_SECONDS)


def _beats(rival: Callable[[], Window], holder: Callable[[], Window]) -> bool:
    """Alternate the two, because the machine drifts by more than most settings matter."""
    ratios = []
    for _ in range(_PAIRS):
        window = rival()
        ratios.append(window.rate / holder().rate)
        wins = sum(ratio > 1 for ratio in ratios)
        if max(wins, len(ratios) - wins) > _PAIRS // 2:
            break  # the remaining pairs cannot move the median to the other side
        if window.seconds > 1 and max(ratios) < 0.5:
            break  # too long and too far behind for noise, or a cold first window, to explain
    return statistics.median(ratios) > 1


def fastest(
    peer: type[PeerRunner], task: Task, fixed: Mapping[str, Any], configuration: str = ""
) -> PeerRunner:
    """Vary one setting at a time, keeping each change that helps.

    ``configuration`` is what an earlier trial on this task chose, and is not tried again.
    """
    build: Callable[..., PeerRunner] = peer
    chosen = configuration.split(", ")
    choices = {
        key: [value for value in values if f"{key}={value}" in chosen] or values
        for key, values in peer.choices(task).items()
    } | {key: [value] for key, value in fixed.items()}
    settings = {key: values[0] for key, values in choices.items()}
    best = build(task, **settings)
    for key, values in choices.items():
        for value in list(dict.fromkeys(values))[1:]:
            rival = build(task, **settings | {key: value})
            if _beats(partial(_window, rival), partial(_window, best)):
                best, rival, settings[key] = rival, best, value
            rival.close()
    # A policy in the parent may use all the cores that our workers get. This comes last, because
    # forking is unsafe once OpenMP has started threads.
    if peer.policy_in_parent and task.workers > 1 and _TORCH_POLICY in sys.modules:
        helps = _beats(partial(_window, best, task.workers), partial(_window, best, 1))
        settings["torch_threads"] = task.workers if helps else 1
        sys.modules["torch"].set_num_threads(settings["torch_threads"])
    best.configuration = ", ".join(f"{key}={value}" for key, value in settings.items())
    return best
