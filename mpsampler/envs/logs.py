"""Keeping what an env had logged when it is built again."""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class _Watch(threading.local):
    #: The files that have been opened for overwriting; None outside ``keeping_files``.
    seen: set[Path] | None = None


_watch = _Watch()


@contextlib.contextmanager
def keeping_files() -> Iterator[None]:
    """Before Python code in the block empties a file, copy it to ``before-restart-N.NAME``.

    The name keeps its ending, so whatever reads all of a folder's logs still finds both parts.
    """
    _add_hook()
    outer, _watch.seen = _watch.seen, set()
    try:
        yield
    finally:
        _watch.seen = outer


def on_any_thread(function: Callable[[], T]) -> Callable[[], T]:
    """A function that keeps files if the present thread does, wherever it runs."""
    return function if _watch.seen is None else functools.partial(_keeping, _watch.seen, function)


def _keeping(seen: set[Path], function: Callable[[], T]) -> T:
    with keeping_files():
        _watch.seen = seen
        return function()


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (seen := _watch.seen) is None:
        return
    file, _, flags = arguments
    if not flags & os.O_TRUNC or isinstance(file, int):
        return
    path = Path(os.fsdecode(file)).absolute()
    if path not in seen:
        seen.add(path)
        if os.path.isfile(path) and path.stat().st_size and not path.is_relative_to("/dev"):
            copies = (path.with_name(f"before-restart-{n}.{path.name}") for n in itertools.count(1))
            shutil.copy2(path, next(copy for copy in copies if not copy.exists()))
