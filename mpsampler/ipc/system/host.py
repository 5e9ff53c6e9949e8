"""What this system and its processor can be relied on for."""

import contextlib
import os
import platform
import sys
import sysconfig
from collections.abc import Callable

#: With ``MPSAMPLER_PORTABLE=1``, Linux takes the branches of macOS on Arm, so that they are tested.
_PORTABLE = os.environ.get("MPSAMPLER_PORTABLE") == "1"

#: Whether there are memfd, epoll, ``/proc``, affinity and subreapers.
LINUX = sys.platform == "linux" and not _PORTABLE

#: Whether a process can go on after a fork. On macOS, numpy alone loads libraries that cannot.
FORKS = LINUX

#: The quickest of multiprocessing's start methods that is safe here.
START_METHOD = "fork" if FORKS else "spawn"

# The system and its processor, such as "linux-x86_64", "darwin-arm64" or "win-amd64".
if sys.platform == "win32":
    NAME = sysconfig.get_platform()
else:
    NAME = f"{sys.platform}-{os.uname().machine}"

#: Whether other CPUs see one CPU's writes in the order in which it made them. Python has no
#: barrier, so elsewhere nothing in shared memory may be read before a message has announced it.
ORDERED = NAME.endswith(("x86_64", "amd64")) and not _PORTABLE

#: The longest that the main thread may wait for a lock or a socket, or None for no limit. On
#: Windows a signal does not end such a wait, so Ctrl-C is noticed only between two of them.
LONGEST_WAIT = 0.1 if sys.platform == "win32" else None


def processor() -> str:
    """Its model, where the system says."""
    if LINUX:
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def has_display() -> bool:
    """Whether a program can open a window."""
    on_a_desktop = sys.platform in ("win32", "darwin")
    return on_a_desktop or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def register_at_fork(**hooks: Callable[[], None]) -> None:
    """``os.register_at_fork``, wherever the user's own code may fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
