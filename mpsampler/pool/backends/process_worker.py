"""The main loop of a worker process."""

import os
import pickle
import socket
from collections import deque
from typing import Any

from mpsampler.ipc.channel import Channel, ChannelClosedError
from mpsampler.ipc.memory.payload import received
from mpsampler.ipc.memory.progress_counters import CancelledError
from mpsampler.ipc.memory.segments import Lease, SegmentPool
from mpsampler.ipc.process import keeper
from mpsampler.ipc.process.resources import allowed_cpus, usable_cpus
from mpsampler.ipc.waiting import Waiter
from mpsampler.policies.remote import InferenceAnswer, InferenceRequest
from mpsampler.pool import wire
from mpsampler.pool.handler import USER_ERRORS, CommandHandler
from mpsampler.pool.protocol import Command, Setup


def serve(sock: socket.socket) -> None:
    parent, pid = _Parent(sock), os.getpid()
    handler = None
    try:
        while True:
            command = parent.next_command()
            if handler is None:
                assert command.updates is not None and command.updates.setup is not None
                handler = CommandHandler(command.updates.setup)
                parent.prepare_to_spin(command.updates.setup)
            reply = handler.handle(parent.sequence, command, parent)
            if os.getpid() != pid:  # user code forked, and its child has come back here
                os._exit(0)
            if command.job is None:  # the parent was interrupted, perhaps while receiving
                parent.channel.attach_again()
            keeper.flush_output()
            try:
                parent.send(wire.encode_reply(reply))
            except ChannelClosedError:
                raise
            except USER_ERRORS as error:
                failure = handler.failure(error)
                parent.send(wire.encode_reply(reply._replace(result=None, failure=failure)))
            del command, reply
            handler.after_reply(parent.waiter)
    except ChannelClosedError:
        pass
    finally:
        keeper.finish_undisturbed()
        if handler is not None and os.getpid() == pid:
            handler.shutdown()


class _Parent:
    """The worker's end of its channel.

    A command's tag is its sequence number. An answer to a request has the negative of that.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.channel = Channel(sock)
        self.waiter = Waiter()
        self.waiter.watch(sock.fileno())
        self.sequence = 0
        self._inbox: deque[tuple[int, bytes, int]] = deque()
        self._decoder = wire.CommandDecoder()
        self._outboxes = SegmentPool()
        self._unread: deque[Lease | None] = deque()

    def prepare_to_spin(self, setup: Setup) -> None:
        self.waiter.may_spin = setup.n_workers <= usable_cpus()
        if setup.n_workers == len(cpus := sorted(allowed_cpus())):  # the parent has none of its own
            self.waiter.home = cpus[setup.worker]

    def next_command(self) -> Command:
        while True:
            self._fill_inbox()
            tag, body, _ = self._inbox.popleft()
            if tag > 0:  # an answer here is to a request that was cancelled
                self.sequence = tag
                self._unread.clear()  # the parent has read all that it will
                return self._decoder.decode(body)

    def send(self, frames: list[Any]) -> None:
        body, outbox = wire.to_body(frames, self._outboxes)
        self._unread.append(outbox)
        self.channel.send(self.sequence, body, [outbox.segment] if outbox else ())
        if outbox is None and self._outboxes.allocated:
            self._outboxes.tick()

    def ask(self, request: InferenceRequest) -> None:
        self.send(wire.encode_request(request))
        if self.waiter.home is not None:
            os.sched_yield()  # the parent may need this CPU to start on the request

    def answer(self) -> InferenceAnswer:
        self._fill_inbox()
        if self._inbox[0][0] > 0:
            raise CancelledError
        self._unread.popleft()
        return wire.load_answer(received(*pickle.loads(self._inbox.popleft()[1])).frames())

    def _fill_inbox(self) -> None:
        if not self._inbox:
            self.waiter.wait()
            self._inbox.extend(self.channel.receive())
