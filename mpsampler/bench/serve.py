"""What a contender's process runs: build one object, then call its methods on request."""

import os
import pickle
import shutil
import signal
import sys
from multiprocessing.connection import Connection

from mpsampler.bench.errors import BenchError

__all__: list[str] = []


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, BenchError) else f"{type(error).__name__}: {lines[0]}"


def _serve(connection: Connection) -> None:
    subject = None
    while True:
        message = connection.recv_bytes()
        try:
            request = pickle.loads(message)
            if subject is None:
                subject, value = request(), None
            else:
                value = request(subject)
        except Exception as error:
            connection.send((False, _reason(error)))
        else:
            connection.send((True, value))


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        # The benchmark has died, so clean up in its place. A peer's children are in this group.
        shutil.rmtree(sys.argv[2], ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
