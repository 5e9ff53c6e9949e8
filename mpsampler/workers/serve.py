"""The main loop of a worker process, and the form that its replies take."""

import os
import pickle
import socket
import struct
from typing import Any

from mpsampler.data.nest import leaves
from mpsampler.ipc import keeper, pickling
from mpsampler.ipc.channel import Channel
from mpsampler.ipc.payload import read_frames, write_frames
from mpsampler.ipc.segments import Lease, SegmentPool, attached
from mpsampler.workers.host import USER_ERRORS, Host
from mpsampler.workers.part import Part
from mpsampler.workers.protocol import Collected, Reply


def serve(sock: socket.socket) -> None:
    channel, outboxes, pid = Channel(sock), SegmentPool(), os.getpid()
    host = None
    try:
        while True:
            for number, body, _ in channel.receive():
                command = pickle.loads(body)
                host = host or Host(command.setup)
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


def _send(channel: Channel, number: int, reply: Reply, host: Host, outboxes: SegmentPool) -> None:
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
    frames = pickling.dump(reply, plain=is_plain(reply.result))
    sizes = [len(frame) for frame in frames]
    outbox = outboxes.lease(sum(sizes), may_grow=True)
    write_frames(outbox.segment, frames)
    return outbox, struct.pack(f"<{len(sizes) + 1}q", outbox.segment.id, *sizes)


def read_reply(body: bytes) -> Reply:
    segment_id, *sizes = struct.unpack(f"<{len(body) // 8}q", body)
    reply: Reply = pickling.load(read_frames(attached(segment_id), sizes))
    return reply


def is_plain(result: Any) -> bool:
    """Whether a result holds nothing of the user's, and so needs only the standard pickler."""
    if not isinstance(result, Collected) or not isinstance(result.data, Part):
        return result is None
    result = result.data
    infos = result.env_infos, result.agent_infos, result.episode_infos, result.initial_states
    return all(type(key) is str for keys in infos for key in keys) and not any(
        array.dtype.hasobject for array in (*leaves(infos), *(result.columns or ()))
    )
