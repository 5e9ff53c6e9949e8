"""Which of the policies in the parent have tables in the exchange, and how many rows."""

import itertools
from collections.abc import Collection

from mpsampler.data.fields import StepFields
from mpsampler.data.layout import Layout
from mpsampler.policies.remote import InferenceRequest, PolicyKey
from mpsampler.pool.exchange import GROUPS
from mpsampler.pool.pool import WorkerPool
from mpsampler.samplers.gathering import BatchFormat
from mpsampler.samplers.policy_tables import PolicyTables

_MOST_POLICIES = 8  # each holds up to three descriptors


class InferenceTables:
    """The policy of ordinary envs has the number 0, and a row for each env.

    A multi-agent policy gets a number when it is first asked for actions, and as many rows for
    each worker as it has been asked for, or one for each env. Workers may be using tables, so
    those are resized only between two calls.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self.by_number: dict[int, PolicyTables] = {}
        self._pool, self._exchange = pool, pool.exchange
        self._made_for: tuple[BatchFormat, bool, int] | None = None
        self._numbers: dict[tuple[PolicyKey, str], int] = {}
        self._unused_numbers = itertools.count(1)
        self._most_rows: dict[int, int] = {}  # by number, that one worker has asked for

    def prepare(self, form: BatchFormat, *, halves: bool) -> None:
        """Before a call. With ``halves``, each worker with several envs is in both groups."""
        if not (self._pool.backend.parallel and self._pool.backend.shares_memory):
            return
        wanted = form, halves, self._pool.interruptions  # one may have left anything half done
        if self._made_for != wanted:
            self.by_number, self._numbers, self._most_rows = {}, {}, {}
            if form.layout.shareable and not form.multi_agent:
                n_envs = [form.n_envs.get(worker, 0) for worker in self._workers()]
                self._add(0, form.fields, None, _sizes(n_envs, halves=halves))
            self._publish()
            self._made_for = wanted
        for key, number in list(self._numbers.items()):
            own = self.by_number[number]
            if not own.was_used:  # it may have left the map
                self._drop(key)
            elif self._most_rows[number] > max(own.sizes):
                own.lay_out(self._sizes_for(number))
        for own in self.by_number.values():
            own.prepare()

    def number_for(self, request: InferenceRequest, most_rows: int) -> int:
        """Of the tables for requests like this one, which has come by letter. It may have none."""
        if self._made_for is None or not self._made_for[0].multi_agent:
            return 0
        key = (request.policy_id, request.added), request.fields.describe()
        if key not in self._numbers:
            is_full = len(self._numbers) >= _MOST_POLICIES
            if is_full or request.leaving or not Layout(request.fields.columns).shareable:
                return 0
            number = next(self._unused_numbers)
            self._most_rows[number] = max(most_rows, *self._made_for[0].n_envs.values())
            blank = request._replace(states=None, calls=(), observations=None)
            self._add(number, request.fields, blank, self._sizes_for(number))
            self._publish()
            self._numbers[key] = number
        number = self._numbers[key]
        self._most_rows[number] = max(most_rows, self._most_rows[number])
        self.by_number[number].was_used = True
        return number

    def keep_only(self, policies: Collection[PolicyKey]) -> None:
        """Give up the tables of the others, which no running job can use."""
        for key in [key for key in self._numbers if key[0] not in policies]:
            self._drop(key)

    def _drop(self, key: tuple[PolicyKey, str]) -> None:
        number = self._numbers.pop(key)
        del self._most_rows[number], self.by_number[number]
        self._publish()

    def _add(
        self, number: int, fields: StepFields, request: InferenceRequest | None, sizes: list[int]
    ) -> None:
        self.by_number[number] = PolicyTables(number, fields, request, sizes, self._publish)

    def _publish(self) -> None:
        self._exchange.tables = {number: own.shared for number, own in self.by_number.items()}

    def _workers(self) -> range:
        return range(len(self._exchange.words[0]))

    def _sizes_for(self, number: int) -> list[int]:
        return _sizes([self._most_rows[number] for _ in self._workers()], halves=False)


def _sizes(counts: list[int], *, halves: bool) -> list[int]:
    """The rows of group 0, worker by worker, and then those of group 1."""
    return [
        (count + 1 - group) // 2 if halves and count > 1 else count * (worker % 2 == group)
        for group in GROUPS
        for worker, count in enumerate(counts)
    ]
