"""The method: keep every contender alive, alternate them in short windows, compare by round."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from typing import Any

import psutil

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.process import BenchProcess
from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.runner import Runner, Window
from mpsampler.bench.harness.usage import cpu_seconds, memory_bytes, resident_bytes

__all__ = ["WINDOW_SECONDS", "Contender", "busy_cores", "measure"]

WINDOW_SECONDS = 0.5
_QUIET_SECONDS = 0.03
_MOST_WINDOWS_TO_SETTLE = 4
_MEMORY_CALLS = 5


@dataclass(frozen=True)
class Contender:
    name: str
    builds: Sequence[Callable[..., Runner]]
    """One for each process that is driven; their rates add up."""
    versus: str | None = None
    """The contender whose rate, multiplied by ``times``, this one's is divided by."""
    times: int = 1
    target: float | None = None
    peer: bool = False
    optional: bool = False
    """Whether a failure is only noted, instead of ending the workload."""
    watch_memory: bool = False
    imports: tuple[str, ...] = ()
    """Slow modules that it needs, to be imported once for the whole run."""
    cores: int | None = None
    """If set, all its processes share this many cores."""
    warm_ups: int = 2
    """Short windows before the rounds. A learner's loop needs two, as it has two batches alive."""


class _Running:
    """A contender's processes, and the windows that they have run."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.failure: str | None = None
        self.rates: list[float] = []
        self._drivers: list[BenchProcess] = []
        self._processes: list[psutil.Process] = []
        self._windows: list[Window] = []
        self._details: dict[str, float] = {}
        self._configuration = ""
        self._idle_cpu = self._idle_seconds = self._busy_cpu = 0.0
        self._steps = 0
        self._paused = (0.0, 0.0)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BenchError as error:
            if not self.contender.optional:
                raise BenchError(f"{self.contender.name}: {error}") from None
            self.failure = str(error)
            self.close()

    def _ask(self, request: Callable[[Runner], Any]) -> list[Any]:
        for driver in self._drivers:
            driver.send(request)
        return [driver.receive() for driver in self._drivers]

    def _window(self, seconds: float) -> list[Window]:
        self._ask(methodcaller("prepare"))
        # One start for all the processes: one that is scheduled late has been slow, not absent.
        return self._ask(methodcaller("window", time.perf_counter(), seconds))

    def _pause(self, seconds: float) -> None:
        """Wait for work that outlasts the window, which would slow the next contender.

        OpenMP and EnvPool threads spin after their last job, and garage's workers finish rollouts
        that nobody will read.
        """
        deadline = time.perf_counter() + _MOST_WINDOWS_TO_SETTLE * seconds
        cpu = cpu_seconds(self._processes)
        while True:
            time.sleep(_QUIET_SECONDS)
            before, cpu = cpu, cpu_seconds(self._processes)
            if cpu <= before or time.perf_counter() >= deadline:
                break
        self._paused = time.perf_counter(), cpu

    def _receive_watching_memory(self) -> int:
        """The most memory in use until the one driver answers."""
        (driver,) = self._drivers
        peak = 0
        while not driver.ready(0.002):
            peak = max(peak, resident_bytes(self._processes or driver.processes()))
        driver.receive()
        self._processes = driver.processes()
        return max(peak, resident_bytes(self._processes))

    def _start_watching_memory(self) -> None:
        """Note the peak of start-up and the first calls, and how far the calls rise above idle."""
        start_up = self._receive_watching_memory()
        peak = idle = resident_bytes(self._processes)
        for _ in range(_MEMORY_CALLS):
            self._drivers[0].send(methodcaller("collect"))
            peak = max(peak, self._receive_watching_memory())
        counted_twice = resident_bytes(self._processes) - memory_bytes(self._processes)
        total = max(peak, start_up) - counted_twice
        self._details.update(peak_bytes=peak - idle, total_peak_bytes=total)

    def start(self, seconds: float) -> None:
        with self._noting_failure():
            contender = self.contender
            self._drivers.extend(
                BenchProcess(each, contender.imports, contender.cores) for each in contender.builds
            )
            if contender.watch_memory:
                self._start_watching_memory()
            else:
                for driver in self._drivers:
                    driver.receive()
                    self._processes += driver.processes()
            self._configuration = self._ask(attrgetter("configuration"))[0]
            for _ in range(contender.warm_ups):
                self._window(seconds / 4)
            self._pause(seconds)

    def run(self, seconds: float) -> None:
        if self.failure is not None:
            return
        with self._noting_failure():
            paused_at, cpu = self._paused
            self._idle_seconds += time.perf_counter() - paused_at
            cpu_at_start = cpu_seconds(self._processes)
            self._idle_cpu += cpu_at_start - cpu
            windows = self._window(seconds)
            self.rates.append(sum(window.rate for window in windows))
            self._windows.append(windows[0])
            self._pause(seconds)
            self._busy_cpu += self._paused[1] - cpu_at_start
            self._steps += sum(window.steps for window in windows)

    def row(self, reference: "_Running | None") -> Row:
        contender, windows = self.contender, self._windows
        if self.failure is not None:
            return Row(contender.name, contender.peer, not_run=self.failure)
        ratio = None
        if reference is not None:
            times, versus = contender.times, reference.contender.name
            pairs = zip(self.rates, reference.rates, strict=True)
            ratio = Figure.of(
                contender.name,
                [rate / (times * base) for rate, base in pairs],
                unit=versus if times == 1 else f"{times} x {versus}",
                at_least=contender.target,
                better=None if contender.peer else "higher",
            )
        last = windows[-1]
        split = {key: statistics.fmean(w.split[key] for w in windows) for key in last.split}
        details = {
            "call_seconds": statistics.median(w.seconds / w.calls for w in windows),
            "parent_cpu": statistics.median(w.cpu_seconds / w.seconds for w in windows),
            # CPU time comes in ticks of 10 ms, which a very short wait would magnify.
            "idle_cpu": self._idle_cpu / max(self._idle_seconds, 1.0),
            "cpu_per_step": self._busy_cpu / max(self._steps, 1),
            **last.details,
            **self._details,
        }
        series = {key: [w.details[key] for w in windows] for key in last.details}
        series["parent_cpu_per_step"] = [w.cpu_seconds / max(w.steps, 1) for w in windows]
        return Row(
            contender.name,
            contender.peer,
            self.rates,
            ratio,
            self._configuration,
            split,
            details,
            series=series,
        )

    def close(self) -> None:
        while self._drivers:
            self._drivers.pop().close()


def _start_spinning() -> threading.Thread:
    def spin() -> None:
        while True:
            pass

    # On a thread, so that the process still notices if the benchmark dies.
    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    """Stand in for other programs, with ``count`` processes that compute without a pause."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(BenchProcess(_start_spinning)).receive()
        yield


def measure(
    contenders: Sequence[Contender], rounds: int, seconds: float = WINDOW_SECONDS
) -> list[Row]:
    """One row for each contender. Put the reference first and the two that matter most next."""
    running = {contender.name: _Running(contender) for contender in contenders}
    with contextlib.ExitStack() as stack:
        # One at a time, because start-up times and the peers' trials are measurements too.
        for each in running.values():
            stack.callback(each.close)
            each.start(seconds)
        # The reference runs between the next two, and every other round runs backwards, so that
        # a drift in the machine's speed favours nobody.
        order = list(running.values())
        order.insert(1, order.pop(0))
        for _ in range(rounds):
            for each in order:
                each.run(seconds)
            order.reverse()
    return [each.row(running.get(each.contender.versus or "")) for each in running.values()]
