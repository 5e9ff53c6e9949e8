"""Locks, durable writes and permissions."""

import _winapi
import contextlib
import ctypes
import hashlib
import msvcrt
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from mpsampler.ipc.system.windows import api

assert sys.platform == "win32"

_ACCESS_LIST = 4  # DACL_SECURITY_INFORMATION
_MOST_SECURITY_BYTES = 128 << 10
_BUSY_SECONDS = 5.0
_ONLY_APPEND = 0x84  # FILE_APPEND_DATA and FILE_READ_ATTRIBUTES
_SHARE_ALL, _OPEN_ALWAYS = 7, 4


@contextlib.contextmanager
def lock(path: Path) -> Iterator[bool]:
    """Lock an existing file or folder until this process ends. False if someone else has.

    Windows cannot lock a folder, and its lock on a file keeps readers out too. So the lock is an
    object that is named after the path, which only this machine sees.
    """
    path.stat()
    name = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(path)))).hexdigest()
    with contextlib.ExitStack() as stack:
        try:
            mutex = api.create_mutex(None, False, rf"Global\mpsampler-{name}")
            is_ours = ctypes.get_last_error() != _winapi.ERROR_ALREADY_EXISTS
            stack.callback(_winapi.CloseHandle, mutex)
        except PermissionError:  # another user's
            is_ours = False
        yield is_ours


def open_to_append(path: str) -> int:
    """A descriptor of a file that others may append to, rename or remove meanwhile.

    ``open`` forbids the last two, and it seeks before each write, so writers overwrite each other.
    """
    handle = api.create_file(path, _ONLY_APPEND, _SHARE_ALL, None, _OPEN_ALWAYS, 0, None)
    return msvcrt.open_osfhandle(handle, os.O_APPEND | os.O_NOINHERIT)


def sync(path: Path) -> None:
    """Wait until a file is on the disk. A folder cannot be asked to."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def replace(source: Path, target: Path) -> None:
    """Rename in one step, over a file or an empty folder.

    That is refused while a reader or a virus scanner has either open, so it waits for them.
    """
    if target.is_dir():
        if not source.is_dir():
            raise IsADirectoryError(f"{target} is a folder.")
        target.rmdir()
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(0.01)
    os.replace(source, target)


def copy_permissions(source: Path, target: Path) -> None:
    """Open ``target`` to those who may use ``source``, and to nobody else."""
    rights, size = ctypes.create_string_buffer(_MOST_SECURITY_BYTES), ctypes.c_ulong()
    with contextlib.suppress(OSError):  # some file systems have no permissions
        api.get_security(str(source), _ACCESS_LIST, rights, len(rights), ctypes.byref(size))
        api.set_security(str(target), _ACCESS_LIST, rights)


def is_exposed(status: os.stat_result) -> bool:
    """A file has no mode here. What is in a user's profile is that user's alone."""
    return False
