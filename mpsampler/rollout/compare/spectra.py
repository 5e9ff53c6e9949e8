"""The spectra of signals, and their dominant period. Rows are steps, and columns are signals."""

import math
from typing import Any

import numpy as np

from mpsampler.data.nest import Array

NORMALIZATIONS = ("std", "range", "none")
#: Each way of padding, and what numpy calls it.
PADDINGS: dict[str, Any] = {"mean": "mean", "zeros": "constant", "last": "edge", "repeat": "wrap"}

_OVERSAMPLING = 4  # so that a parabola through three bins finds a peak's true place
_FEWEST_CYCLES = 3  # a random walk often seems to swing once or twice
_LEAST_CONTRAST = 0.5  # of a possible 2
_NOISE_CONTRAST = 6.0  # white noise stays under this, divided by the root of its steps
_ROUNDING = 1e-6  # a change this small, relative to the value, may be float32's alone


def magnitudes(values: Array, length: int, normalize: str, padding: str) -> Array:
    """The FFT magnitudes of at most ``length`` rows, with shape ``(columns, length // 2 + 1)``.

    Bin 0 is the size of the mean. A sine that fills ``length`` steps peaks at its amplitude.
    Padding with the mean adds no motion, so the rows are then scaled up to the power that they
    would have at full length.
    """
    values = _normalized(values, normalize)
    if padding != "mean":
        values = np.pad(values, [(0, length - len(values)), (0, 0)], PADDINGS[padding])
    mean = values.mean(axis=0)
    result = np.abs(np.fft.rfft(values - mean, length, axis=0))
    result /= math.sqrt(len(values) * length)
    result[1 : (length + 1) // 2] *= 2  # these bins also stand for their negative frequencies
    result[0] = np.abs(mean)
    return result.T


def _normalized(values: Array, normalize: str) -> Array:
    if normalize == "none":
        return values
    if normalize == "range":
        return _scaled(values - values.min(axis=0), np.ptp(values, axis=0), values)
    return _scaled(values - values.mean(axis=0), values.std(axis=0), values)


def _scaled(changes: Array, scale: Array, values: Array) -> Array:
    """``changes / scale``, but zero where that would only magnify the rounding of ``values``."""
    moves = np.ptp(changes, axis=0) > _ROUNDING * np.abs(values).max(axis=0)
    result: Array = np.divide(changes, scale, out=np.zeros_like(changes), where=moves)
    return result


class PowerSpectrum:
    """Adds up the power of episodes, without their drift and whatever their units."""

    def __init__(self, columns: int, length: int) -> None:
        self._size = length * _OVERSAMPLING
        self._power = np.zeros((self._size // 2 + 1, columns))
        self._steps = self._squared_steps = 0

    def add(self, values: Array) -> None:
        n = len(values)
        if n < 2 * _FEWEST_CYCLES:
            return
        time = np.arange(n) - (n - 1) / 2
        swings = values - values.mean(axis=0)
        swings -= np.outer(time, time @ swings / (time @ time))
        swings = _scaled(swings, swings.std(axis=0), values)
        power = np.abs(np.fft.rfft(swings, self._size, axis=0)) ** 2
        self._power += power
        self._steps += n
        self._squared_steps += n * n

    def power(self) -> Array:
        """The summed power of the columns that repeat themselves, in the band that can be judged.

        Every spectrum has a highest point, so a peak alone proves nothing. A column counts if it
        is more like itself one period later than half a period later.
        """
        if not self._steps:
            return np.zeros(len(self._power))
        typical_steps = self._squared_steps / self._steps
        slowest = math.floor(_FEWEST_CYCLES * self._size / typical_steps)
        peaks = _peaks(self._power)
        peaks[:slowest] = 0
        bins = peaks.argmax(axis=0)
        turns = np.arange(len(peaks))[:, None] / np.maximum(bins, 1)
        contrast = (self._power * (np.cos(2 * np.pi * turns) - np.cos(np.pi * turns))).sum(axis=0)
        least = max(_LEAST_CONTRAST, _NOISE_CONTRAST / math.sqrt(self._steps))
        repeats = (bins > 0) & (contrast > least * self._power.sum(axis=0))
        result: Array = self._power[:, repeats].sum(axis=1)
        result[: slowest - 1] = 0
        return result


def dominant_period(spectra: list[PowerSpectrum]) -> float | None:
    """The period, in steps, of the strongest repeating motion; None if nothing repeats."""
    power = np.sum([spectrum.power() for spectrum in spectra], axis=0)
    peaks = _peaks(power)
    if not peaks.any():
        return None
    top, last = int(peaks.argmax()), len(power) - 1
    if top == last:
        return 2.0
    before, at, after = power[top - 1 : top + 2]
    return float(2 * last / (top + (before - after) / (2 * (before - 2 * at + after))))


def _peaks(power: Array) -> Array:
    """``power`` at its local maxima, and zero elsewhere. A band's cut edge is no maximum."""
    before = np.concatenate([power[:1], power[:-1]])
    after = np.concatenate([power[1:], power[-2:-1]])
    peaks = np.where((power > before) & (power >= after) & (before > 0), power, 0.0)
    peaks[-1] /= 4  # an alternating signal has all its amplitude in one bin, not in two
    return peaks
