"""What a run leaves beside its checkpoints: a CSV of results, TensorBoard events and a curve."""

import contextlib
import csv
import itertools
import math
import numbers
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpsampler.store.files import replacing

RESULTS, CURVE = "progress.csv", "curve.png"

_ITERATION, _STEPS = "training_iteration", "timesteps_total"
_INSTALL = 'In a checkout of mpsampler, run: pip install ".[train]"'


class Reports:
    """Adds results to a folder. Rows after ``iteration`` are dropped.

    Args:
        keep_dropped: Whether the file is first copied, as their checkpoints still exist.

    Attributes:
        notes: What will not be written, and why.
    """

    def __init__(
        self, folder: Path, iteration: int, timesteps: int, *, keep_dropped: bool = False
    ) -> None:
        self._path = folder / RESULTS
        self._columns: list[str] = [_ITERATION]
        self.notes: list[str] = []
        rows: list[dict[str, str]] = []
        if self._path.exists():
            self._columns, rows = self._read()
        kept = [row for row in rows if int(row[_ITERATION]) <= iteration]
        if keep_dropped and len(kept) < len(rows):
            names = (folder / f"progress_replaced_{n}.csv" for n in itertools.count(1))
            shutil.copy(self._path, next(name for name in names if not name.exists()))
        self._rewrite(kept)
        self._events: _Events | None = None
        try:
            self._events = _Events(folder, timesteps + 1)
        except ImportError:
            self.notes.append(f"No TensorBoard events without tensorboardX. {_INSTALL}")

    def add(self, result: Mapping[str, Any]) -> None:
        row = dict(_numbers(result, ""))
        if new := [name for name in row if name not in self._columns]:
            rows = self._read()[1]
            self._columns += new
            self._rewrite(rows)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        if self._events is not None:
            self._events.add(row, row[_STEPS])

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
        try:
            with replacing(self._path.with_name(CURVE), sync=False) as draft:
                figure.savefig(draft, format="png")
        except OSError as error:  # the checkpoint is saved, and its path is still to be printed
            self.notes.append(f"No {CURVE}: {error.strerror}.")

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
        with replacing(self._path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)


class _Events:
    """A TensorBoard file. ``SummaryWriter`` would wait for ever once a write in its thread fails.

    Args:
        first_step: TensorBoard forgets what earlier files have from this step on.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX import event_file_writer
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        # An absolute path, since the writer takes a name such as "s3:x" for a remote store.
        prefix = str(folder.absolute() / "events")
        self._writer = event_file_writer.EventsWriter(prefix, f".{time.time_ns()}")
        start = SessionLog(status=SessionLog.START)
        self._writer.write_event(Event(wall_time=time.time(), step=first_step, session_log=start))

    def add(self, values: Mapping[str, float], step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        for name, value in values.items():
            event = Event(wall_time=time.time(), step=int(step), summary=scalar(name, value))
            self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # add has flushed, and has raised this already
            self._writer.close()


def _numbers(result: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The numbers of a nested result, by names joined with slashes. NaN is left out."""
    for key, value in result.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, numbers.Real) and not math.isnan(value):
            # A spreadsheet would run such a heading as a formula.
            yield "'" * name.startswith(tuple("=+-@\t\r")) + name, value
