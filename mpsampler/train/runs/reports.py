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

from mpsampler.store.files import catch_up, newest, replacing

RESULTS, CURVE = "progress.csv", "curve.png"

_ITERATION, _STEPS = "training_iteration", "timesteps_total"
_INSTALL = 'In a checkout of mpsampler, run: pip install ".[train]"'


class Reports:
    """Adds results to a folder. Rows after ``iteration`` are dropped.

    It keeps every row, so nothing depends on a file that a spreadsheet may lock or save over.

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
        if (latest := newest(self._path)).exists():
            self._columns, rows = _read(latest)
        self._rows = [self._cells(row) for row in rows if int(row[_ITERATION]) <= iteration]
        if keep_dropped and len(self._rows) < len(rows):
            names = (folder / f"progress_replaced_{n}.csv" for n in itertools.count(1))
            shutil.copy(latest, next(name for name in names if not name.exists()))
        self._size = 0  # of the file, as it was left
        self._rewrite()
        self._events: _Events | None = None
        try:
            self._events = _Events(folder, timesteps + 1)
        except ImportError:
            self.notes.append(f"No TensorBoard events without tensorboardX. {_INSTALL}")

    def add(self, result: Mapping[str, Any]) -> None:
        row = dict(_numbers(result, ""))
        new = [name for name in row if name not in self._columns]
        self._columns += new
        self._rows.append(self._cells(row))
        if new or not self._append():
            self._rewrite()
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
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        for label, prefix in ("Training", ""), ("Evaluation", "evaluation/"):
            column = f"{prefix}episode_reward_mean"
            rows = (dict(zip(self._columns, cells, strict=False)) for cells in self._rows)
            shown = (row for row in rows if row.get(column, "") != "")
            if points := [(float(row[_STEPS]), float(row[column])) for row in shown]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
                axes.legend()
        axes.set(xlabel="Steps", ylabel="Mean episode reward")
        axes.set_title(title, parse_math=False)
        try:
            with replacing(self._path.with_name(CURVE), sync=False, or_beside=True) as draft:
                figure.savefig(draft, format="png")
        except OSError as error:  # the checkpoint is saved, and its path is still to be printed
            self.notes.append(f"No {CURVE}: {error.strerror}.")

    def _cells(self, row: Mapping[str, Any]) -> list[Any]:
        return [row.get(name, "") for name in self._columns]

    def _append(self) -> bool:
        """Add the last row to the file. False if that is refused, or is not as it was left."""
        latest = newest(self._path)
        try:
            if latest.stat().st_size != self._size:
                return False
            with latest.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerow(self._rows[-1])
            self._size = latest.stat().st_size
        except (PermissionError, FileNotFoundError):
            return False
        catch_up(self._path)
        return True

    def _rewrite(self) -> None:
        with replacing(self._path, or_beside=True) as draft:
            with draft.open("w", newline="", encoding="utf-8") as file:
                writer, width = csv.writer(file), len(self._columns)
                writer.writerow(self._columns)
                writer.writerows(row + [""] * (width - len(row)) for row in self._rows)
            self._size = draft.stat().st_size


def _read(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            # A kill can leave the last row short.
            rows = [row for row in reader if None not in row.values()]
            columns = list(reader.fieldnames or [_ITERATION])
        if all(row.get(_ITERATION, "").isdecimal() and None not in row for row in rows):
            return columns, rows
    except (UnicodeDecodeError, csv.Error):
        pass
    raise ValueError(f"{path} is no longer as training wrote it. Move it away.")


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
