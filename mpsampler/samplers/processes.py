"""Workers in processes of their own."""

import os
import select
import sys
import time
from collections.abc import Callable, Collection

from mpsampler.errors import SamplerError
from mpsampler.ipc.process import Launcher, Process
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler
from mpsampler.workers.messages import Command, Failure, Reply
from mpsampler.workers.serve import read_reply, serve
from mpsampler.workers.wire import encode_command


class MultiprocessingSampler(Sampler):
    """A sampler with one process for each worker. See ``Sampler`` for its arguments."""

    def _make_backend(self, options: Options) -> Backend:
        if os.name != "posix" or not hasattr(os, "fork") or not hasattr(select, "poll"):
            raise SamplerError(
                f"MultiprocessingSampler does not support this platform ({sys.platform}). "
                "Use Linux (on Windows, WSL), or LocalSampler."
            )
        return ProcessBackend(options)


class ProcessBackend(Backend):
    def __init__(self, options: Options) -> None:
        self.inherits = options.start_method == "fork"
        self._launcher = Launcher(serve, options.start_method, options.threads_per_worker)
        self._processes: dict[int, Process] = {}
        self._poller = select.poll()
        self._owners: dict[int, int] = {}  # descriptor -> worker

    def start(self, worker: int) -> None:
        self.stop(worker, stuck=True)
        process = self._processes[worker] = self._launcher.start()
        for fd in process.channel.fileno(), process.lifeline.fileno():
            self._owners[fd] = worker
            self._poller.register(fd, select.POLLIN)

    def send(self, worker: int, number: int, command: Command) -> None:
        process = self._processes[worker]
        try:
            size = process.channel.send(number, encode_command(command), command.segments())
        except (ConnectionError, TimeoutError):
            process.kill()
            return
        self.meter.messages += 1
        self.meter.queue_bytes += size

    def receive(
        self, workers: Collection[int], number: int, timeout: float, pulse: Callable[[], None]
    ) -> list[tuple[int, Reply | Failure]]:
        ready = dict(self._poller.poll(timeout * 1000))
        outcomes: list[tuple[int, Reply | Failure]] = []
        for worker in {self._owners[fd] for fd in ready if fd in self._owners}:
            channel = self._processes[worker].channel
            # A reply that was sent before a death still counts, so the channel comes first.
            if channel.fileno() in ready and not channel.torn:
                try:
                    messages = channel.receive()
                except (ConnectionError, TimeoutError):
                    pass
                else:
                    for tag, body, size in messages:
                        self.meter.messages += 1
                        self.meter.queue_bytes += size
                        if tag == number and worker in workers:
                            outcomes.append((worker, read_reply(body)))
                    continue
            outcomes.append((worker, self._end(worker, stuck=True)))
        return outcomes

    def stop(self, worker: int, *, stuck: bool = False) -> None:
        if worker in self._processes:
            self._end(worker, stuck=stuck)

    def _end(self, worker: int, *, stuck: bool, since: float | None = None) -> Failure:
        process = self._processes[worker]
        process.kill() if stuck else process.ask_to_stop()
        how = process.wait(since or time.monotonic())
        for fd in [fd for fd, owner in self._owners.items() if owner == worker]:
            del self._owners[fd]
            self._poller.unregister(fd)
        failure = Failure(f" {how}.", process.new_stacks(), died=True)
        del self._processes[worker]
        process.release()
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
