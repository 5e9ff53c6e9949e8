"""Locks, durable writes and permissions."""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

assert sys.platform != "win32"


@contextlib.contextmanager
def lock(path: Path) -> Iterator[bool]:
    """Lock an existing file or folder until this process ends. False if someone else has."""
    import fcntl

    descriptor, is_ours = os.open(path, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        except OSError:
            pass  # some network file systems have no locks
        yield is_ours
    finally:
        os.close(descriptor)


def open_to_append(path: str) -> int:
    """A descriptor of a file that others may append to, rename or remove meanwhile."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the bytes in the drive's cache
            import fcntl

            with contextlib.suppress(OSError):  # not every file system has it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def replace(source: Path, target: Path) -> None:
    """Rename in one step, over a file or an empty folder."""
    source.replace(target)


def copy_permissions(source: Path, target: Path) -> None:
    """Open ``target`` to those who may use ``source``, and to nobody else."""
    old, new = source.stat(), target.stat()
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            with contextlib.suppress(PermissionError):
                os.chown(target, owner, group)
    with contextlib.suppress(PermissionError):  # some file systems have no permissions
        shutil.copystat(source, target)  # unlike chmod, this takes an access control list along
        os.utime(target)
        if target.stat().st_gid != old.st_gid:
            target.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


def is_exposed(status: os.stat_result) -> bool:
    """Whether a file's mode or owner lets other users at it."""
    return bool(status.st_mode & 0o077) or status.st_uid != os.geteuid()
