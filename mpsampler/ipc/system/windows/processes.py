"""Starting, signalling and ending processes: the parent's side, the keeper's and the worker's.

A worker lives in a job object, with all that it starts, and they end with the job's last handle.
No signal can be sent to a process, so the keeper has a socket to a thread in the worker.
"""

import _winapi
import contextlib
import ctypes
import faulthandler
import marshal
import msvcrt
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system.ward import Ends, Ward
from mpsampler.ipc.system.windows import api, sockets

assert sys.platform == "win32"

#: The order to stop: the only signal that ends a ``time.sleep``. Ctrl-C does not reach a worker.
STOP = signal.SIGINT

_KILL_ON_CLOSE, _DIE_WITHOUT_A_DIALOG = 0x2000, 0x400
_KILLED = 0xE0000009  # an exit code in the range that Windows leaves to programs
_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_STOP, _DUMP_STACK, _LISTENING, _PROGRESS = b"q", b"s", b"l", b"+"

_keeper: tuple[socket.socket, int] | None = None  # in a worker: its link, and the file for stacks


class _Started(NamedTuple):
    popen: "subprocess.Popen[bytes]"
    process: int


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase")


def make_room_for_descriptors(highest: int) -> None:
    """Sockets and mappings are handles, of which a process may have millions."""


def describe_exit(code: int) -> str:
    if code == _KILLED:
        return "was killed"
    if code >> 28 == 0xC:
        return f"crashed with {_CRASHES.get(code, f'status {code:#X}')}"
    return f"exited with code {code}"


def spawn(
    keeper: Sequence[str],
    worker: Sequence[str],
    environment: Mapping[str, str],
    channel: socket.socket,
    ends: Ends,
) -> Callable[[], None]:
    """As ``posix.processes.spawn``. A job object holds both, and all that they start."""
    job = api.Handle(api.create_job(None, None))
    limits = api.JobLimits(flags=_KILL_ON_CLOSE | _DIE_WITHOUT_A_DIALOG)
    api.set_job(job, limits.KIND, ctypes.byref(limits), ctypes.sizeof(limits))
    keepers_end, workers_end = sockets.pair()
    with keepers_end, workers_end:
        # It runs none of the user's code before its first command, and by then it is in the job.
        child = _start(worker, environment)
        api.assign_to_job(job, child.process)
        guard, stacks = _start(keeper, environment), msvcrt.get_osfhandle(ends.stacks)
        _hand_over(child, (workers_end, ends.queues), (stacks, guard.process))
        _hand_over(guard, (ends.lifeline, keepers_end), (job, child.process))
    sockets.holders[channel], started = guard.process, [child.popen, guard.popen]

    def reap() -> None:
        if started:
            _end_job(job)
            for popen in started:
                with ignoring(PermissionError):  # it is ending by itself
                    popen.kill()
                popen.wait()
            sockets.holders[channel] = _winapi.NULL
            started.clear()
            job.Close()

    return reap


def _start(arguments: Sequence[str], environment: Mapping[str, str]) -> _Started:
    # A virtual environment's python.exe only starts the real one, which would get no handles.
    # This is how it tells the real one where it is, and how multiprocessing goes round it.
    interpreter = getattr(sys, "_base_executable", sys.executable)
    if interpreter != sys.executable:
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    output = subprocess.DEVNULL if sys.__stdout__ is None else None  # as under pythonw
    popen = subprocess.Popen(
        [interpreter, *arguments],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # which Ctrl-C does not reach
    )
    return _Started(
        popen, api.Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, popen.pid))
    )


def _hand_over(to: _Started, ends: Sequence[socket.socket], handles: Sequence[int]) -> None:
    """Copy these into a new process, and tell it so on its standard input."""
    assert to.popen.stdin is not None
    with ignoring(OSError), to.popen.stdin as pipe:  # if it has died, its sockets will say so
        shared = [end.share(to.popen.pid) for end in ends]
        pipe.write(marshal.dumps((shared, sockets.copy_handles(handles, to.process))))


def _take_over() -> tuple[list[socket.socket], list[int]]:
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # unlike Ctrl-C, it reaches the whole console
    shared, handles = marshal.loads(sys.stdin.buffer.read())
    ends = list(map(socket.fromshare, shared))
    for end in ends:
        end.set_inheritable(False)
        end.setblocking(True)
    return ends, handles


def _end_job(job: int) -> None:
    """Kill its processes, and give them a second to let go of their files and ports."""
    api.terminate_job(job, _KILLED)
    accounts, deadline = api.JobAccounts(), time.monotonic() + 1.0
    while time.monotonic() < deadline:
        api.query_job(job, accounts.KIND, ctypes.byref(accounts), ctypes.sizeof(accounts), None)
        if not accounts.running:
            return
        time.sleep(0.005)


def take_ward(arguments: Sequence[str]) -> tuple[socket.socket, Ward]:
    """In a keeper that ``spawn`` started: its lifeline and its worker."""
    (lifeline, link), (job, process) = _take_over()
    return lifeline, _Job(link, job, process)


def join_keeper(arguments: Sequence[int | str]) -> socket.socket:
    """In a new worker. Returns its end of the queues."""
    global _keeper
    (link, queues), (stacks, keeper) = _take_over()
    _keeper = link, msvcrt.open_osfhandle(stacks, os.O_NOINHERIT)
    faulthandler.enable(_keeper[1])
    sockets.holders[queues] = api.Handle(keeper)
    return queues


def take_orders() -> None:
    """In a worker, once it handles ``STOP``."""
    assert _keeper is not None
    with contextlib.suppress(OSError):  # before any env is built, or a stop would be a kill
        _keeper[0].send(_LISTENING)
    threading.Thread(target=_obey, args=_keeper, name="keeper", daemon=True).start()


def _obey(link: socket.socket, stacks: int) -> None:
    with contextlib.suppress(OSError):
        while orders := link.recv(256):
            if _DUMP_STACK in orders:
                os.lseek(stacks, 0, os.SEEK_SET)
                faulthandler.dump_traceback(stacks)
            if _STOP in orders:
                signal.raise_signal(STOP)


def report_progress() -> None:
    """In a worker that is closing."""
    if _keeper:
        with contextlib.suppress(OSError):
            _keeper[0].send(_PROGRESS)


class _Job:
    """A worker in a job object."""

    def __init__(self, link: socket.socket, job: int, process: int) -> None:
        self._link, self._job, self._process = link, job, process
        self._is_linked, self._is_listening = True, False

    def wait(self, lifeline: socket.socket | None, seconds: float) -> tuple[bool, bool]:
        if not self._is_linked:  # the worker is on its way out
            _winapi.WaitForSingleObject(self._process, 50)
            seconds = 0
        ends = [end for end in (lifeline, self._is_linked and self._link) if end]
        ready = select.select(ends, (), (), seconds)[0] if ends else []
        news = b""
        if self._link in ready:
            with contextlib.suppress(OSError):
                news = self._link.recv(256)
            self._is_linked, self._is_listening = bool(news), self._is_listening or bool(news)
        return lifeline in ready, _PROGRESS in news

    def exit_code(self) -> int | None:
        if _winapi.WaitForSingleObject(self._process, 0) == _winapi.WAIT_TIMEOUT:
            return None
        return _winapi.GetExitCodeProcess(self._process)

    def is_orphaned(self) -> bool:
        return False  # nobody inherits the parent's end of the lifeline

    def stop(self) -> None:
        if self._is_listening:
            self._order(_STOP)
        else:  # it is still starting, and has nothing to close
            self.kill()

    def kill(self) -> None:
        api.terminate_job(self._job, _KILLED)

    def dump_stack(self) -> None:
        self._order(_DUMP_STACK)

    def finish(self, lifeline: socket.socket, report: bytes) -> None:
        _end_job(self._job)
        # A connection that is not closed in good order is reset, and loses what was not read.
        with contextlib.suppress(OSError), lifeline:
            lifeline.send(report)
            while lifeline.recv(256):
                pass

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(OSError):
            self._link.send(order)
