"""Where forking is not safe or not possible, each keeper and each worker is a new interpreter."""

import json
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mpsampler.ipc.process import keeper
from mpsampler.ipc.system import processes
from mpsampler.ipc.system.ward import Ends

_PROGRAM = (
    "import json, sys; settings = json.loads(sys.argv[1]); sys.path[:] = settings['path']; {}"
    "from mpsampler.ipc.process import spawning; spawning.{}(settings, sys.argv[2:])"
)
# An empty module stands in for the package, which would import numpy and gymnasium.
_EMPTY_PACKAGE = (
    "sys.modules['mpsampler'] = package = type(sys)('mpsampler'); package.__path__ = [{!a}]; "
)


def spawn(
    flags: Sequence[str],
    environment: Mapping[str, str],
    settings: keeper.Settings,
    channel: socket.socket,
    ends: Ends,
) -> Callable[[], None]:
    """Start a keeper and its worker. See ``processes.spawn``."""
    text = json.dumps(settings._asdict())
    package = _EMPTY_PACKAGE.format(str(Path(__file__).absolute().parents[2]))
    keepers = "-S", "-P", "-c", _PROGRAM.format(package, keep.__name__), text
    workers = *flags, "-P", "-c", _PROGRAM.format("", work.__name__), text
    return processes.spawn(keepers, workers, environment, channel, ends)


def keep(settings: dict[str, Any], arguments: list[str]) -> None:
    keeper.keep(*processes.take_ward(arguments), keeper.Settings(**settings).close_timeout)


def work(settings: dict[str, Any], arguments: list[str]) -> None:
    sock = processes.join_keeper(arguments)
    keeper.run(keeper.Settings(**settings).enter(), sock)
