"""Where workers live: what a sampler's supervisor needs from each back end."""

import abc
from collections.abc import Callable, Collection

from mpsampler.ipc.progress_counters import ProgressCounters
from mpsampler.pool.stats import Meter
from mpsampler.workers.messages import Command, Failure, Reply


class Backend(abc.ABC):
    """Starts workers, and carries commands to them and replies back."""

    #: Whether workers run beside the caller, rather than on its thread.
    parallel = True
    #: Whether workers can be given an object that cannot be pickled.
    inherits = False
    #: Whether workers can map the parent's segments. If not, the back end mirrors the board.
    shares_memory = True
    board: ProgressCounters

    #: Counts the messages of the current call.
    meter = Meter()

    @abc.abstractmethod
    def start(self, worker: int) -> None:
        """Begin starting a worker, without waiting for it."""

    @abc.abstractmethod
    def send(self, worker: int, number: int, command: Command) -> None:
        """Send a command. If the worker is dead, ``receive`` will say so."""

    @abc.abstractmethod
    def receive(
        self, workers: Collection[int], number: int, timeout: float, pulse: Callable[[], None]
    ) -> list[tuple[int, Reply | Failure]]:
        """Wait for replies to command ``number`` and for deaths; earlier replies are dropped.

        A worker that is reported dead has been cleared away. A back end that cannot return
        within ``timeout`` calls ``pulse`` now and then instead.
        """

    @abc.abstractmethod
    def stop(self, worker: int, *, stuck: bool = False) -> None:
        """End a worker, if it runs, and return once it can write nothing more."""

    def is_intact(self, worker: int) -> bool:
        """False if an interrupt has damaged the link to a worker."""
        return True

    def stack(self, worker: int) -> str:
        """What a worker is executing now."""
        return ""

    def cancel(self) -> None:  # noqa: B027
        """The board's CANCEL cells have changed."""

    def interrupt(self) -> None:  # noqa: B027
        """Have all workers begin to stop. Safe while another thread is in ``receive``."""

    @abc.abstractmethod
    def close(self) -> None:
        """End all workers, in bounded time."""
