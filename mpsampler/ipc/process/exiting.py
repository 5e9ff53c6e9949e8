"""A clean exit for a worker that cannot use the interpreter's own: a forked one, or a Ray actor.

It must run its own exit handlers and flush its own files, but not those of the program that it
started in. Python has no public way to tell them apart, so this file uses private names of the
standard library. tests/ipc/test_process.py fails if one of them changes.
"""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import weakref
from typing import Any

from mpsampler.ipc.process.keeper import flush_output

_finalize: Any = weakref.finalize


def disown_exit_work(*, forked: bool = False) -> None:
    """When the worker starts: leave alone everything that exists now."""
    gc.freeze()  # these objects are neither collected nor listed from now on
    if forked:
        # Clearing the handlers would run the destructors of what only they hold, which is the
        # parent's. The newest handler runs first, so this one comes between the two kinds.
        atexit.register(_end_forked_worker)
    else:
        atexit._clear()
    for finalizer in list(_finalize._registry):
        finalizer.atexit = False
    _finalize._registered_with_atexit = False


def unlock_output() -> None:
    """In a forked child."""
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        buffer = getattr(stream, "buffer", None)
        if type(buffer) is io.BufferedWriter and not buffer.closed:
            # This gives it a new lock. A thread that was printing would hold the old one for ever.
            io.BufferedWriter.__init__(buffer, buffer.raw)


def join_threads() -> None:
    """The first step of an exit. In a Ray actor it would wait for Ray's own threads."""
    threading._shutdown()  # type: ignore[attr-defined]


def do_exit_work() -> None:
    """What the interpreter does at exit, for what was made since ``disown_exit_work``."""
    atexit._run_exitfuncs()
    _finish_files()


def _end_forked_worker() -> None:
    try:
        _finish_files()
        flush_output()
    finally:
        os._exit(0)


def _finish_files() -> None:
    gc.collect()
    files = [obj for obj in gc.get_objects() if issubclass(type(obj), io.IOBase)]
    plain = [file for file in files if type(file).__module__ == "_io"]
    # Text goes down first. Then layers such as gzip's, which write their ends only on closing.
    layers = [file.close for file in files if type(file).__module__ != "_io"]
    flushes = [file.flush for file in plain]
    for finish in *flushes, *layers, *flushes:
        with contextlib.suppress(Exception):
            finish()
