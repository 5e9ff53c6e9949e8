"""What waiting and reading look like on every system."""

from typing import Any, Protocol

READABLE = 1  # POLLIN

#: The number of bytes, and the control messages, each with packed descriptors as its last item.
Received = tuple[int, list[tuple[int, int, bytes]], int, Any]


class Poller(Protocol):
    """The part of ``select.poll`` that is used."""

    def register(self, fd: int, events: int, /) -> None: ...

    def unregister(self, fd: int, /) -> None: ...

    def poll(self, timeout: float | None, /) -> list[tuple[int, int]]: ...
