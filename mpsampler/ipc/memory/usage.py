"""How much memory some processes hold, with each shared segment counted once."""

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path

from mpsampler.ipc.system import host


def held_by(pids: Iterable[int], *, split_forks: bool) -> int | None:
    """Private memory, plus every page of every segment. None where the system does not say.

    A segment is an open file with no name. It counts by its size on disk, since PSS misses pages
    that are reserved but not yet touched.

    Args:
        split_forks: Split a private page that forked processes still share between them. That is
            slow. Otherwise it counts for each.
    """
    name, field = ("smaps_rollup", "Pss_Anon:") if split_forks else ("status", "RssAnon:")
    own = Path("/proc/self", name)
    if not (host.LINUX and own.exists() and field in own.read_text()):
        return None
    private = 0
    segments = {}
    for pid in pids:
        folder = Path("/proc", str(pid))
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in (folder / name).read_text().splitlines():
                if line.startswith(field):
                    private += 1024 * int(line.split()[1])
            for descriptor in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                        segments[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return private + sum(segments.values())
