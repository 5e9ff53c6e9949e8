"""Workers in processes of their own."""

import pickle
import time
from collections.abc import Collection, Iterable, Sequence

from mpsampler.ipc.channel import Channel, ChannelClosedError, nudge
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.progress_counters import ProgressCounters
from mpsampler.ipc.memory.segments import Segment, SegmentPool
from mpsampler.ipc.process.launcher import Launcher, Process
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.ipc.waiting import Doorbell, Waiter
from mpsampler.pool import wire
from mpsampler.pool.backends.base import Backend, Outcome
from mpsampler.pool.backends.preloading import needs_torch
from mpsampler.pool.backends.process_worker import serve
from mpsampler.pool.exchange import Letter, each_table
from mpsampler.pool.options import Options
from mpsampler.pool.protocol import Command, Failure, Job

_GONE = -1, None  # the owner of a descriptor that another thread has closed


class ProcessBackend(Backend):
    def __init__(self, options: Options) -> None:
        self.inherits = options.start_method == "fork"
        self._options = options
        self._processes: dict[int, Process] = {}
        self.waiter = Waiter()
        self.spin = self.waiter.spin  # type: ignore[method-assign]
        #: For each descriptor, its worker, and its channel unless it is the lifeline.
        self._owners: dict[int, tuple[int, Channel | None]] = {}
        self._every_worker = True
        self._sequences: dict[int, int] = {}
        self._last_jobs: dict[int, Job | None] = {}
        self._segments = SegmentPool()
        self._unread: dict[tuple[int, int], Payload] = {}  # the last letter, by worker and group

    def open(self, n_workers: int, payloads: Iterable[Payload]) -> ProgressCounters:
        options = self._options
        self._launcher = Launcher(
            serve,
            options.start_method,
            options.threads_per_worker,
            options.close_timeout,
            ["torch"] if needs_torch(payloads) else [],
        )
        self._spare_cpus = usable_cpus() - n_workers
        return super().open(n_workers, payloads)

    def wait_for(self, *, every_worker: bool) -> None:
        self._every_worker = every_worker
        # A parent that has yielded to a worker runs again only when that worker is done.
        self.waiter.may_spin = self._spare_cpus >= (0 if every_worker else 1)

    def start(self, worker: int) -> None:
        self.stop(worker, stuck=True)
        self._last_jobs.pop(worker, None)
        process = self._processes[worker] = self._launcher.start()
        for end in process.channel, process.lifeline:
            self._owners[end.fileno()] = worker, end if isinstance(end, Channel) else None
            self.waiter.watch(end.fileno())
        process.channel.offer_bell(self.waiter.bell)

    def send(self, worker: int, sequence: int, command: Command) -> None:
        self._sequences[worker] = sequence
        # Forgotten first, because an interrupt leaves it unknown whether the worker got this one.
        body = wire.encode_command(command, self._last_jobs.pop(worker, None))
        self._send(worker, sequence, body, command.segments())
        self._last_jobs[worker] = command.job

    def send_letter(self, worker: int, letter: Letter) -> None:
        content, segments = None, [table.segment for table in each_table(letter.tables)]
        if letter.content is not None:
            content = freeze(letter.content, "the actions or their infos", self._segments)
            self._unread[worker, letter.group] = content
            segments += [content.segment] if content.segment else []
        body = pickle.dumps((letter.group, letter.word, content, letter.tables), 5)
        self._send(worker, -self._sequences[worker], body, segments)

    def ring(self, workers: list[int]) -> None:
        nudge([self._processes[worker].channel for worker in workers])

    def _send(self, worker: int, tag: int, body: bytes, segments: Sequence[Segment]) -> None:
        process = self._processes[worker]
        try:
            self.meter.queue_bytes += process.channel.send(tag, body, segments)
            self.meter.messages += 1
        except ChannelClosedError:
            process.kill()

    def receive(
        self, workers: Collection[int], timeout: float, bell: Doorbell | None
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        hoped_for = len(workers) if self._every_worker and bell is None else 1
        if not (ready := self.waiter.wait(timeout, bell, hoped_for)):
            return outcomes
        ended = set()
        for fd, _ in ready:
            worker, channel = self._owners.get(fd, _GONE)
            if channel is None or channel.torn or not self._read(worker, channel, outcomes):
                ended.add(worker)
        for worker in ended:
            # A reply from before a death still counts, so the death waits for the next look.
            if worker in self._processes and worker not in dict(outcomes):
                outcomes.append((worker, self._end(worker, stuck=True)))
        return outcomes

    def _read(self, worker: int, channel: Channel, outcomes: list[Outcome]) -> bool:
        try:
            messages = channel.receive()
        except ChannelClosedError:
            return False
        for tag, body, size in messages:
            if not tag:  # the bell
                continue
            self.meter.messages += 1
            self.meter.queue_bytes += size
            if tag == self._sequences[worker]:
                outcomes.append((worker, wire.decode(wire.from_body(body))))
        return True

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._processes:
            self._end(worker, stuck=stuck)

    def _end(self, worker: int, *, stuck: bool, since: float | None = None) -> Failure:
        process = self._processes[worker]
        process.channel.torn = True  # an interrupt from here on must not leave it looking usable
        process.kill() if stuck else process.ask_to_stop()
        how = process.wait(since or time.monotonic())
        for fd in [fd for fd, (owner, _) in self._owners.items() if owner == worker]:
            self.waiter.forget(fd)
            del self._owners[fd]
        failure = Failure(f" {how}.", process.new_stacks(), died=True)
        del self._processes[worker]
        process.release()
        if process.cut_short and not stuck:
            self.report_cut_short(f"worker {worker}", self._launcher.close_timeout)
        return failure

    def is_intact(self, worker: int) -> bool:
        return worker in self._processes and not self._processes[worker].channel.torn

    def stack(self, worker: int) -> str:
        return self._processes[worker].stack()

    def interrupt(self) -> None:
        for process in list(self._processes.values()):
            process.ask_to_stop()

    def close(self) -> None:
        since = time.monotonic()
        self.interrupt()
        for worker in list(self._processes):
            self._end(worker, stuck=False, since=since)
        self._launcher.close()
        self.waiter.close()
        self._unread.clear()
        self._segments.clear()
