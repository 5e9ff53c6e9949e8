"""A batch in the layout that TorchRL's collectors give."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import Field
from mpsampler.data.multi_agent import JOINED_AT
from mpsampler.data.nest import Array, Nest
from mpsampler.data.returns import present

if TYPE_CHECKING:
    from tensordict import TensorDict


def to_tensordict(
    batch: EpisodeBatch,
    *,
    env_infos: Iterable[str] | Mapping[str, ArrayLike] = (),
    device: torch.device | str | None = None,
) -> "TensorDict":
    """A ``TensorDict`` with a row for each step, for TorchRL's losses and replay buffers.

    - ``observation`` and ``action``. A Dict observation's entries stand under their own keys, and
      Discrete actions are indices.
    - ``action_log_prob`` is the policy's ``log_prob``. Its other infos keep their names.
    - Under ``next``: ``observation``, ``reward``, ``terminated``, ``truncated`` and ``done``.
    - ``is_init``, ``step_count`` and ``("collector", "traj_ids")`` place the step in its episode.

    The last step of every entry is ``done``. If the entry is a fragment whose episode goes on,
    that step is marked ``truncated``, so that advantages bootstrap there and never reach into
    the next entry. The tensors are copies, and float64 becomes torch's default dtype.

    Args:
        batch: For a multi-agent env, the batch of one policy.
        env_infos: The keys of ``batch.env_infos`` to put under ``("next", "info")``. They are not
            all included, because a replay buffer needs the same keys in every batch. For that
            reason, too, all numbers and flags among them become floats of the default dtype, as
            an info may be 0 in one batch and 0.5 in the next. For a key that some steps lack, or
            that needs another dtype, give a dict: each value is what a step without that key
            gets, and sets the dtype, as in ``{"cost": 0.0, "success": False, "lives": 0}``.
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


def _layout(
    batch: EpisodeBatch, env_infos: Iterable[str] | Mapping[str, ArrayLike]
) -> dict[str, Any]:
    n, lengths = len(batch.rewards), batch.lengths
    done = np.zeros((n, 1), bool)
    done[entries.last_rows(lengths)] = True
    terminated = batch.terminations[:, None]
    steps = (entries.offsets(lengths) + np.repeat(batch.start_steps, lengths))[:, None]
    following: dict[str, Any] = {
        "reward": batch.rewards[:, None],
        "done": done,
        "terminated": terminated,
        "truncated": done & ~terminated,
        "step_count": steps + 1,
    }
    if infos := _infos(batch, env_infos):
        following["info"] = infos
    _add(following, _by_key(batch.next_observations))
    root = {
        "action": batch.actions,
        **dict.fromkeys(("done", "terminated", "truncated"), np.zeros((n, 1), bool)),
        "step_count": steps,
        "is_init": steps == 0,
        "collector": {"traj_ids": np.repeat(_trajectory_ids(batch), lengths)},
        "next": following,
    }
    _add(root, _by_key(batch.observations))
    for key, values in batch.agent_infos.items():
        # "value" keeps its name: GAE fails on a "state_value" that has no twin under "next".
        _add(root, {"action_log_prob" if key == "log_prob" else key: values})
    return root


def _infos(
    batch: EpisodeBatch, wanted: Iterable[str] | Mapping[str, ArrayLike]
) -> dict[str, Array]:
    if isinstance(wanted, Mapping):
        return {key: _filled(batch, key, np.asarray(blank)) for key, blank in wanted.items()}
    keys = [wanted] if isinstance(wanted, str) else list(wanted)
    if missing := [key for key in keys if key not in batch.env_infos]:
        raise KeyError(
            f"The batch has no env_infos {missing}. It has {list(batch.env_infos)}. If some "
            "batches lack a key, give env_infos as a dict with the value that stands in for it."
        )
    infos = {key: batch.env_infos[key] for key in keys}
    return {key: x.astype(float) if x.dtype.kind in "biuf" else x for key, x in infos.items()}


def _filled(batch: EpisodeBatch, key: str, blank: Array) -> Array:
    """An info in the shape and dtype of ``blank``, which the steps without it get."""
    dtype = blank.dtype if blank.dtype.kind in "biuf" else np.dtype(object)
    values = np.full((len(batch.rewards), *blank.shape), blank, dtype)
    if key in batch.env_infos:
        rows = present(batch.env_infos, key)
        given = batch.env_infos[key][rows]
        field = Field(f"env_infos[{key!r}]", blank.shape, dtype)
        values[rows] = field.many(given, len(given))
    return values


def _trajectory_ids(batch: EpisodeBatch) -> Array:
    """Several agents share an episode's id, but each has a trajectory of its own.

    Its id is a hash of 63 bits, so that it is the same in every batch that has a fragment of it.
    """
    ids = batch.episode_ids.copy()
    joined_at = batch.episode_infos_by_episode.get(JOINED_AT, np.zeros_like(ids))
    for entry, agent in enumerate(batch.agent_ids):
        if agent is not None:
            name = repr((int(ids[entry]), agent, int(joined_at[entry]))).encode()
            ids[entry] = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1
    return ids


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
