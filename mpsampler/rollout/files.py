"""Writing files so that a reader sees all of one or none of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

__all__ = ["UNFINISHED", "PathLike", "check_writable", "replacing"]

PathLike = str | os.PathLike[str]

#: Ends the name of a file that is still being written.
UNFINISHED = ".unfinished"


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A sibling of ``path`` to write, which takes its place only if the block succeeds."""
    draft = _draft_of(path)
    try:
        yield draft
        if sync:  # or a power cut could keep the new name and lose the bytes behind it
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise


def check_writable(path: Path) -> None:
    """Make the folders above ``path``, and raise unless a file can be put there."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _draft_of(path).write_bytes(b"\0")
        finally:
            _draft_of(path).unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{UNFINISHED}")
