"""A contender's process: it builds one object, and calls functions on it as the benchmark asks."""

import contextlib
import os
import pickle
import shutil
import socket
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from mpsampler.errors import one_line
from mpsampler.ipc.channel import Channel, ChannelClosedError
from mpsampler.ipc.process import keeper
from mpsampler.ipc.system import processes
from mpsampler.ipc.waiting import Waiter

__all__ = ["FAILED", "LOG", "serve"]

FAILED = 1  # the tag of an answer that is an error's text
LOG = "log"

_MANY_DESCRIPTORS = 16384  # on many cores, a peer with a process for each env needs thousands


def serve(sock: socket.socket) -> None:
    """The first message names a scratch folder and one to work in. The answer is this pid."""
    channel, pid = Channel(sock), os.getpid()
    messages = _messages(channel)
    scratch, folder = pickle.loads(next(messages))
    # The order to stop follows the channel's end, and may come while that is being handled.
    with contextlib.suppress(keeper.Stop):
        try:
            _settle(scratch / LOG, folder)
            os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
            processes.make_room_for_descriptors(_MANY_DESCRIPTORS)
            channel.send(0, pickle.dumps(pid))
            _answer(messages, channel)
        except ChannelClosedError:
            keeper.finish_undisturbed()
    # The benchmark has died, so clean up in its place. The keeper ends a peer's children.
    _settle(Path(os.devnull), scratch.parent)  # Windows removes nothing that is in use
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _messages(channel: Channel) -> Iterator[bytes]:
    waiter = Waiter(for_many=False)
    waiter.watch(channel.fileno())
    while waiter.wait():
        for _, body, _ in channel.receive():
            yield body


def _settle(log: Path, folder: Path) -> None:
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)


def _answer(messages: Iterator[bytes], channel: Channel) -> None:
    subject = None
    for message in messages:
        try:
            request = pickle.loads(message)
            if subject is None:
                subject, value = request(), None
            else:
                value = request(subject)
        except Exception as error:
            channel.send(FAILED, pickle.dumps(_reason(error)))
        else:
            channel.send(0, pickle.dumps(value))


def _reason(error: Exception) -> str:
    if str(error).strip():
        return one_line(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name} ({frame.filename}, line {frame.lineno})"
