"""The actions of a vector env's ``send``, which wait until their workers are idle."""

from collections.abc import Sequence
from typing import Any

from mpsampler.data.nest import Array
from mpsampler.ipc.memory.payload import freeze
from mpsampler.vector.env_workers import EnvWorkers


class ActionQueue:
    def __init__(self, workers: EnvWorkers) -> None:
        self._workers = workers
        #: By worker and env: the type code of an action in shared memory, or the action in a tuple.
        self._waiting: dict[int, dict[int, Any]] = {}

    def add(self, envs: list[int], actions: Array | Sequence[Any]) -> None:
        """Take actions that nobody else holds, for envs that are not stepping."""
        shared, worker_of = self._workers.shared, self._workers.worker_of
        kept: list[Any]
        if shared and (code := shared.put_actions(actions, envs)):
            kept = [code] * len(envs)
        else:
            kept = [(action,) for action in actions]
        for env, own in zip(envs, kept, strict=True):
            self._waiting.setdefault(worker_of[env], {})[env] = own
        self._send()

    def wait_for(self, count: int) -> None:
        """Keep the workers busy until that many envs are ready."""
        workers = self._workers
        if self._waiting:  # a worker that has finished may have more to do
            workers.poll(0)
            self._send()
        while len(workers.ready) < count:
            workers.poll()
            if self._waiting:
                self._send()

    def finish(self) -> None:
        """Wait until every action has been taken."""
        while self._waiting:
            self._workers.wait()
            self._send()
        self._workers.wait()

    def clear(self) -> None:
        self._waiting.clear()

    def _send(self) -> None:
        workers = self._workers
        for worker in list(self._waiting):
            if not workers.is_busy(worker):
                actions = self._waiting.pop(worker)
                code, *others = actions.values()
                alike = type(code) is str and others.count(code) == len(others)
                workers.step(
                    worker, list(actions), code if alike else self._frozen(worker, actions)
                )

    def _frozen(self, worker: int, actions: dict[int, Any]) -> Any:
        shared, first = self._workers.shared, self._workers.envs_of[worker].start
        by_row = {
            env - first: shared.actions(kept)[env] if shared and type(kept) is str else kept[0]
            for env, kept in actions.items()
        }
        return freeze(by_row, "the actions")
