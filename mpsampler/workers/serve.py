"""The main loop of a worker process, and the form that its replies take."""

import os
import socket
import struct

from mpsampler.ipc import keeper
from mpsampler.ipc.channel import Channel
from mpsampler.ipc.payload import read_frames, write_frames
from mpsampler.ipc.segments import Lease, SegmentPool, attached
from mpsampler.workers import wire
from mpsampler.workers.command_handler import USER_ERRORS, CommandHandler
from mpsampler.workers.messages import Reply


def serve(sock: socket.socket) -> None:
    channel, outboxes, pid = Channel(sock), SegmentPool(), os.getpid()
    host = None
    try:
        while True:
            for number, body, _ in channel.receive():
                command = wire.decode_command(body)
                if command.setup is not None:
                    host = CommandHandler(command.setup)
                assert host is not None
                reply = host.handle(number, command)
                if os.getpid() != pid:  # user code forked, and its child has come back here
                    os._exit(0)
                if command.job is None:  # the parent was interrupted, perhaps while receiving
                    channel.attach_again()
                _send(channel, number, reply, host, outboxes)
                del command, reply
    except ConnectionError:
        pass
    finally:
        keeper.finish_undisturbed()
        if host is not None and os.getpid() == pid:
            host.shutdown()


def _send(
    channel: Channel, number: int, reply: Reply, host: CommandHandler, outboxes: SegmentPool
) -> None:
    """The parent reads a reply before its next command, so the outbox is free again by then."""
    try:
        outbox, body = write_reply(reply, outboxes)
    except USER_ERRORS as error:
        failed = reply._replace(result=None, failure=host.failure(error))
        outbox, body = write_reply(failed, outboxes)
    keeper.flush_output()
    channel.send(number, body, [outbox.segment])


def write_reply(reply: Reply, outboxes: SegmentPool) -> tuple[Lease, bytes]:
    """Put a reply in shared memory. The message that points to it holds only numbers."""
    frames = wire.encode_reply(reply)
    sizes = [len(frame) for frame in frames]
    outbox = outboxes.lease(sum(sizes), may_grow=True)
    write_frames(outbox.segment, frames)
    return outbox, struct.pack(f"<{len(sizes) + 1}q", outbox.segment.id, *sizes)


def read_reply(body: bytes) -> Reply:
    segment_id, *sizes = struct.unpack(f"<{len(body) // 8}q", body)
    return wire.decode_reply(read_frames(attached(segment_id), sizes))
