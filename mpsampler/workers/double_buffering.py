"""Stepping half of a worker's envs while the parent chooses the actions of the other half."""

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.data.worker_batch import WorkerBatch, join_infos
from mpsampler.policies.remote import InferenceRequest
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.exchange import GROUPS
from mpsampler.pool.protocol import Quota
from mpsampler.workers.inference import InferenceClient
from mpsampler.workers.stepper import Stepper


class DoubleBufferedStepper:
    """Drives two steppers over the same envs in turn, and gives what one stepper would have."""

    def __init__(self, first: Stepper, second: Stepper, client: InferenceClient) -> None:
        self._client = client
        self.envs, self.fields = first.envs, first.fields
        self.layout, self.last_layout = first.layout, first.last_layout
        self._halves = first, second
        first.partner, second.partner = second, first
        self._current = first

    @property
    def spec(self) -> EnvSpec:
        return self._halves[0].spec

    def abandon_episodes(self) -> None:
        for half in self._halves:
            half.abandon_episodes()

    def begin(self, quota: Quota, runner: PolicyRunner, target: list[Array] | None = None) -> None:
        self._runner = runner
        self._working: list[Stepper] = []  # a half's place here is its group in the exchange
        rows = [row for row, amount in enumerate(quota.amounts) if amount]
        middle, start = (len(rows) + 1) // 2, 0
        for half, own in zip(self._halves, (rows[:middle], rows[middle:]), strict=True):
            if not own:
                half.abandon_episodes()
                half.steps = half.nbytes = 0
                continue
            amounts = tuple(n * (own[0] <= row <= own[-1]) for row, n in enumerate(quota.amounts))
            stop = start + (len(target[0]) // len(rows) * len(own) if target else 0)
            half.begin(quota._replace(amounts=amounts), runner, _rows(target, start, stop))
            self._working.append(half)
            start = stop

    def run(self) -> None:
        client, waiting = self._client, dict(enumerate(self._working))
        for group in GROUPS:
            if group in waiting:
                self._ask(group, waiting[group])
            else:
                client.leave(group)
        while waiting:
            for group, half in list(waiting.items()):
                self._current = half
                half.advance(half.take_answer(client, group))
                if half.finished:
                    client.leave(group)
                    del waiting[group]
                else:
                    self._ask(group, half)

    def _ask(self, group: int, half: Stepper) -> None:
        self._current = half
        observations, rows = half.observe(), ... if half.active is None else half.active
        if not self._client.ask(group, observations, rows):
            own = [array[rows] for array in observations]
            self._client.send(group, InferenceRequest(None, self.fields, None, (), own))

    def finish(self) -> WorkerBatch:
        batches = [half.finish() for half in self._working]
        last = zip(*[batch.last_observations or () for batch in batches], strict=True)
        return WorkerBatch(
            sum(batch.steps for batch in batches),
            all(batch.placed for batch in batches),
            b"".join(batch.table for batch in batches),
            None,
            [np.concatenate(arrays) for arrays in last],
            *join_infos(batches),
        )

    def write(self, columns: list[Array]) -> None:
        start = 0
        for half in self._working:
            half.write([column[start : start + half.steps] for column in columns])
            start += half.steps

    def locate(self, row: int) -> str:
        return self._current.locate(row)


def _rows(arrays: list[Array] | None, start: int, stop: int) -> list[Array] | None:
    return arrays and [array[start:stop] for array in arrays]
