"""The learning curve that training left beside a checkpoint."""

import csv
import math
from pathlib import Path

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.train.runs.reports import RESULTS
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.saved import describe_checkpoint

_COLUMNS = "timesteps_total", "episode_reward_mean"


def learning_curve(source: str | Path) -> Array | None:
    """Rows of env steps and mean training return, up to the checkpoint; None if there are none."""
    checkpoint = checkpoints.find(source) if isinstance(source, Path) else None
    if checkpoint is None:
        return None
    last, points = describe_checkpoint(checkpoint)["timesteps_total"], []
    try:
        path = checkpoint.resolve().parent / RESULTS
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(file):
                steps, reward = map(_number, map(row.get, _COLUMNS))
                # A run that is still training may have written only part of its last row.
                if steps <= last and math.isfinite(steps + reward) and None not in row.values():
                    points.append((steps, reward))
    except (OSError, csv.Error):
        return None
    return np.array(points) if points else None


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan
