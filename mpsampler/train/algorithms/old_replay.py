"""The replay in checkpoints from version 0.1, which holds finished n-step transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler import ReplayBuffer
from mpsampler.data.nest import Array, leaves
from mpsampler.data.replay.frames import MOST_FRAMES, SMALLEST_FRAME, Stack, pack, unpack


def as_replay_state(saved: Mapping[str, Any], gamma: float) -> dict[str, Any]:
    """A ``ReplayBuffer``'s state in which each transition is an episode of one long step."""
    state = ReplayBuffer(1, seed=0).state_dict()
    if not saved:
        return state
    n, frames = len(saved["rewards"]), unpack(saved["frames"])
    frames = frames.reshape(2 * n, -1)  # the observations, and then the next ones
    stacks: list[Any] = []
    arrays: list[Any] = []
    for example in leaves(saved["example"]):
        stack = _stack_of(example, saved.get("frames_version", 1))
        own, frames = np.split(frames, [1 if stack is None else stack.shape[0]], axis=1)
        stacks.append(stack and tuple(stack))
        whole = Stack(example.shape[1:], example.dtype.str, False)
        arrays.append(whole.join(own) if stack is None else pack(own))
    if "priorities" in saved:
        state["priorities"] = saved["priorities"], float(saved["priorities"].max(initial=1))
    return state | {
        "added": n,
        "observations": {"example": saved["example"], "stacks": stacks, "arrays": arrays},
        "next_rows": n + np.arange(n),
        "following": np.full(n, -1),
        "actions": saved["actions"],
        "rewards": saved["rewards"],
        "continuations": saved["discounts"] / np.float32(gamma or 1),
        "ended": np.ones(n, bool),
        "is_first": np.ones(n, bool),
    }


def _stack_of(example: Array, version: int) -> Stack | None:
    """How that format cut an array into frames, which it decided by the shape alone."""
    shape = example.shape[1:]
    if len(shape) < 2:
        return None
    count = shape[0] if len(shape) == 4 and version > 1 else min(shape[0], shape[-1])
    frames_last = count != shape[0]
    stack = Stack((count, *shape[:-1]) if frames_last else shape, example.dtype.str, frames_last)
    return stack if 1 < count <= MOST_FRAMES and stack.frame_bytes >= SMALLEST_FRAME else None
