"""What a pool needs from each place where workers can live."""

import abc
import logging
from collections.abc import Callable, Collection, Iterable

from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import ProgressCounters, counters_size
from mpsampler.ipc.memory.segments import Segment
from mpsampler.ipc.waiting import Doorbell
from mpsampler.pool.exchange import Letter
from mpsampler.pool.protocol import Command, Failure, Reply
from mpsampler.pool.stats import Meter

Outcome = tuple[int, Reply | Letter | Failure]


class Backend(abc.ABC):
    """Starts workers, and carries commands to them and replies back."""

    #: Whether workers run beside the caller, rather than on its thread.
    parallel = True
    #: Whether workers can be given an object that cannot be pickled.
    inherits = False
    #: Whether workers can map the parent's segments. If not, the back end mirrors the counters.
    shares_memory = True

    # Workers on the caller's thread never return in mid-job, so they call these instead.
    on_progress: Callable[[], None] | None = None
    on_letter: Callable[[int, Letter], None] | None = None
    on_wait: Callable[[], None] | None = None

    def open(self, n_workers: int, payloads: Iterable[Payload]) -> ProgressCounters:
        """``payloads`` are what the workers will load first."""
        segment = Segment.create(counters_size(n_workers)) if self.shares_memory else None
        self.counters_segment = segment
        self.counters = ProgressCounters(n_workers, segment)
        #: Counts the messages and the seconds of the current call.
        self.meter = Meter()
        return self.counters

    @abc.abstractmethod
    def start(self, worker: int) -> None:
        """Begin starting a worker, without waiting for it."""

    @abc.abstractmethod
    def send(self, worker: int, sequence: int, command: Command) -> None:
        """Send a command. If the worker is dead, ``receive`` will say so."""

    def wait_for(self, *, every_worker: bool) -> None:  # noqa: B027
        """Say whether the parent can go on only once all workers have replied, or after any."""

    @abc.abstractmethod
    def send_letter(self, worker: int, letter: Letter) -> None:
        """Send a letter to the job that a worker is on."""

    def spin(self, bell: Doorbell) -> bool:
        """The quick part of ``receive``. True if ``bell`` was met before anything else came."""
        return False

    def ring(self, workers: list[int]) -> None:  # noqa: B027
        """Wake workers that sleep while they wait for their turn."""

    @abc.abstractmethod
    def receive(
        self, workers: Collection[int], timeout: float, bell: Doorbell | None
    ) -> list[Outcome]:
        """Wait for what these workers send about their latest commands, and for any death.

        It also returns when ``bell`` is met. A worker that is reported dead has been cleared away.
        """

    @abc.abstractmethod
    def stop(self, worker: int, *, stuck: bool = False) -> None:
        """End a worker, if it runs, and return once it can write nothing more."""

    @abc.abstractmethod
    def is_intact(self, worker: int) -> bool:
        """False if an interrupt has damaged the link to a worker."""

    def report_cut_short(self, who: str, seconds: float) -> None:
        logging.getLogger("mpsampler").warning(
            "Killed %s, stuck while closing envs. If one needs longer, raise close_timeout (%g s).",
            who,
            seconds,
        )

    def stack(self, worker: int) -> str:
        """What a worker is executing now."""
        return ""

    def cancel(self) -> None:  # noqa: B027
        """The CANCEL cells have changed."""

    def interrupt(self) -> None:  # noqa: B027
        """Have all workers begin to stop. Safe while another thread is in ``receive``."""

    @abc.abstractmethod
    def close(self) -> None:
        """End all workers, in bounded time."""
