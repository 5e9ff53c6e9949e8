"""Messages, and the segments that travel with them."""

import os
import pickle
import random
import threading

import psutil
import pytest

from mpsampler.ipc.channel import Channel, ChannelClosedError, nudge
from mpsampler.ipc.memory.segments import Segment, attached
from mpsampler.ipc.system import host, memory, sockets
from mpsampler.ipc.waiting import Doorbell, Waiter
from tests.failures.helpers import keeper_of, wait_until
from tests.ipc.helpers import ask, channel_to_parent, tell, wait_for_end


@pytest.fixture
def ends():
    near, far = map(Channel, sockets.pair())
    yield near, far
    near.close()
    far.close()


def test_messages_of_any_size_arrive_whole_and_in_order(ends):
    rng = random.Random(0)
    sizes = [0, 1, 0, 96 << 10, (96 << 10) + 1, 3 << 20, *rng.choices(range(70_000), k=60)]
    sent = [(tag, rng.randbytes(size)) for tag, size in enumerate(sizes)]
    writer = threading.Thread(target=lambda: [ends[0].send(*message) for message in sent])
    writer.start()
    received = []
    while len(received) < len(sent):
        received += [message[:2] for message in ends[1].receive()]
    writer.join()
    assert received == sent and not ends[0].torn and not ends[1].torn


def test_nudge_wakes_a_sleeper_every_time_and_takes_no_message_where_there_are_bells(ends):
    sleeper, waker = ends
    waiter, cells, segment = Waiter(), memoryview(bytearray(16)).cast("q"), Segment.create(8)
    waiter.watch(sleeper.fileno())
    sleeper.offer_bell(waiter.bell)
    sleeper.send(1, b"", [segment])  # a descriptor that must not be taken for the bell
    while waker.receive()[-1][0] != 1:
        pass

    def wake():
        wait_until(lambda: cells[0])
        cells[1] = 1
        nudge([waker])

    for _ in range(3):
        cells[1] = 0
        thread = threading.Thread(target=wake)
        thread.start()
        ready = waiter.wait(None, Doorbell(lambda: cells[1] == 1, cells, 0, 1))
        thread.join()
        if host.LINUX:
            assert ready == [] == waiter.wait(0)
        else:
            assert [message[:2] for message in sleeper.receive()] == [(0, b"")]
    assert waker._attached[segment.id].size == segment.size


def test_message_outlives_its_sender(ends):
    ends[0].send(7, b"last words")
    ends[0].close()
    assert [message[:2] for message in ends[1].receive()] == [(7, b"last words")]
    with pytest.raises(ChannelClosedError):
        ends[1].receive()
    with pytest.raises(ChannelClosedError):
        while True:  # TCP learns of it only by sending
            ends[1].send(8, b"")


def test_half_a_message_is_never_delivered(ends):
    size = ends[0].send(1, bytes(100))
    whole = ends[1]._socket.recv(size)
    ends[0]._socket.sendall(whole[:-1])
    ends[0].close()
    with pytest.raises(ChannelClosedError):
        ends[1].receive()


def test_segment_outlives_a_maker_that_drops_it_while_the_message_is_under_way(ends):
    segment = Segment.create(5000)
    key, segment.memory[4996:] = segment.id, b"last"
    ends[0].send(1, b"", [segment])
    del segment
    ends[1].receive()
    assert attached(key).memory[4996:] == b"last"


def test_segment_is_shared_until_its_maker_drops_it(workers):
    process = workers.start()
    segment = Segment.create(4096)
    key = segment.id

    def is_attached():
        try:
            return attached(key).memory.write(b"worker") == 6
        except KeyError:
            return False

    assert not ask(process, is_attached)
    process.channel.send(0, pickle.dumps(int), [segment])
    process.channel.receive()
    assert ask(process, is_attached) and segment.memory[:6] == b"worker"
    del segment
    ask(process, int)
    assert not ask(process, is_attached)


def leave_a_segment(process, *, announced=True):
    """Have a worker send a segment and die, or die while it sends. Returns the segment's id."""

    def make():
        channel_to_parent().segment = segment = Segment.create(4096)
        segment.memory[:4] = b"last"
        return segment.id

    def send_and_die():
        if not announced:
            sockets.send = lambda *_: os._exit(1)
        channel = channel_to_parent()
        channel.send(1, b"", [channel.segment])
        channel.close()
        os._exit(1)

    key = ask(process, make)
    tell(process, send_and_die)
    wait_for_end(process)
    return key


def test_segment_outlives_a_maker_that_dies_while_the_message_is_under_way(workers):
    process = workers.start()
    key = leave_a_segment(process)
    process.channel.receive()
    assert attached(key).memory[:4] == b"last"


def test_segment_that_was_lost_with_the_keeper_ends_the_channel(workers):
    process = workers.start()
    keeper = keeper_of(psutil.Process(ask(process, os.getpid)))
    leave_a_segment(process)
    keeper.kill()
    keeper.wait()
    with pytest.raises(ChannelClosedError):
        process.channel.receive()


@pytest.mark.parametrize("announced", [True, False])
def test_segment_of_an_unread_message_ends_with_its_worker(workers, announced):
    process = workers.start()
    key = leave_a_segment(process, announced=announced)
    process.discard()
    assert memory.view(key, 4096, 0)[:4] == bytes(4)  # its name is free, so this is a new block
