"""One entry of a batch as a plain dict, the form of ``to_list`` and ``from_list``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.nest import Array, Nest, leaves, map_nest, take
from mpsampler.data.spec import StepType

_COPIED = ("observations", "actions", "rewards", "env_infos", "agent_infos")
_STATES = ("initial_states", "final_states")


def write_episode(
    entry: Mapping[str, Nest], step_types: Array, labels: Sequence[str]
) -> dict[str, Any]:
    """The dict for the attributes of a batch with one entry. Labels get singular keys."""
    path = {name: entry[name] for name in (*_COPIED, *_STATES, "terminations", "truncations")}
    path["step_types"] = step_types
    path["episode_infos"] = entry["episode_infos_by_episode"]
    path["agent_id"] = entry["agent_ids"][0]
    path["next_observations"] = map_nest(
        lambda values, last: entries.shift(values, last, entry["lengths"]),
        entry["observations"],
        entry["last_observations"],
    )
    path.update({name.removesuffix("s"): int(entry[name][0]) for name in labels})
    return path


def read_episode(path: Mapping[str, Any], number: int, labels: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments of ``EpisodeBatch`` for one dict."""
    for name in _COPIED[:3]:
        if name not in path:
            raise ValueError(f"Episode {number} has no {name!r}.")
    fields = {name: path.get(name, {}) for name in (*_COPIED, *_STATES, "episode_infos")}
    fields["agent_ids"] = [path.get("agent_id")]
    n = len(path["rewards"])
    fields["lengths"] = [n]

    observations = map_nest(np.asarray, path["observations"])
    if "next_observations" in path:
        following = map_nest(np.asarray, path["next_observations"])
    elif all(len(array) == n + 1 for array in leaves(observations)):
        following, fields["observations"] = observations, take(observations, slice(n))
    else:
        raise ValueError(
            f"Episode {number} has no last observation. Give 'next_observations', or "
            f"{n + 1} 'observations' for its {n} steps."
        )
    fields["last_observations"] = take(following, slice(-1, None))

    if "step_types" in path:
        fields["step_types"] = path["step_types"]
        for name, kind in ("terminations", StepType.TERMINAL), ("truncations", StepType.TIMEOUT):
            if name in path and not np.array_equal(path[name], np.equal(path["step_types"], kind)):
                raise ValueError(
                    f"Episode {number} has {name!r} that disagree with its 'step_types'. After "
                    "changing one, delete the other."
                )
    elif "terminations" in path and "truncations" in path:
        fields.update(terminations=path["terminations"], truncations=path["truncations"])
    elif "dones" in path:
        fields.update(terminations=path["dones"], truncations=np.zeros(n, bool))
    else:
        raise ValueError(
            f"Episode {number} does not say how it ends. Give 'step_types', or 'terminations' "
            "and 'truncations', or 'dones'."
        )

    for name in labels:
        fields[name] = [path.get(name.removesuffix("s"), number if name == "episode_ids" else 0)]
    return fields
