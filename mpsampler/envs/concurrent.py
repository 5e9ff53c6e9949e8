"""Ordinary envs that wait side by side."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpsampler.data.infos import InfoLog, snapshot
from mpsampler.data.nest import Array
from mpsampler.envs.calls import copied, is_async
from mpsampler.envs.env_list import EnvList, TakesInfos
from mpsampler.envs.group import End
from mpsampler.envs.recording import Recording
from mpsampler.envs.threads import EnvThreads


class ConcurrentEnvs(EnvList):
    """Steps and resets are started first. ``EnvList``'s loops then take and check the results.

    ``step`` and ``reset`` start whichever of their rows have not been started.
    """

    threads: EnvThreads

    def __init__(
        self,
        envs: Sequence[object],
        max_episode_length: int | None,
        recording: Recording,
        threads: EnvThreads,
    ) -> None:
        super().__init__(envs, max_episode_length, recording)
        self.threads = threads
        #: Whether ``step`` only takes results, and into the same ``observations``, since other
        #: envs' are still in use.
        self.steps_in_place = False
        self._stepped = self._reset = [_Results(threads, row) for row in range(self.n)]
        for row, env in enumerate(envs):
            self._put(row, env)

    @property
    def broken(self) -> bool:
        return super().broken or bool(self.threads.stuck)

    def _put(self, row: int, env: object) -> None:
        self.envs[row] = env
        if is_async(env):
            self.threads.move_to_loop(row)

    def start_steps(self, actions: Any, rows: Iterable[int]) -> None:
        """``actions[row]`` is each env's to keep."""
        for row in rows:
            if row not in self.threads.calls:
                step = self._recorded(self.envs[row]).step
                self._start(row, functools.partial(step, actions[row]))

    def start_resets(self, rows: Iterable[int]) -> None:
        for row in rows:
            if row not in self.threads.calls:
                self._start(row, functools.partial(self.envs[row].reset, **self._keywords(row)))

    def _start(self, row: int, method: Callable[[], object]) -> None:
        def call() -> object:
            if inspect.iscoroutine(result := method()):
                return copied(result)
            try:
                return snapshot(result)  # until it is taken, other envs run, and may write to it
            except TypeError:  # such as a memoryview, which only the space's checks can read
                return result

        self.threads.start(row, call)

    def forget_episodes(self) -> None:
        self.threads.settle()
        super().forget_episodes()

    def reset(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        self.start_resets(rows)
        return super().reset(rows)

    def step(
        self, actions: list[Array], rows: Sequence[int], infos: InfoLog, position: int
    ) -> tuple[Any, list[End]]:
        if not self.steps_in_place:
            return super().step(actions, rows, infos, position)
        return super().step_in_place(dict.fromkeys(rows), rows, infos, position)

    def step_in_place(
        self, actions: Any, rows: Sequence[int], infos: TakesInfos, position: int
    ) -> tuple[list[float], list[End]]:
        self.start_steps(actions, rows)
        return super().step_in_place(actions, rows, infos, position)


class _Results:
    """Stands in for an env whose call has been started with these very arguments."""

    def __init__(self, threads: EnvThreads, row: int) -> None:
        self._threads, self._row = threads, row

    def step(self, action: object) -> object:
        return self._threads.result(self._row)

    def reset(self, **keywords: object) -> object:
        return self._threads.result(self._row)
