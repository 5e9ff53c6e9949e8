"""Writing files so that a reader sees all of one or none of it, and locking them."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from mpsampler.ipc.system import files

__all__ = [
    "UNFINISHED",
    "PathLike",
    "check_writable",
    "copy_permissions",
    "draft_of",
    "locked",
    "remove_drafts",
    "rename",
    "replacing",
]

PathLike = str | os.PathLike[str]

#: Ends the name of a file or folder that is still being written.
UNFINISHED = ".unfinished"

copy_permissions = files.copy_permissions
rename = files.replace


@contextlib.contextmanager
def replacing(
    path: Path, *, sync: bool = True, unique: bool = False, like: Path | None = None
) -> Iterator[Path]:
    """A sibling of ``path`` to create, which takes its place only if the block succeeds.

    The draft may be a file or a folder. A folder does not replace one that holds anything.
    A file keeps the permissions of the one that it replaces.

    Args:
        sync: Wait for the disk, or a power cut could keep the new name and lose its bytes.
        unique: Give the draft a name of its own, for a path that others may write at once.
        like: A file whose permissions a new one takes.
    """
    draft = draft_of(path.with_name(f"{path.name}.{secrets.token_hex(6)}") if unique else path)
    _remove(draft)
    model = next((file for file in (path, like) if file and file.is_file()), None)
    try:
        if model:
            draft.touch(0o600)  # whoever opened it now could still read it later
        yield draft
        if sync:
            for written in (*draft.rglob("*"), draft):
                files.sync(written)
        if model:
            copy_permissions(model, draft)
        rename(draft, path)
    except BaseException as error:
        _remove(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    if sync:
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            files.sync(path.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{UNFINISHED}")


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers left in ``folder``. The caller must have locked it."""
    for draft in folder.glob(f".*{UNFINISHED}"):
        _remove(draft)


def check_writable(path: Path) -> None:
    """Make the folders above ``path``, and raise unless a file can be put there."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft_of(path).write_bytes(b"\0")
        finally:
            draft_of(path).unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Keep other writers from an existing file or folder. The lock ends with the process.

    Raises:
        ValueError: With the message ``busy``, if another writer has the lock.
    """
    with files.lock(path) as is_ours:
        if not is_ours:
            raise ValueError(busy)
        yield


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
