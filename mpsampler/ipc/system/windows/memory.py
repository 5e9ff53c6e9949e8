"""Shared memory. A handle is that of a named mapping, which ends with its last handle."""

import _winapi
import mmap
import os
import sys
import tempfile

from mpsampler.ipc.signals import raised_by_signal_handler

assert sys.platform == "win32"

_PAGING_FILE = _winapi.INVALID_HANDLE_VALUE

close = _winapi.CloseHandle


def create(key: int, size: int) -> int:
    """The handle of ``size`` new bytes. ``key`` is a number that no other block has."""
    try:
        return _winapi.CreateFileMapping(
            _PAGING_FILE, 0, _winapi.PAGE_READWRITE, *divmod(size, 1 << 32), _name(key)
        )
    except OSError as error:
        if raised_by_signal_handler(error):
            raise
        message = f"Cannot reserve {size:,} bytes of shared memory: {error.strerror}"
        raise OSError(error.errno, message) from None


def view(key: int, size: int, handle: int) -> mmap.mmap:
    """Python maps only by name. If no ``handle`` kept that name alive, it would map new zeros."""
    return mmap.mmap(-1, size, _name(key))


def create_file(size: int) -> tuple[int, mmap.mmap]:
    """A descriptor that can be written to, and a view of that file, which outlasts it."""
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        memory = mmap.mmap(file.fileno(), size)
        return os.dup(file.fileno()), memory


def _name(key: int) -> str:
    return f"mpsampler-{key:x}"
