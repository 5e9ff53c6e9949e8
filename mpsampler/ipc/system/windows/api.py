"""The calls of the Windows API that the standard library lacks. Each raises if it fails."""

import _winapi
import ctypes
import subprocess
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

#: A handle that is closed when it is dropped.
Handle = subprocess.Handle  # type: ignore[attr-defined]

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)


def _checked(result: int | None, *_: object) -> int:
    if not result or result == _winapi.INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _declare(function: Any, result: type, *arguments: type) -> Callable[..., int]:
    function.restype, function.argtypes, function.errcheck = result, arguments, _checked
    return function  # type: ignore[no-any-return]


create_file = _declare(
    _kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
)
create_mutex = _declare(_kernel.CreateMutexW, HANDLE, LPVOID, BOOL, LPCWSTR)
create_job = _declare(_kernel.CreateJobObjectW, HANDLE, LPVOID, LPCWSTR)
assign_to_job = _declare(_kernel.AssignProcessToJobObject, BOOL, HANDLE, HANDLE)
terminate_job = _declare(_kernel.TerminateJobObject, BOOL, HANDLE, UINT)
set_job = _declare(_kernel.SetInformationJobObject, BOOL, HANDLE, DWORD, LPVOID, DWORD)
query_job = _declare(_kernel.QueryInformationJobObject, BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
get_security = _declare(_security.GetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
set_security = _declare(_security.SetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID)


class JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of a 64-bit process, of which only the flags are set."""

    KIND = 9
    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("others", ctypes.c_int64 * 15))


class JobAccounts(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    KIND = 1
    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", DWORD),
        ("started", DWORD),
        ("running", DWORD),
        ("killed", DWORD),
    )
