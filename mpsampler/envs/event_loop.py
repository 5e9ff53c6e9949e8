"""A worker's event loop, with a task for each async env."""

import asyncio
import contextvars
import inspect
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from mpsampler.envs.calls import PendingCall

P = ParamSpec("P")
T = TypeVar("T")


class _ThreadForEachCall(ThreadPoolExecutor):
    """For ``asyncio.to_thread``, whose own pool lets few envs wait, and holds up an exit."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class EventLoop:
    """It runs on a thread of its own, so that envs go on waiting while the policy acts.

    All of an env's calls run in one task, because some clients must be closed by the task that
    opened them. The public methods may be called from any thread.
    """

    def __init__(self) -> None:
        # Made on the main thread, Windows' loop would have signals written to its socket for ever.
        self._loop = _ThreadForEachCall().submit(asyncio.new_event_loop).result()
        self._loop.set_default_executor(_ThreadForEachCall())
        self._stopping = asyncio.Event()
        # Only the loop's thread changes these.
        self._inboxes: dict[int, asyncio.Queue[PendingCall | None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself holds them weakly
        self._busy: dict[int, asyncio.Task[None]] = {}
        self.thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._run], name="envs", daemon=True
        )
        self.thread.start()

    def submit(self, row: int, call: PendingCall | None) -> None:
        """None ends the env's task after its earlier calls. Later ones get a new task."""
        self._loop.call_soon_threadsafe(self._put, row, call)

    def cancel_calls(self) -> None:
        # In two hops, so that the calls that have just been submitted start first.
        self._loop.call_soon_threadsafe(self._loop.call_soon, self._cancel)

    def stop(self) -> None:
        """Cancel whatever still runs, and close the loop."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    def stack(self, row: int) -> list[str]:
        """The lines of the env's chain of awaits."""
        task, frames = self._busy.get(row), []
        awaitable: Any = task and task.get_coro()
        while frame := getattr(awaitable, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaitable = awaitable.cr_await
        return traceback.StackSummary.extract(frames).format()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def _put(self, row: int, call: PendingCall | None) -> None:
        if row not in self._inboxes:
            self._inboxes[row] = asyncio.Queue()
            self._tasks.add(task := asyncio.create_task(self._serve(row, self._inboxes[row])))
            task.add_done_callback(self._tasks.discard)
        (self._inboxes[row] if call else self._inboxes.pop(row)).put_nowait(call)

    def _cancel(self) -> None:
        for task in self._busy.values():
            task.cancel()

    async def _serve(self, row: int, inbox: asyncio.Queue[PendingCall | None]) -> None:
        task = asyncio.current_task()
        assert task is not None
        while call := await inbox.get():
            self._busy[row] = task
            try:
                result = call.function()
                call.end(await result if inspect.iscoroutine(result) else result)
            except asyncio.CancelledError as cancelled:
                task.uncancel()
                error = RuntimeError("the env's coroutine was cancelled.")
                error.__cause__ = cancelled
                call.end(error=error)
            except BaseException as error:
                call.end(error=error)
            self._busy.pop(row, None)
