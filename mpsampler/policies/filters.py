"""Normalising observations with statistics that all workers share."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mpsampler.data.fields import DataError, Fields, to_numpy
from mpsampler.data.nest import Array, Nest
from mpsampler.data.spec import AnySpace

FORMAT_VERSION = 1

_BLOCK_BYTES = 1 << 18

#: The keys and indices that lead to one array of an observation.
Path = tuple[Hashable, ...]


class Moments(NamedTuple):
    """``squares`` is the sum of squared deviations from the mean."""

    n: int
    mean: Array
    squares: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        values = values.astype(np.float64)
        mean = values.mean(axis=0)
        values -= mean
        return cls(len(values), mean, np.square(values, out=values).sum(axis=0))

    def plus(self, other: "Moments") -> "Moments":
        """Chan's update, which stays exact when the mean is huge beside the spread."""
        n, shift = self.n + other.n, other.mean - self.mean
        squares = self.squares + other.squares + shift * shift * (self.n * other.n / n)
        return Moments(n, self.mean + shift * (other.n / n), squares)


Statistics = dict[Path, Moments]


class MeanStdFilter:
    """Turns each Box of an observation into ``(x - mean) / (std + epsilon)``.

    A filter never changes: a sampler replaces its own with a new one after each call. Until it
    has seen data, a filter changes no value. Workers always store its Boxes as floats: float64
    stays, and the rest become float32.

    If a call's observations would make the statistics NaN or infinite, the call raises an error
    and the filter stays as it was.

    Args:
        clip: Normalised values are limited to plus or minus this. None for no limit.
        epsilon: Keeps a constant observation from being divided by zero.
        keys: For Dict observations, the top-level keys to normalise. By default every Box is
            normalised, except one under the key "action_mask".
    """

    def __init__(
        self,
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        keys: Iterable[Hashable] | None = None,
    ) -> None:
        if not epsilon > 0 or not (clip is None or clip > 0):
            raise ValueError(f"epsilon and clip must be positive, not {epsilon!r} and {clip!r}.")
        if isinstance(keys, str):
            raise TypeError(f"keys must be a list of keys, such as [{keys!r}].")
        self._clip, self._epsilon = clip, epsilon
        self._keys = None if keys is None else tuple(keys)
        self._statistics: Statistics = {}

    @property
    def count(self) -> int:
        """The number of observations behind the statistics."""
        return next((moments.n for moments in self._statistics.values()), 0)

    @property
    def mean(self) -> Nest:
        """An array; for Dict and Tuple observations, a dict by key or index. 0.0 before data."""
        return _nested({path: m.mean.copy() for path, m in self._statistics.items()}, 0.0)

    @property
    def std(self) -> Nest:
        """Like ``mean``, for what ``numpy.std`` gives. 1.0 before data."""
        return _nested({path: _std(m) for path, m in self._statistics.items()}, 1.0)

    def __call__(self, observation: Nest) -> Nest:
        """Normalise a raw observation, or a batch of them, exactly as workers do."""
        return self._apply(observation, ())

    def _apply(self, value: Nest, path: Path) -> Nest:
        if moments := self._statistics.get(path):
            array, shape = np.asarray(to_numpy(value)), moments.mean.shape
            if array.shape[max(0, array.ndim - len(shape)) :] != shape:
                raise ValueError(f"{_name(path)} has shape {array.shape}, not {shape}.")
            return self._normalise(array, moments.mean, _std(moments), _output_dtype(array.dtype))
        wanted = {known[len(path)] for known in self._statistics if known[: len(path)] == path}
        if not wanted:
            return value
        # A Tuple space also contains lists and arrays.
        is_sequence = isinstance(value, tuple | list | np.ndarray)
        items = dict(enumerate(value)) if is_sequence else value
        if not isinstance(items, Mapping) or not wanted <= items.keys():
            raise ValueError(f"{_name(path)} must have the parts {sorted(wanted, key=str)}.")
        result = {key: self._apply(item, (*path, key)) for key, item in items.items()}
        return tuple(result.values()) if is_sequence else result

    def _normalise(
        self, array: Array, mean: Array, std: Array, dtype: np.dtype[np.generic]
    ) -> Array:
        with np.errstate(all="ignore"):  # idle rows hold anything
            result = (array - mean) / (std + self._epsilon)
            if self._clip is not None:
                result = np.minimum(np.maximum(result, -self._clip), self._clip)
            return np.asarray(result, dtype)

    def __repr__(self) -> str:
        return f"<MeanStdFilter of {self.count} observations>"

    def state_dict(self) -> dict[str, Any]:
        """``settings`` that JSON can hold, and ``arrays`` by name, to store without pickle."""
        settings = {
            "format_version": FORMAT_VERSION,
            "clip": self._clip,
            "epsilon": self._epsilon,
            "keys": None if self._keys is None else list(self._keys),
            "count": self.count,
            "paths": [list(path) for path in self._statistics],
        }
        arrays = {}
        for index, moments in enumerate(self._statistics.values()):
            arrays[f"mean_{index}"] = np.array(moments.mean)
            arrays[f"squares_{index}"] = np.array(moments.squares)
        return {"settings": settings, "arrays": arrays}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "MeanStdFilter":
        """The inverse of ``state_dict``."""
        result = cls()
        result.__setstate__(state)
        return result

    __getstate__ = state_dict

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        settings, arrays = state["settings"], state["arrays"]
        if (version := settings["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"This filter has format version {version}. Upgrade mpsampler.")
        self._clip, self._epsilon = settings["clip"], settings["epsilon"]
        self._keys = None if settings["keys"] is None else tuple(settings["keys"])
        self._statistics = {
            tuple(path): Moments(settings["count"], arrays[f"mean_{i}"], arrays[f"squares_{i}"])
            for i, path in enumerate(settings["paths"])
        }


def merged(old: MeanStdFilter, parts: Sequence[Statistics]) -> MeanStdFilter:
    """A filter that has also seen ``parts``.

    Raises:
        DataError: If its statistics would not be finite.
    """
    result = copy.copy(old)
    for part in parts:
        _add(result._statistics, part)
    return result


def emptied(old: MeanStdFilter) -> MeanStdFilter:
    return MeanStdFilter(clip=old._clip, epsilon=old._epsilon, keys=old._keys)


def check_replacement(old: MeanStdFilter, new: object) -> None:
    if not isinstance(new, MeanStdFilter):
        raise TypeError(f"An observation filter must be a MeanStdFilter, not {new!r}.")
    if new._keys != old._keys:
        raise ValueError(f"The new filter must have the sampler's keys={old._keys}.")


def filtered_space(observation_filter: MeanStdFilter, space: AnySpace) -> AnySpace:
    """The space of what the policy sees."""
    chosen = {path for path, _ in _chosen(observation_filter, space)}

    def convert(space: AnySpace, path: Path) -> AnySpace:
        if path in chosen:
            dtype: Any = _output_dtype(np.dtype(space.dtype))
            return spaces.Box(-np.inf, np.inf, space.shape, dtype)
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(k, convert(s, (*path, k))) for k, s in space.spaces.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([convert(s, (*path, i)) for i, s in enumerate(space.spaces)])
        return space

    return convert(space, ())


class FilterRun:
    """One worker's use of a filter for one call: frozen statistics out, new moments in."""

    def __init__(self, observation_filter: MeanStdFilter, space: AnySpace, fields: Fields) -> None:
        self._filter = observation_filter
        self._columns = {column: path for path, column in _chosen(observation_filter, space)}
        known = observation_filter._statistics
        shapes = {path: fields.flat[column].shape for column, path in self._columns.items()}
        if known and shapes != {path: moments.mean.shape for path, moments in known.items()}:
            raise DataError(
                "The observation filter's statistics are for observations of other shapes or "
                "keys. Assign a new filter to sampler.observation_filter."
            )
        self._frozen = {path: (moments.mean, _std(moments)) for path, moments in known.items()}
        self._waiting: dict[Path, list[Array]] = {path: [] for path in shapes}
        self._waiting_bytes = 0
        self._seen: Statistics = {}
        self._held: dict[int, list[list[Array]]] | None = None  # by row

    def apply(self, arrays: list[Array]) -> list[Array]:
        result = list(arrays)
        for column, path in self._columns.items():
            array, dtype = arrays[column], _output_dtype(arrays[column].dtype)
            if self._frozen:
                result[column] = self._filter._normalise(array, *self._frozen[path], dtype)
            else:
                result[column] = array.astype(dtype)
        return result

    def hold(self) -> None:
        """Keep what is noted for each row apart until ``statistics``, so that it can be dropped."""
        self._held = {}

    def drop(self, row: int) -> None:
        """After ``hold``, forget all that has been noted for this row."""
        assert self._held is not None
        self._held.pop(row, None)

    def note(self, arrays: list[Array], rows: list[int] | None = None) -> None:
        """Count these raw observations, which must not change afterwards."""
        if self._held is not None:
            for row in range(len(arrays[0])) if rows is None else rows:
                self._held.setdefault(row, []).append([array[[row]] for array in arrays])
            return
        for column, path in self._columns.items():
            array = arrays[column] if rows is None else arrays[column][rows]
            self._waiting[path].append(array)
            self._waiting_bytes += array.nbytes + 256
        if self._waiting_bytes > _BLOCK_BYTES:
            self.statistics()

    def statistics(self) -> Statistics:
        """The moments of all that has been noted."""
        held, self._held = self._held or {}, None
        for row in sorted(held):
            for observation in held[row]:
                self.note(observation)
        for path, arrays in self._waiting.items():
            if sum(map(len, arrays)):
                with np.errstate(all="ignore"):
                    _add(self._seen, {path: Moments.of(np.concatenate(arrays))})
            arrays.clear()
        self._waiting_bytes = 0
        return self._seen


def _add(statistics: Statistics, more: Statistics) -> None:
    for path, moments in more.items():
        with np.errstate(all="ignore"):
            total = statistics[path].plus(moments) if path in statistics else moments
        if not (np.isfinite(total.mean).all() and np.isfinite(total.squares).all()):
            raise DataError(
                f"{_name(path)} would make the filter's statistics NaN or infinite, so they were "
                "left as they were. check_finite=True finds the step."
            )
        statistics[path] = total


def _name(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _chosen(observation_filter: MeanStdFilter, space: AnySpace) -> list[tuple[Path, int]]:
    """The path and the column of each array that the filter normalises."""
    keys = observation_filter._keys
    boxes = [(p, i) for i, (p, s) in enumerate(_leaves(space, ())) if isinstance(s, spaces.Box)]
    if keys is None:
        chosen = [(path, column) for path, column in boxes if "action_mask" not in path]
    else:
        chosen = [(path, column) for path, column in boxes if path and path[0] in keys]
    missing = [key for key in keys or () if all(path[0] != key for path, _ in chosen)]
    if missing or not chosen:
        where = f" under the keys {missing}" if missing else ""
        raise DataError(f"The observation filter finds no Box to normalise{where} in {space}.")
    return chosen


def _leaves(space: AnySpace, path: Path) -> Iterator[tuple[Path, AnySpace]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, item in items:
            yield from _leaves(item, (*path, key))
    else:
        yield path, space


def _output_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _std(moments: Moments) -> Array:
    return np.asarray(np.sqrt(moments.squares / moments.n))


def _nested(values: dict[Path, Array], default: float) -> Nest:
    if not values or () in values:
        return values.get((), default)
    result: dict[Any, Any] = {}
    for path, value in values.items():
        branch = result
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = value
    return result
