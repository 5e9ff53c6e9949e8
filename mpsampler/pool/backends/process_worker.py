"""The main loop of a worker process."""

import os
import pickle
import socket
from collections import deque

from mpsampler.ipc import pickling
from mpsampler.ipc.channel import Channel, ChannelClosedError, nudge
from mpsampler.ipc.frames import Frame
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import CancelledError
from mpsampler.ipc.memory.segments import Lease, SegmentPool
from mpsampler.ipc.process import keeper
from mpsampler.ipc.process.resources import allowed_cpus, usable_cpus
from mpsampler.ipc.waiting import Doorbell, Waiter
from mpsampler.pool import wire
from mpsampler.pool.exchange import Letter, Tables
from mpsampler.pool.handler import USER_ERRORS, CommandHandler
from mpsampler.pool.protocol import Command, Setup

_REPLY = -1  # in place of a letter's group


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
            if command.job is None:  # the parent was interrupted, perhaps while receiving
                parent.channel.attach_again()
            keeper.flush_output()
            try:
                parent.reply(wire.encode_reply(reply))
            except ChannelClosedError:
                raise
            except USER_ERRORS as error:
                failure = handler.failure(error)
                parent.reply(wire.encode_reply(reply._replace(result=None, failure=failure)))
            del command, reply
    except ChannelClosedError:
        pass
    finally:
        try:
            keeper.finish_undisturbed()
        finally:  # a parent's death both closes the channel and brings the order to stop
            if handler is not None and os.getpid() == pid:
                handler.shutdown()


class _Parent:
    """The worker's end of its channel.

    A command's tag is its sequence number. A letter has the negative of that, and the bell 0.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.channel = Channel(sock)
        self.sequence = 0
        self._pid = os.getpid()
        self._waiter = Waiter()
        self._waiter.watch(sock.fileno())
        self.channel.offer_bell(self._waiter.bell)
        self._commands: deque[tuple[int, bytes]] = deque()
        self._letters: list[tuple[int, bytes]] = []
        self._decoder = wire.CommandDecoder()
        self._outboxes = SegmentPool()
        self._unread: dict[int, Lease | None] = {}  # by group

    def prepare_to_spin(self, setup: Setup) -> None:
        self._waiter.may_spin = setup.n_workers <= usable_cpus()
        if setup.n_workers == len(cpus := sorted(allowed_cpus())):  # the parent has none of its own
            self._waiter.home = cpus[setup.worker]

    def next_command(self) -> Command:
        while not self._commands:
            self._read(None)
        self.sequence, body = self._commands.popleft()
        self._unread.clear()  # the parent has read all that it will
        return self._decoder.decode(body)

    def reply(self, frames: list[Frame]) -> None:
        if not self._commands:  # or else the parent would drop it
            self._send(frames, _REPLY)

    def send(self, letter: Letter | None) -> None:
        if letter is None:
            nudge([self.channel])
        else:
            self._send(pickling.dump(letter, plain=letter.content is None), letter.group)

    def receive(self, bell: Doorbell) -> list[Letter]:
        if not (self._letters or self._commands):
            self._read(bell)
        if self._commands:
            raise CancelledError
        if not self._letters:
            return []
        bodies, self._letters = self._letters, []
        return [_letter(*pickle.loads(body)) for tag, body in bodies if tag == -self.sequence]

    def _send(self, frames: list[Frame], group: int) -> None:
        if os.getpid() != self._pid:  # user code forked, and its child has come back here
            os._exit(0)
        body, outbox = wire.to_body(frames, self._outboxes)
        self._unread[group] = outbox
        self.channel.send(self.sequence, body, [outbox.segment] if outbox else ())
        if outbox is None and self._outboxes.allocated:
            self._outboxes.tick()

    def _read(self, bell: Doorbell | None) -> None:
        if self._waiter.wait(None, bell):
            for tag, body, _ in self.channel.receive():
                if tag:
                    (self._commands if tag > 0 else self._letters).append((tag, body))


def _letter(group: int, word: int, content: Payload | None, tables: Tables | None) -> Letter:
    return Letter(group, word, content and content.load(), tables)
