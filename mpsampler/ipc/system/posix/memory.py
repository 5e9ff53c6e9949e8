"""Shared memory. A handle is the descriptor of a file that no path leads to."""

import ctypes
import errno
import functools
import importlib
import mmap
import os
import sys
import tempfile
from collections.abc import Callable

from mpsampler.ipc.signals import ignoring, raised_by_signal_handler
from mpsampler.ipc.system import host

assert sys.platform != "win32"

_READ_AND_WRITE, _SHARED_AND_FIXED = 0x3, 0x11  # on Linux, macOS and the BSDs

close = os.close


def create(key: int, size: int) -> int:
    """The handle of ``size`` new bytes. ``key`` is a number that no other block has."""
    if (fd := _memfd()) is not None:
        return _grow(fd, size)
    with ignoring(OSError):  # missing, or as small as Docker's
        return _grow(_shm(key), size)
    return _grow(_unlinked(), size)


def view(key: int, size: int, handle: int) -> mmap.mmap:
    """Map a block without holding a descriptor, of which a process has few.

    ``mmap.mmap(fd)`` keeps a duplicate, so the file is laid over an anonymous mapping instead.
    """
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    mapped = _system_mmap()(*place, _READ_AND_WRITE, _SHARED_AND_FIXED, handle, ctypes.c_long(0))
    if mapped != address:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map {size:,} bytes of shared memory: {os.strerror(code)}")
    return memory


def create_file(size: int) -> tuple[int, mmap.mmap]:
    """A descriptor that can be written to, and a view of that file, which outlasts it."""
    fd = _memfd()
    fd = _grow(_unlinked() if fd is None else fd, size)
    try:
        return fd, view(0, size, fd)
    except BaseException:
        os.close(fd)
        raise


@functools.cache
def _system_mmap() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    return function


def _memfd() -> int | None:
    if host.LINUX and hasattr(os, "memfd_create"):  # which some builds of Python lack
        try:
            return os.memfd_create("mpsampler")
        except OSError as error:
            # An old kernel, or a sandbox.
            if error.errno not in (errno.ENOSYS, errno.EPERM) or raised_by_signal_handler(error):
                raise
    return None


def _shm(key: int) -> int:
    """Through multiprocessing's binding, since ctypes cannot call shm_open on Apple's Arm."""
    shm, name = importlib.import_module("_posixshmem"), f"/mpsampler-{key:x}"  # 31 letters at most
    try:
        return int(shm.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
    finally:
        with ignoring(FileNotFoundError):
            shm.shm_unlink(name)


def _unlinked() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _grow(fd: int, size: int) -> int:
    try:
        if host.LINUX and hasattr(os, "posix_fallocate"):
            # Without the pages reserved, a full tmpfs would kill the writer with SIGBUS.
            os.posix_fallocate(fd, 0, size)
        else:
            os.ftruncate(fd, size)
    except BaseException as error:
        os.close(fd)
        if not isinstance(error, OSError) or raised_by_signal_handler(error):
            raise
        message = f"Cannot reserve {size:,} bytes of shared memory: {error.strerror}"
        raise OSError(error.errno, message) from None
    return fd
