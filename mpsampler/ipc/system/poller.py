"""What waiting and reading look like on every system."""

import io
import os
from typing import Any, Protocol

READABLE = 1  # POLLIN

#: The number of bytes, and the control messages, each with packed descriptors as its last item.
Received = tuple[int, list[tuple[int, int, bytes]], int, Any]


class Bell(io.FileIO):
    """An eventfd. It closes with its last reference, so no thread can ring a reused number."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, "w")
        os.set_inheritable(fd, False)

    def __del__(self) -> None:
        self.close()  # without a ResourceWarning


class Poller(Protocol):
    """The part of ``select.poll`` that is used."""

    def register(self, fd: int, events: int, /) -> None: ...

    def unregister(self, fd: int, /) -> None: ...

    def poll(self, timeout: float | None, /) -> list[tuple[int, int]]: ...
