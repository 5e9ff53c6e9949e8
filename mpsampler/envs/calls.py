"""A call to an env that runs on another thread, and envs whose methods are async."""

import inspect
import itertools
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

from mpsampler.data.infos import snapshot

ASYNC_ADVICE = "An env with async methods needs concurrent_envs=True."


class PendingCall:
    """Made on one thread and ended on another, which then puts its env's row into ``wake``."""

    def __init__(self, row: int, function: Callable[[], object], wake: SimpleQueue[int]) -> None:
        self.function = function
        self.is_done = False
        self._row, self._wake = row, wake

    def end(self, value: object = None, error: BaseException | None = None) -> None:
        self._value, self._error = value, error
        self.is_done = True
        self._wake.put(self._row)

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._value


class _ThisThread(threading.local):
    #: On an env's own thread: runs a coroutine on the worker's event loop, and waits for it.
    run_coroutine: Callable[[Coroutine[object, None, object]], object] | None = None
    #: And gives the rest of its present call a whole ``step_timeout``.
    restart_clock: Callable[[], None] | None = None


this_thread = _ThisThread()


def awaited(result: object) -> Any:
    """What an env's method has returned, or will return if it is async."""
    if not inspect.iscoroutine(result):
        return result
    if this_thread.run_coroutine is None:
        result.close()
        raise TypeError(f"{result.__qualname__} is async. {ASYNC_ADVICE}")
    return this_thread.run_coroutine(result)


async def copied(coroutine: Coroutine[object, None, object]) -> object:
    """Envs on one event loop take turns, and so may share the arrays that they return."""
    return snapshot(await coroutine)


def is_async(env: Any) -> bool:
    return inspect.iscoroutinefunction(env.step) or inspect.iscoroutinefunction(env.reset)


def check_async(layers: list[Any], *, concurrent: bool) -> None:
    """Refuse an env, given from its outermost wrapper in, that nothing would await."""
    for wrapper, inner in itertools.pairwise(layers):
        module = type(wrapper).__module__
        if is_async(inner) and module.startswith(("gymnasium.wrappers", "pettingzoo.utils")):
            raise TypeError(
                f"{module.partition('.')[0]}'s {type(wrapper).__name__} cannot wrap "
                f"{type(inner).__name__}, whose methods are async. Build the env without make(), "
                f"and give a sampler max_episode_length in place of a TimeLimit. {ASYNC_ADVICE}"
            )
    if is_async(layers[0]) and not concurrent:
        raise TypeError(f"The reset or step of {type(layers[0]).__name__} is async. {ASYNC_ADVICE}")
