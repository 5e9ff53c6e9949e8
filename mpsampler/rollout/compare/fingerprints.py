"""What an agent's episodes look like in frequency, and which agents look alike."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array
from mpsampler.rollout.compare.signals import signals_of
from mpsampler.rollout.compare.spectra import PowerSpectrum, dominant_period, magnitudes


class Fingerprint(NamedTuple):
    """``magnitudes`` has a row for each of ``dimensions``, and a column for each frequency."""

    dimensions: tuple[str, ...]
    magnitudes: Array
    period: float | None
    left_out: tuple[str, ...]


class FingerprintSum:
    """Takes one episode at a time, so that memory does not grow with their number."""

    def __init__(self, length: int, normalize: str, padding: str = "mean") -> None:
        self._length = length
        self._normalize = normalize
        self._padding = padding
        self._sums: dict[tuple[str, ...], Array] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._powers: dict[tuple[str, ...], PowerSpectrum] = {}
        self._left_out: set[str] = set()

    def add(self, episode: AnyBatch) -> None:
        """In a multi-agent episode, each policy's dimensions are averaged over its players."""
        parts = {None: episode} if isinstance(episode, EpisodeBatch) else episode
        for policy_id, part in parts.items():
            for entry in part.split():
                for kind in "action", "observation":
                    self._add(entry, kind, "" if part is episode else f"{policy_id}: ")

    def _add(self, entry: EpisodeBatch, kind: str, prefix: str) -> None:
        names, values, left_out = signals_of(entry, kind, self._length, prefix)
        self._left_out.update(left_out)
        if not names:
            return
        spectra = magnitudes(values, self._length, self._normalize, self._padding)
        self._sums[names] = self._sums.get(names, 0.0) + spectra
        self._counts[names] += 1
        if kind == "observation":
            if names not in self._powers:
                self._powers[names] = PowerSpectrum(len(names), self._length)
            self._powers[names].add(values)

    def result(self) -> Fingerprint:
        groups = sorted(self._sums)
        means = [self._sums[names] / self._counts[names] for names in groups]
        return Fingerprint(
            tuple(name for names in groups for name in names),
            np.concatenate([np.empty((0, self._length // 2 + 1)), *means]),
            dominant_period(list(self._powers.values())) if self._powers else None,
            tuple(sorted(self._left_out)),
        )


class SimilarityMap(NamedTuple):
    """Agents with the same dimensions. Only their fingerprints can be compared.

    Attributes:
        distances: Between each two: the root of the squared differences, summed over frequencies
            and averaged over dimensions.
        places: Each agent's place on the plane that keeps those distances best.
        shown: The share of the squared distances that the plane keeps.
    """

    names: list[str]
    distances: Array
    places: Array
    shown: float

    def nearest(self, name: str) -> tuple[str, float] | None:
        row = zip(self.names, self.distances[self.names.index(name)].tolist(), strict=True)
        return min((pair for pair in row if pair[0] != name), key=lambda p: p[1], default=None)


def similarity_maps(fingerprints: Mapping[str, Fingerprint]) -> list[SimilarityMap]:
    members: dict[tuple[str, ...], list[str]] = {}
    for name, fingerprint in fingerprints.items():
        if fingerprint.dimensions:
            members.setdefault(fingerprint.dimensions, []).append(name)
    return [
        _similarity_map(names, np.stack([fingerprints[name].magnitudes for name in names]))
        for names in members.values()
    ]


def _similarity_map(names: list[str], spectra: Array) -> SimilarityMap:
    points = spectra.reshape(len(names), -1) / np.sqrt(spectra.shape[1])
    distances = np.stack([np.linalg.norm(points - point, axis=1) for point in points])
    points = points - points[0]  # so that equal agents are exactly, not nearly, at one place
    axes, sizes, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    places = np.zeros((len(names), 2))
    for index, column in enumerate((axes * sizes).T[:2]):
        # The sign of a singular vector is arbitrary, and would flip the map between machines.
        places[:, index] = column * np.sign(column[np.abs(column).argmax()])
    total = float(sizes @ sizes)
    return SimilarityMap(
        names, distances, places, float(sizes[:2] @ sizes[:2]) / total if total else 1.0
    )
