"""Recorded episodes as a trainer's ``input``: stores and Minari datasets, a part at a time."""

import dataclasses
import functools
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mpsampler import EnvSpec, EpisodeBatch
from mpsampler.data.batch import assemble
from mpsampler.data.nest import Array, leaves, take
from mpsampler.networks.actions import ActionCoder
from mpsampler.networks.encoding import Encoder
from mpsampler.networks.spaces import item_at, leaf_spaces
from mpsampler.store import EpisodeStore
from mpsampler.train.config.keys import ConfigError

#: Arrays by name, with a row for each step.
Arrays = dict[str, Array]

_MINARI_ID = re.compile(r"[\w-][\w/-]*-v\d+")


class Part(NamedTuple):
    """One file of a store, or one episode of a dataset. It is read in the spaces given."""

    source: str
    read: Callable[[EnvSpec], EpisodeBatch | None]


class OfflineData:
    """The episodes that the config key ``input`` names. It keeps none of them in memory.

    Args:
        given: A store's folder, a Minari dataset or its id or folder, or a list of those.

    Attributes:
        spec: The spaces of the first source.
        folders: Names the same data from any directory. None if a dataset came as an object,
            which may hold only some of its folder's episodes.
    """

    def __init__(self, given: Any) -> None:
        self._specs: dict[str, EnvSpec] = {}
        self._parts: list[Part] = []
        several = isinstance(given, list | tuple)
        folders = [self._open(source) for source in (given if several else [given])]
        self.folders = None if None in folders else folders if several else folders[0]
        if not self._parts:
            raise ConfigError(f"The config key 'input' holds no episodes: {reprlib.repr(given)}.")
        self.spec = next(iter(self._specs.values()))

    def check_spaces(self, spec: EnvSpec) -> None:
        """Raise ``ConfigError`` unless every source has spaces that a network reads alike.

        Of a Dict observation, only the keys that ``spec`` has are read from now on.
        """
        for source, own in self._specs.items():
            ours, theirs = spec.observation_space, own.observation_space
            if isinstance(ours, spaces.Dict) and isinstance(theirs, spaces.Dict):
                kept = spaces.Dict([(key, theirs[key]) for key in ours if key in theirs.spaces])
                if kept.spaces:
                    own = self._specs[source] = dataclasses.replace(own, observation_space=kept)
            for what, found, wanted in zip(
                ("observations", "actions"), _describe(own), _describe(spec), strict=True
            ):
                if found != wanted:
                    raise ConfigError(
                        f"The {what} in {source} are {found}, but this trainer's are {wanted}."
                    )

    def batches(self, rng: np.random.Generator | None = None) -> Iterator[EpisodeBatch]:
        """Every part once, in random order if there is an ``rng``."""
        n = len(self._parts)
        for index in range(n) if rng is None else rng.permutation(n):
            source, read = self._parts[index]
            if (batch := read(self._specs[source])) is not None:
                _check_values(source, batch)
                yield batch

    def minibatches(
        self,
        encode: Callable[[EpisodeBatch], Arrays],
        size: int,
        buffer_bytes: int,
        rng: np.random.Generator,
    ) -> Iterator[Arrays]:
        """Endless passes over the steps. Random parts fill a buffer, which is then shuffled."""
        while True:
            count = 0
            parts = map(encode, self.batches(rng))
            for steps, is_last in _buffers(parts, len(self._parts), buffer_bytes):
                count += 1
                yield from _shuffled(steps, size, rng)
                while is_last and count == 1:  # the buffer holds it all
                    yield from _shuffled(steps, size, rng)
                del steps
            if not count:
                raise ConfigError("The episodes under the config key 'input' have no steps.")

    def _open(self, source: Any) -> str | None:
        """Add a source's parts, and return its folder."""
        if hasattr(source, "iterate_episodes"):
            self._open_minari(source)
            return None
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(
                "The config key 'input' must be an episode store, a Minari dataset or a list of "
                f"them, not {reprlib.repr(source)}."
            )
        if (dataset := _find_minari(source)) is not None:
            self._open_minari(dataset)
            return str(Path(dataset.spec.data_path).absolute().parent)
        self._open_store(os.fspath(source))
        return str(Path(source).absolute())

    def _open_store(self, path: str) -> None:
        store = EpisodeStore(path)
        if store.manifest["settings"].get("filtered"):
            raise ConfigError(
                f"{path} holds filtered observations, which are not what an env gives. Record the "
                "teacher with 'mpsampler rollout', which stores the raw ones."
            )
        if store.n_batches:
            if not isinstance(store.batch(0), EpisodeBatch):
                raise ConfigError(f"{path} holds several agents, but only one can be cloned.")
            self._specs[path] = store.env_spec
            reads = (
                functools.partial(_read_file, store, index) for index in range(store.n_batches)
            )
            self._parts += [Part(path, read) for read in reads]

    def _open_minari(self, dataset: Any) -> None:
        name = f"the Minari dataset {dataset.id}"
        self._specs[name] = EnvSpec(dataset.observation_space, dataset.action_space)
        reads = (functools.partial(_read_episode, dataset, index) for index in range(len(dataset)))
        self._parts += [Part(name, read) for read in reads]


def _find_minari(source: str | os.PathLike[str]) -> Any:
    """The dataset with that folder, or with that id if no such folder exists. Else None."""
    path = Path(source)
    is_id = not path.exists() and isinstance(source, str) and _MINARI_ID.fullmatch(source)
    if not (is_id or (path / "data" / "metadata.json").is_file()):
        return None
    from mpsampler.integrations.minari import open_dataset  # an extra

    try:
        return open_dataset(str(source) if is_id else path)
    except FileNotFoundError:
        raise ConfigError(
            f"The config key 'input' has {source!r}, which is neither a folder nor a Minari "
            "dataset on this machine."
        ) from None


def _read_file(store: EpisodeStore, index: int, spec: EnvSpec) -> EpisodeBatch:
    batch: Any = store.batch(index)
    names = "observations", "last_observations"
    kept = {name: _keys_of(spec, getattr(batch, name)) for name in names}
    return assemble({**vars(batch), **kept, "env_spec": spec})


def _read_episode(dataset: Any, index: int, spec: EnvSpec) -> EpisodeBatch | None:
    """Each action, and the observation before it. None if there are no actions.

    Cloning needs no more, and published datasets may lack the last observation, or flag ends and
    give rewards in ways of their own.
    """
    episode = dataset[index]
    observations, n = _keys_of(spec, episode.observations), len(next(leaves(episode.actions)))
    if not n:
        return None
    damaged = f"Episode {episode.id} of {dataset.id} is damaged"
    if counts := {len(leaf) for leaf in leaves(observations)} - {n, n + 1}:
        raise ValueError(f"{damaged}: it has {min(counts)} observations for {n} actions.")
    steps = np.arange(n)
    path = {
        "observations": take(observations, np.append(steps, n - 1)),
        "actions": episode.actions,
        "rewards": np.zeros(n),
        "terminations": np.zeros(n, bool),
        "truncations": steps == n - 1,
        "episode_id": episode.id,
    }
    try:
        return EpisodeBatch.from_list(spec, [path])
    except ValueError as error:
        raise ValueError(f"{damaged}: {error}") from None


def _keys_of(spec: EnvSpec, observations: Any) -> Any:
    space = spec.observation_space
    return (
        {key: observations[key] for key in space.spaces}
        if isinstance(space, spaces.Dict)
        else observations
    )


def _buffers(parts: Iterator[Arrays], most: int, nbytes: int) -> Iterator[tuple[Arrays, bool]]:
    """Up to ``most`` parts, joined until they have ``nbytes``, and whether none can follow."""
    buffer: list[Arrays] = []
    held = 0
    for count, part in enumerate(parts, 1):
        buffer.append(part)
        held += sum(array.nbytes for array in part.values())
        if held >= nbytes:
            held = 0
            yield _emptied(buffer), count == most
    if buffer:
        yield _emptied(buffer), True


def _emptied(buffer: list[Arrays]) -> Arrays:
    steps = {name: np.concatenate([own[name] for own in buffer]) for name in buffer[0]}
    buffer.clear()
    return steps


def _shuffled(steps: Arrays, size: int, rng: np.random.Generator) -> Iterator[Arrays]:
    n = len(next(iter(steps.values())))
    for rows in np.array_split(rng.permutation(n), math.ceil(n / size)):
        yield take(steps, rows)


def _describe(spec: EnvSpec) -> tuple[str, str]:
    observations = Encoder(spec.observation_space, filtered=False).describe()
    return observations, ActionCoder(spec.action_space, scaled=True).describe()


def _check_values(source: str, batch: EpisodeBatch) -> None:
    """A space says nothing of what was really recorded."""
    spec = batch.env_spec
    for name, space in ("observations", spec.observation_space), ("actions", spec.action_space):
        for path, leaf in leaf_spaces(space):
            values = item_at(getattr(batch, name), path)
            if values.shape[1:] != leaf.shape:
                raise ValueError(
                    f"The {name} in {source} have shape {values.shape[1:]}, but their space has "
                    f"{leaf.shape}."
                )
            rows = values.reshape(len(values), -1)
            fits = np.isfinite(rows) if isinstance(leaf, spaces.Box) else _are_options(leaf, rows)
            if not fits.all():
                step = np.flatnonzero(~fits.all(axis=1))[0]
                episode = np.repeat(batch.episode_ids, batch.lengths)[step]
                raise ValueError(
                    f"The {name} in episode {episode} of {source} hold {rows[~fits][0]}, which is "
                    f"not a value of {leaf}."
                )


def _are_options(space: Any, rows: Array) -> Array:
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    indices = rows - np.ravel(getattr(space, "start", 0))
    return np.asarray((indices >= 0) & (indices < np.ravel(sizes)) & (indices % 1 == 0))
