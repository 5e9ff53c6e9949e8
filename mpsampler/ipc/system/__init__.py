"""All that differs between Linux, macOS and Windows. Nothing outside ``ipc`` asks which it is on.

``posix`` and ``windows`` have the same four modules, with the same public names. None of them
imports numpy, because a keeper must be small.
"""

import sys

if sys.platform == "win32":
    from mpsampler.ipc.system.windows import files, memory, processes, sockets
else:
    from mpsampler.ipc.system.posix import files, memory, processes, sockets

__all__ = ["files", "memory", "processes", "sockets"]
