"""A batch in the layout that TorchRL's collectors give."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Nest

if TYPE_CHECKING:
    from tensordict import TensorDict


def to_tensordict(
    batch: EpisodeBatch,
    *,
    env_infos: Iterable[str] = (),
    device: torch.device | str | None = None,
) -> "TensorDict":
    """A ``TensorDict`` with a row for each step, for TorchRL's losses and replay buffers.

    The last step of every entry is ``done``. If the entry is a fragment whose episode goes on,
    that step is marked ``truncated``, so that advantages bootstrap there and never reach into
    the next entry. The tensors are copies, and float64 becomes torch's default dtype.

    Args:
        batch: For a multi-agent env, the batch of one policy.
        env_infos: The keys of ``batch.env_infos`` to put under ``("next", "info")``. They are not
            all included, because a replay buffer needs the same keys in every batch.
        device: Where to put the tensors.
    """
    try:
        from tensordict import NonTensorStack, TensorDict
    except ModuleNotFoundError as error:
        raise ImportError(
            'to_tensordict needs tensordict. In a checkout, run: pip install ".[torchrl]"'
        ) from error
    if not isinstance(batch, EpisodeBatch):
        raise TypeError(
            f"to_tensordict takes an EpisodeBatch, not a {type(batch).__name__}. For a "
            "multi-agent batch, pass batch[policy_id]."
        )

    def convert(nest: Nest) -> Any:
        if isinstance(nest, dict | tuple):
            items = nest.items() if isinstance(nest, dict) else enumerate(nest)
            return {str(key): convert(value) for key, value in items}
        if nest.dtype.kind not in "biufc":
            return NonTensorStack(*nest)
        dtype = torch.get_default_dtype() if nest.dtype == np.float64 else None
        return torch.tensor(nest, dtype=dtype, device=device)

    return TensorDict(convert(_layout(batch, env_infos)), [len(batch.rewards)], device=device)


def _layout(batch: EpisodeBatch, env_infos: Iterable[str]) -> dict[str, Any]:
    n, lengths = len(batch.rewards), batch.lengths
    done = np.zeros((n, 1), bool)
    done[entries.last_rows(lengths)] = True
    terminated = batch.terminations[:, None]
    steps = (entries.offsets(lengths) + np.repeat(batch.start_steps, lengths))[:, None]
    # Several agents share an episode's id, but each has a trajectory of its own.
    multi_agent = any(agent is not None for agent in batch.agent_ids)
    trajectories = np.arange(len(lengths)) if multi_agent else batch.episode_ids
    following: dict[str, Any] = {
        "reward": batch.rewards[:, None],
        "done": done,
        "terminated": terminated,
        "truncated": done & ~terminated,
        "step_count": steps + 1,
    }
    keys = [env_infos] if isinstance(env_infos, str) else list(env_infos)
    if missing := [key for key in keys if key not in batch.env_infos]:
        raise KeyError(f"The batch has no env_infos {missing}. It has {list(batch.env_infos)}.")
    if keys:
        following["info"] = {key: batch.env_infos[key] for key in keys}
    _add(following, _by_key(batch.next_observations))
    root = {
        "action": batch.actions,
        **dict.fromkeys(("done", "terminated", "truncated"), np.zeros((n, 1), bool)),
        "step_count": steps,
        "is_init": steps == 0,
        "collector": {"traj_ids": np.repeat(trajectories, lengths)},
        "next": following,
    }
    _add(root, _by_key(batch.observations))
    for key, values in batch.agent_infos.items():
        # "value" keeps its name: GAE fails on a "state_value" that has no twin under "next".
        _add(root, {"action_log_prob" if key == "log_prob" else key: values})
    return root


def _by_key(observations: Nest) -> dict[str, Any]:
    """As in TorchRL's gym wrapper, the entries of a Dict observation stand at the top."""
    return observations if isinstance(observations, dict) else {"observation": observations}


def _add(target: dict[str, Any], more: dict[str, Any]) -> None:
    if taken := sorted(target.keys() & more.keys()):
        raise ValueError(
            f"TorchRL's layout already uses {taken}. Rename that entry of the observation or of "
            "the policy's infos."
        )
    target.update(more)
