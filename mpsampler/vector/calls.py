"""Running a function on a vector env's envs, between their steps."""

from collections.abc import Callable, Mapping
from typing import Any

from mpsampler.ipc.memory.payload import freeze
from mpsampler.pool.barrier import Barrier
from mpsampler.pool.call_log import EnvCall
from mpsampler.vector.driver import OnAdapter
from mpsampler.vector.env_workers import EnvWorkers


class Call:
    """``function(env, *arguments[row])`` for some rows. ``EnvCall`` says what the keywords mean.

    It is frozen when it is made, so arguments that cannot be sent cost no episode. Arguments that
    are one object for all the envs are kept once.
    """

    def __init__(
        self,
        workers: EnvWorkers,
        function: Callable[..., object] | OnAdapter,
        arguments: Mapping[int, tuple[object, ...]],
        name: str = "",
        *,
        reads: bool = False,
        sets: bool = False,
    ) -> None:
        width, what, common = workers.width, "the arguments", None
        if len(set(map(id, arguments.values()))) == 1:
            common = freeze((function, dict(arguments)), what, workers.pool.segments)
        self._workers = workers
        self._by_worker: dict[int, EnvCall] = {}
        chosen = workers.choose(tuple(sorted({row // width for row in arguments})))
        for worker, envs in chosen.by_worker.items():
            every_row = (row for env in envs for row in range(env * width, (env + 1) * width))
            own = {row: arguments[row] for row in every_row if row in arguments}
            request = common or freeze((function, own), what)
            self._by_worker[worker] = EnvCall(
                request, name, reads, frozenset(own) if sets else None
            )

    def start(self) -> Barrier:
        """In a ``with workers`` block. It waits until the envs have moved; their results stay."""
        pool, calls = self._workers.pool, self._by_worker
        self._workers.finish()
        return Barrier(pool, calls, lambda worker: pool.call(worker, calls[worker]))

    def results(self) -> list[Any]:
        """One for each row, in their order. It holds the lock, and is a block of its own."""
        with self._workers.lock, self._workers:
            (barrier := self.start()).wait()
        return barrier.values()  # an exception in a call costs no episode
