"""What a keeper is given, and what it needs of each system."""

import socket
from typing import NamedTuple, Protocol


class Ends(NamedTuple):
    """What a parent hands to a new keeper and its worker.

    Attributes:
        stacks: The descriptor of the file to which the worker writes its stacks.
    """

    lifeline: socket.socket
    queues: socket.socket
    stacks: int

    def descriptors(self) -> tuple[int, int, int]:
        return self.lifeline.fileno(), self.queues.fileno(), self.stacks


class Ward(Protocol):
    """A keeper's hold on its worker."""

    def wait(self, lifeline: socket.socket | None, seconds: float) -> tuple[bool, bool]:
        """Whether the lifeline can be read, and whether the worker has closed one more part.

        It also returns when the worker ends.
        """

    def exit_code(self) -> int | None:
        """None while the worker runs."""

    def is_orphaned(self) -> bool:
        """Whether the parent has died, although the lifeline may be open."""

    def stop(self) -> None:
        """Raise ``Stop`` in the worker."""

    def kill(self) -> None: ...

    def dump_stack(self) -> None: ...

    def finish(self, lifeline: socket.socket, report: bytes) -> None:
        """End whatever the worker has started, and then send the report."""
