"""Writing files so that a reader sees all of one or none of it, and locking them."""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from mpsampler.ipc.system import files

__all__ = [
    "UNFINISHED",
    "PathLike",
    "catch_up",
    "check_writable",
    "copy_permissions",
    "discard",
    "draft_of",
    "locked",
    "newest",
    "remove_drafts",
    "rename",
    "replacing",
]

PathLike = str | os.PathLike[str]

#: Ends the name of a file or folder that is still being written.
UNFINISHED = ".unfinished"

_log = logging.getLogger("mpsampler")

copy_permissions = files.copy_permissions
rename = files.replace


@contextlib.contextmanager
def replacing(
    path: Path,
    *,
    sync: bool = True,
    unique: bool = False,
    like: Path | None = None,
    or_beside: bool = False,
) -> Iterator[Path]:
    """A sibling of ``path`` to create, which takes its place only if the block succeeds.

    The draft may be a file or a folder. A folder does not replace one that holds anything.
    A file keeps the permissions of the one that it replaces.

    Args:
        sync: Wait for the disk, or a power cut could keep the new name and lose its bytes.
        unique: Give the draft a name of its own, for a path that others may write at once.
        like: A file whose permissions a new one takes.
        or_beside: For a file that people open. Windows refuses to replace it meanwhile, so the
            draft then becomes a stand-in, such as ``a.newer-1.csv``, until a later write can.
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
        _rename_or_stand_in(draft, path) if or_beside else rename(draft, path)
    except BaseException as error:
        _remove(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    if sync:
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            files.sync(path.parent)


def newest(path: Path) -> Path:
    """The latest stand-in of ``path``, or else itself."""
    return [path, *_stand_ins(path).values()][-1]


def catch_up(path: Path) -> None:
    """Give the latest stand-in the name ``path``, if no program has any version open."""
    if stand_ins := list(_stand_ins(path).values()):
        with contextlib.suppress(PermissionError):
            for older in stand_ins[:-1]:  # first, or one would pass for the latest
                older.unlink()
            stand_ins[-1].replace(path)


def discard(path: Path) -> None:
    """Remove a file and its stand-ins, except those that a program has open."""
    for version in path, *_stand_ins(path).values():
        with contextlib.suppress(PermissionError, FileNotFoundError):
            version.unlink()


def _rename_or_stand_in(draft: Path, path: Path) -> None:
    try:
        rename(draft, refused := newest(path))
    except PermissionError:
        number = max(_stand_ins(path), default=0) + 1
        rename(draft, stand_in := path.with_stem(f"{path.stem}.newer-{number}"))
        _log.warning(
            "%s cannot be replaced, perhaps because a program has it open. Its new version is %s.",
            refused,
            stand_in.name,
        )
    catch_up(path)


def _stand_ins(path: Path) -> dict[int, Path]:
    """By number, the latest last."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.newer-(\d+){re.escape(path.suffix)}")
    matches = filter(None, map(pattern.fullmatch, os.listdir(path.parent)))
    return dict(sorted((int(match[1]), path.with_name(match[0])) for match in matches))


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
