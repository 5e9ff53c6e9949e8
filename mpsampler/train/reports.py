"""What a run leaves beside its checkpoints: a CSV of results, TensorBoard events and a curve."""

import csv
import importlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

RESULTS, CURVE = "progress.csv", "curve.png"

_ITERATION, _STEPS = "training_iteration", "timesteps_total"
_INSTALL = 'In a checkout of mpsampler, run: pip install ".[train]"'


class Reports:
    """Adds results to a folder. Rows after ``iteration``, whose weights were lost, are dropped.

    Attributes:
        notes: What will not be written, and why.
    """

    def __init__(self, folder: Path, iteration: int, timesteps: int) -> None:
        self._path = folder / RESULTS
        self._columns: list[str] = [_ITERATION]
        self.notes: list[str] = []
        rows: list[dict[str, str]] = []
        if self._path.exists():
            self._columns, rows = self._read()
        self._rewrite([row for row in rows if int(row[_ITERATION]) <= iteration])
        self._events: Any = None
        try:
            tensorboard = importlib.import_module("tensorboardX")
        except ImportError:
            self.notes.append(f"No TensorBoard events without tensorboardX. {_INSTALL}")
        else:
            # An absolute path, since the writer takes a name such as "s3:x" for a remote store.
            where = str(folder.absolute())
            self._events = tensorboard.SummaryWriter(where, purge_step=timesteps + 1, flush_secs=10)

    def add(self, result: Mapping[str, Any]) -> None:
        row = dict(_numbers(result, ""))
        if new := [name for name in row if name not in self._columns]:
            rows = self._read()[1]
            self._columns += new
            self._rewrite(rows)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        if self._events is not None:
            for name, value in row.items():
                self._events.add_scalar(name, value, row[_STEPS])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def draw(self, title: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            self.notes.append(f"No {CURVE} without matplotlib. {_INSTALL}")
            return
        figure, rows = Figure(layout="constrained"), self._read()[1]
        axes = figure.subplots()
        for label, prefix in ("Training", ""), ("Evaluation", "evaluation/"):
            column = f"{prefix}episode_reward_mean"
            if points := [(float(r[_STEPS]), float(r[column])) for r in rows if r.get(column)]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
                axes.legend()
        axes.set(xlabel="Steps", ylabel="Mean episode reward")
        axes.set_title(title, parse_math=False)
        figure.savefig(self._path.with_name(CURVE))

    def _read(self) -> tuple[list[str], list[dict[str, str]]]:
        try:
            with self._path.open(newline="", encoding="utf-8-sig") as file:
                reader = csv.DictReader(file)
                # A kill can leave the last row short.
                rows = [row for row in reader if None not in row.values()]
                columns = list(reader.fieldnames or [_ITERATION])
            if all(row.get(_ITERATION, "").isdecimal() and None not in row for row in rows):
                return columns, rows
        except (UnicodeDecodeError, csv.Error):
            pass
        raise ValueError(f"{self._path} is no longer as training wrote it. Move it away.")

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        partial = self._path.with_name(f".partial_{RESULTS}")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        os.replace(partial, self._path)


def _numbers(result: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The numbers of a nested result, by names joined with slashes. NaN is left out."""
    for key, value in result.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, numbers.Real) and not math.isnan(value):
            # A spreadsheet would run such a heading as a formula.
            yield "'" * name.startswith(tuple("=+-@\t\r")) + name, value
