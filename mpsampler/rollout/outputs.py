"""Where a rollout's episodes go: a store or one of RLlib's files, videos, and the progress file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mpsampler.rollout.episodes import Budget
from mpsampler.rollout.rllib_files import PickleWriter, ShelfWriter
from mpsampler.rollout.summary import RolloutStats
from mpsampler.samplers.progress import Progress
from mpsampler.store import StoreWriter
from mpsampler.store.files import discard, replacing

__all__ = ["RolloutProgress", "Writer", "open_writer"]

Writer = StoreWriter | PickleWriter | ShelfWriter


@contextlib.contextmanager
def open_writer(
    path: Path, layout: str, *, resume: bool, overwrite: bool, save_info: bool, allow_pickle: bool
) -> Iterator[Writer]:
    """``layout`` is "store", "pickle" or "shelf"."""
    if layout == "store":
        store = StoreWriter(path, resume=resume, overwrite=overwrite, allow_pickle=allow_pickle)
        with store:
            yield store
        return
    kind = ShelfWriter if layout == "shelf" else PickleWriter
    writer = kind(path, overwrite=overwrite, save_info=save_info)
    with contextlib.closing(writer):
        yield writer


class RolloutProgress:
    """The bar, and the file ``__progress_<name>`` beside ``out`` that ``rllib rollout`` kept."""

    def __init__(self, budget: Budget, out: Path | None, show: bool) -> None:
        self._budget, self._total = budget, budget.episodes or budget.steps or None
        self._unit = "steps" if budget.episodes is None else "episodes"
        self._file = out and out.with_name(f"__progress_{out.name}")
        self._bar = Progress(show, self._total, self._unit.title())

    def show(self, stats: RolloutStats) -> None:
        done = self._budget.used(stats.count, stats.steps)
        self._bar.show(done)
        if self._file:
            total = f" / {self._total}" if self._total else ""
            with replacing(self._file, sync=False, or_beside=True) as draft:
                draft.write_text(f"{done}{total} {self._unit} completed\n")

    def close(self) -> None:
        self._bar.close()
        if self._file:
            discard(self._file)
