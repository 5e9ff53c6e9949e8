"""The step exchange: the caller and its workers take turns at arrays in shared memory.

Each worker has a word for each group of its envs. A negative word makes it the worker's turn and a
positive one the caller's, and the size of the word carries a small number. Whoever has the turn
owns that worker's rows of the tables. So a turn takes no message, and only a bell for a side that
has gone to sleep.

What does not fit the tables goes in a *letter*. A letter carries its word, which its reader sets.
So a turn is never seen before its letter, and where memory is not shared, or writes are not
ordered, every turn is simply a letter.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from mpsampler.data.layout import Table
from mpsampler.ipc.memory.progress_counters import (
    ASLEEP,
    BEAT,
    PARENT_ASLEEP,
    TURN,
    WAITING,
    ProgressCounters,
)
from mpsampler.ipc.waiting import Doorbell, fence

GROUPS = 0, 1
#: A word that is nobody's turn, and one that is the worker's but asks nothing new of it.
IDLE, PENDING = 0, -1
_FIRST_REQUEST = -2

# What a sleeping parent waits for: any worker, or else all of one group.
_ANY, _ALL_OF_GROUP = 1, 2

#: Sets of tables, by number. It is replaced whenever one changes.
Tables = Mapping[int, tuple[Table | None, ...]]
_NO_TABLES: Tables = {}


def each_table(tables: Tables | None) -> list[Table]:
    return [table for own in tables.values() for table in own if table] if tables else []


class Letter(NamedTuple):
    """``tables`` are new ones for this group, from this turn on."""

    group: int
    word: int
    content: object = None
    tables: Tables | None = None


class Post(Protocol):
    """What the caller's end needs of a back end."""

    def ring(self, workers: list[int]) -> None: ...

    def send_letter(self, worker: int, letter: Letter) -> None: ...


class Exchange:
    """The caller's end.

    Attributes:
        words: By group, each worker's word.
        mail: By group and worker, the contents of the letters that the caller has yet to take.
        tables: What workers are given with their next job or turn.
        told: By group, the tables that each worker has.
        any_turn, all_turns: To wait for any worker's turn, or by group for every worker's.
    """

    def __init__(self, counters: ProgressCounters, post: Post, *, by_letter: bool) -> None:
        self.words = first, second = [counters.columns[TURN + group] for group in GROUPS]
        self.mail: list[dict[int, object]] = [{} for _ in GROUPS]
        self.tables = _NO_TABLES
        self.told: list[list[Tables | None]] = [[_NO_TABLES] * len(first) for _ in GROUPS]
        self.by_letter = by_letter
        self._post = post
        self._asleep, self._waiting = counters.columns[ASLEEP], counters.columns[WAITING]
        bell = functools.partial(Doorbell, cells=counters.rows[0], cell=PARENT_ASLEEP)
        self.any_turn = bell(lambda: max(first) > IDLE or max(second) > IDLE, code=_ANY)
        self.all_turns = [
            bell(_all_are_in(self.words[group]), code=_ALL_OF_GROUP + group) for group in GROUPS
        ]

    def give(self, group: int, workers: Collection[int], number: int = 0) -> None:
        """Give workers their turn, once their rows have been written."""
        words, word, told, tables = (
            self.words[group],
            _FIRST_REQUEST - number,
            self.told[group],
            self.tables,
        )
        for worker in workers:
            if told[worker] is tables and not self.by_letter:
                words[worker] = word
            else:
                self.send(group, worker, None, number)
        fence()
        if any(asleep := self._asleep):
            self._post.ring([worker for worker in workers if asleep[worker] == group + 1])

    def send(self, group: int, worker: int, content: object, number: int = 0) -> None:
        """Give a worker its turn with a letter."""
        tables = None if self.told[group][worker] is self.tables else self.tables
        self.words[group][worker], self.told[group][worker] = PENDING, self.tables
        self._post.send_letter(worker, Letter(group, _FIRST_REQUEST - number, content, tables))

    def receive(self, worker: int, letter: Letter) -> None:
        if letter.content is not None:
            self.mail[letter.group][worker] = letter.content
        self.words[letter.group][worker] = letter.word

    def join(self, worker: int, word: int) -> Tables | None:
        """A worker is given a job that takes turns. Returns the tables, if it lacks them."""
        lacks = any(told[worker] is not self.tables for told in self.told)
        for group in GROUPS:
            self.words[group][worker], self.told[group][worker] = word, self.tables
        return self.tables if lacks else None

    def leave(self, worker: int, *, forget_tables: bool = False) -> None:
        """A worker's job is over."""
        for group in GROUPS:
            # A job that has failed may not have taken its last letter, nor any tables in it.
            if forget_tables or self.words[group][worker] == PENDING:
                self.told[group][worker] = None
            self.words[group][worker] = IDLE
            self.mail[group].pop(worker, None)

    def awaited(self, busy: set[int]) -> set[int]:
        """The workers that have a job or a turn, and are not waiting for the caller."""
        return {
            worker
            for worker, (waiting, *words) in enumerate(zip(self._waiting, *self.words, strict=True))
            if (worker in busy or min(words) < IDLE) and not (waiting and words[waiting - 1] > IDLE)
        }


def _all_are_in(words: memoryview) -> Callable[[], bool]:
    return lambda: min(words) >= IDLE


class Link(Protocol):
    """What a worker's end needs of a back end."""

    def send(self, letter: Letter | None) -> None:
        """None rings the bell."""

    def receive(self, bell: Doorbell) -> Iterable[Letter]:
        """Wait for letters or for the bell's condition. It may return early.

        Raises:
            CancelledError: If the job is no longer wanted.
        """


class Port:
    """A worker's end.

    Attributes:
        tables: By group, the latest that the caller has sent.
    """

    def __init__(self, counters: ProgressCounters, worker: int, *, by_letter: bool) -> None:
        self.tables = [_NO_TABLES for _ in GROUPS]
        self._cells = cells = counters.rows[worker]
        self._first_workers_cells = counters.rows[0]
        self._by_letter = by_letter
        self._pid = os.getpid()
        self._all_are_in = [_all_are_in(counters.columns[TURN + group]) for group in GROUPS]
        self._bells = [
            Doorbell(_is_asked(cells, TURN + group), cells, ASLEEP, group + 1) for group in GROUPS
        ]
        self._letters: dict[int, Letter] = {}

    def open(self, link: Link, tables: Tables | None) -> None:
        """A job begins."""
        self._link = link
        self._letters.clear()
        self._cells[WAITING] = 0
        if tables is not None:
            self.tables = [tables for _ in GROUPS]

    def take(self, group: int) -> tuple[int, object]:
        """Wait for the turn. Returns the caller's number, and the content of any letter."""
        cells, letters, cell = self._cells, self._letters, TURN + group
        while (word := cells[cell]) > _FIRST_REQUEST and group not in letters:
            cells[WAITING] = group + 1
            for letter in self._link.receive(self._bells[group]):
                letters[letter.group] = letter
        cells[WAITING] = 0
        cells[BEAT] += 1
        if group not in letters:
            return _FIRST_REQUEST - word, None
        _, word, content, tables = letters.pop(group)
        if tables is not None:
            self.tables[group] = tables
        return _FIRST_REQUEST - word, content

    def give(self, group: int, number: int, content: object = None) -> None:
        """Give the caller its turn, with a positive number. ``IDLE`` leaves the group instead."""
        if content is not None or self._by_letter:
            self._cells[TURN + group] = PENDING
            self._link.send(Letter(group, number, content))
            return
        if os.getpid() != self._pid:  # user code forked, and its child has come back here
            os._exit(0)
        self._cells[TURN + group] = number
        fence()
        wanted = self._first_workers_cells[PARENT_ASLEEP]
        if wanted == _ANY or (wanted == _ALL_OF_GROUP + group and self._all_are_in[group]()):
            self._link.send(None)


def _is_asked(cells: memoryview, cell: int) -> Callable[[], bool]:
    return lambda: cells[cell] <= _FIRST_REQUEST
