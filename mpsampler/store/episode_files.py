"""A store's npz files. Each holds consecutive episodes, and is named for the first of them.

The member ``header.json`` is the batch in tagged JSON, and the other members are its arrays.
A file of format 1 holds one episode, and its header tags values with lists.
"""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.store.files import replacing
from mpsampler.store.manifest import MANIFEST
from mpsampler.store.tagged_json import decode, encode, from_tagged_lists

__all__ = ["EpisodeFile", "list_files", "missing_file"]

_HEADER = "header.json"
_NAME = re.compile(r"episode-(\d{6,})\.npz")
_WAYS_OUT = (
    "Resuming a rollout makes a missing file again, and mpsampler.store.salvage reads the others."
)
_FIELDS = (
    *("observations", "last_observations", "actions", "rewards", "terminations", "truncations"),
    *("env_infos", "agent_infos", "initial_states", "lengths", "episode_ids", "start_steps"),
    *("policy_versions", "final_states"),
)


class EpisodeFile(NamedTuple):
    folder: Path
    first: int

    @property
    def path(self) -> Path:
        return self.folder / f"episode-{self.first:06}.npz"

    def read(self) -> tuple[AnyBatch, bool]:
        """Its episodes, and whether any of their values are ``Pickled``."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                header = archive.read(_HEADER)
                names = (name for name in archive.namelist() if name != _HEADER)
                arrays = {name.removesuffix(".npy"): _read_array(archive, name) for name in names}
            node = json.loads(header)
            record = decode(from_tagged_lists(node) if isinstance(node, list) else node, arrays)
            if record["episode"] != self.first:
                raise ValueError(f"it starts at episode {record['episode']}")
            return _from_record(record), b'"$": "pickled"' in header
        except PermissionError:
            raise
        except Exception as error:  # zipfile, numpy and gymnasium each have their own
            raise ValueError(
                f"{self.path} is damaged ({error}). Move it away. {_WAYS_OUT}"
            ) from error

    def write(self, batch: AnyBatch) -> None:
        arrays: dict[str, Array] = {}
        header = json.dumps(encode({"episode": self.first, **_to_record(batch)}, arrays))
        # A sync would cost more than sampling. A file that a power cut damages fails its
        # checksum, and is made again by resuming.
        with (
            replacing(self.path, sync=False, like=self.folder / MANIFEST) as draft,
            zipfile.ZipFile(draft, "w", compresslevel=1) as archive,
        ):
            # np.savez would stamp each member with the time.
            archive.writestr(zipfile.ZipInfo(_HEADER), header)
            for name, array in arrays.items():
                rendered = name.endswith("env_infos/frame")  # huge, and mostly background
                archive.compression = zipfile.ZIP_DEFLATED if rendered else zipfile.ZIP_STORED
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.save(stream, array, allow_pickle=False)


def list_files(folder: Path) -> list[EpisodeFile]:
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return sorted(EpisodeFile(folder, int(match[1])) for match in matches)


def missing_file(folder: Path, episode: int) -> ValueError:
    return ValueError(f"The file with episode {episode} is missing from {folder}. {_WAYS_OUT}")


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as stream:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
        stream.read()  # the checksum is tested at the member's end
    return array


def _to_record(batch: AnyBatch) -> dict[str, Any]:
    if isinstance(batch, MultiAgentBatch):
        return {
            "policies": {key: _to_record(part) for key, part in batch.items()},
            "env_steps": batch.lengths,
            "idle_rewards": batch.idle_rewards,
            "idle_policies": batch.idle_policies,
        }
    return {
        **{name: getattr(batch, name) for name in _FIELDS},
        "episode_infos": batch.episode_infos_by_episode,
        "agent_ids": batch.agent_ids.tolist(),
        "env_spec": vars(batch.env_spec),
    }


def _from_record(record: dict[str, Any]) -> AnyBatch:
    first = record["episode"]

    def part_from(own: dict[str, Any]) -> EpisodeBatch:
        fields = {"episode_ids": [first] * len(own["lengths"])}  # format 1 has no labels
        fields |= {key: own[key] for key in (*_FIELDS, "episode_infos", "agent_ids") if key in own}
        arguments: dict[str, Any] = {"env_spec": EnvSpec(**own["env_spec"]), **fields}
        return EpisodeBatch(**arguments)

    if "policies" not in record:
        return part_from(record)
    parts = {key: part_from(own) for key, own in record["policies"].items()}
    lengths = np.ravel(record["env_steps"])
    ids = first + np.arange(len(lengths))
    idle = record.get("idle_rewards"), record.get("idle_policies")
    return MultiAgentBatch(parts, ids, lengths, *idle)
