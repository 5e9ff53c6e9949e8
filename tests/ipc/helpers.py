"""A worker that runs the functions it is sent, and a signal handler that raises."""

import contextlib
import signal
import time

import cloudpickle

from mpsampler.ipc.channel import Channel, ChannelClosedError
from mpsampler.ipc.process import keeper
from mpsampler.ipc.process.launcher import Launcher
from mpsampler.ipc.system import host
from mpsampler.ipc.waiting import Waiter

at_close, to_parent = [], []


def serve(sock):
    to_parent.append(channel := Channel(sock))
    waiter = Waiter()
    waiter.watch(sock.fileno())
    try:
        while waiter.wait():
            for tag, body, _ in channel.receive():
                channel.send(tag, cloudpickle.dumps(cloudpickle.loads(body)()))
    except ChannelClosedError:
        pass
    finally:
        keeper.finish_undisturbed()
        for function in at_close:
            function()


def on_close(function):
    at_close.append(function)


def channel_to_parent():
    return to_parent[-1]


def tell(process, function):
    process.channel.send(0, cloudpickle.dumps(function))


def ask(process, function):
    tell(process, function)
    [(_, body, _)] = process.channel.receive()
    return cloudpickle.loads(body)


def wait_for_end(process):
    """Until the keeper has reported, however long that takes."""
    waiter = Waiter(for_many=False)
    waiter.watch(process.lifeline.fileno())
    waiter.wait()


def stop(process):
    process.ask_to_stop()
    return process.wait(time.monotonic())


class Workers:
    def __init__(self):
        self.started, self.launchers = [], []

    def start(self, method="fork" if host.FORKS else "exec", threads=1, **options):
        self.launchers.append(Launcher(serve, method, threads, **options))
        self.started.append(self.launchers[-1].start())
        return self.started[-1]

    def kill_all(self):
        for launcher in self.launchers:
            launcher.close()


@contextlib.contextmanager
def handler_raising(error):
    """Yields a function that has a real signal handler raise ``error`` inside it."""

    def handler(number, frame):
        raise error

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
