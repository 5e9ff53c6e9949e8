"""Writing files so that a reader sees all of one or none of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

__all__ = ["UNFINISHED", "PathLike", "replacing"]

PathLike = str | os.PathLike[str]

#: Ends the name of a file that is still being written.
UNFINISHED = ".unfinished"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A sibling of ``path`` to write, which takes its place only if the block succeeds."""
    draft = path.with_name(f".{path.name}{UNFINISHED}")
    try:
        yield draft
        # Or a power cut could keep the new name and lose the bytes behind it.
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
