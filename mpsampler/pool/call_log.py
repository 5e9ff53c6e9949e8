"""The calls that have changed a worker's envs, kept so that rebuilt envs get the same changes."""

import hashlib
import heapq
from collections.abc import Callable
from typing import NamedTuple

from mpsampler.ipc.memory.payload import Payload
from mpsampler.pool.desired_state import EnvChange, WorkerState
from mpsampler.pool.protocol import Call, Called

_MOST_BYTES = 64 << 20
_ENTRY_BYTES = 1 << 10  # added for each call, which also bounds how many a new worker repeats
# A method that is found to do the same with this many different arguments is taken to always do so.
_ENOUGH_LOOKS = 8
_MOST_KNOWN = 256
#: gymnasium's and SB3's names for looking at an env. They may fill caches, which are no settings.
_READERS = frozenset({"render", "action_masks", "get_wrapper_attr", "has_wrapper_attr"})


class EnvCall(NamedTuple):
    """What the caller asks of one worker's envs.

    Attributes:
        name: Of the method or attribute, if the caller gave one.
        reads: Whether it is known to change nothing that rebuilt envs would need.
        sets: If it only sets the attribute ``name``, the envs in which it does.
    """

    request: Payload
    name: str = ""
    reads: bool = False
    sets: frozenset[int] | None = None


class CallLog:
    """One worker's. Unless the caller knows what a call does, the worker watches its envs.

    That takes time, so what it finds is remembered.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[EnvCall, bool]] = []  # with whether the envs had been reset
        self._nbytes = 0
        # A call may have read what an env update had set, so it needs that update even after the
        # desired state has dropped it for a later one. By serial number:
        self._updates: dict[int, EnvChange] = {}
        self._latest_updates: tuple[EnvChange, ...] = ()  # the latest call's, not yet counted
        #: The latest call that cannot be repeated, and the reason.
        self._gap: tuple[EnvCall, str] | None = None
        self._readers: dict[str, set[bytes]] = {}  # by name, digests of requests that only read
        self._changes: dict[str, int] = {}  # by name, how often it has changed the envs

    def must_watch(self, call: EnvCall) -> bool:
        return self._is_known_to_change(call) is None

    def _is_known_to_change(self, call: EnvCall) -> bool | None:
        if call.sets is not None:
            return True
        if call.reads or call.name in _READERS:
            return False
        if call.name and self._changes.get(call.name, 0) >= _ENOUGH_LOOKS:
            return True
        readers = self._readers.get(call.name, ())
        if (call.name and len(readers) >= _ENOUGH_LOOKS) or _digest(call) in readers:
            return False
        return None

    def add(
        self, call: EnvCall, job: Call, outcome: Called, updates: tuple[EnvChange, ...]
    ) -> None:
        """Note a call that was made after ``updates``, and what its worker found if it watched."""
        if self._entries and self._entries[-1][0] is call:  # an interrupt has it noted again
            return
        changed = outcome.changed
        if not job.watched:
            changed = self._is_known_to_change(call)
        elif changed:
            self._changes[call.name] = self._changes.get(call.name, 0) + 1
        # One that returns nothing is made for its effect, and so may have one next time.
        elif changed is not None and any(result is not None for result in outcome.results):
            if sum(map(len, self._readers.values())) >= _MOST_KNOWN:
                self._readers.clear()
            if not (call.name and call.name in self._changes):
                self._readers.setdefault(call.name, set()).add(_digest(call))
        if changed is None:
            self._gap = call, "its effect cannot be seen from Python"
        elif changed:
            if call.sets is None:
                self.hold(updates)
            self._append(call, job.after_reset)

    def hold(self, updates: tuple[EnvChange, ...]) -> None:
        """Keep the env updates that a call has seen. They count once the state has dropped them."""
        in_force = set(map(_serial_of, updates))
        for change in self._latest_updates:
            if _serial_of(change) not in in_force:
                self._updates[_serial_of(change)] = change
                self._nbytes += _ENTRY_BYTES + change.payload.nbytes
        self._latest_updates = updates

    def add_failed(self, call: EnvCall, job: Call, *, changed: bool) -> None:
        if changed if job.watched else self._is_known_to_change(call):
            self._gap = call, "it raised on the way"

    def _append(self, call: EnvCall, after_reset: bool) -> None:
        # A call that found a value already set would now change it.
        self._readers = {
            name: digests
            for name, digests in self._readers.items()
            if name and name != call.name and len(digests) >= _ENOUGH_LOOKS
        }
        entries, index = self._entries, len(self._entries)
        while call.sets is not None and index and (sets := entries[index - 1][0].sets) is not None:
            index -= 1
            if entries[index][0].name == call.name and sets <= call.sets:
                self._nbytes -= _cost(entries.pop(index)[0])
        entries.append((call, after_reset))
        self._nbytes += _cost(call)
        # The envs hold each attribute's latest value, so that much can be kept here too.
        if self._nbytes > _MOST_BYTES:
            latest: dict[object, EnvCall]
            latest = {(own.name, own.sets): own for own, _ in entries if own.sets}
            if self._nbytes - sum(map(_cost, latest.values())) > _MOST_BYTES:
                last = next((own for own, _ in reversed(entries) if not own.sets), None)
                self.keep([e for e in entries if latest.get((e[0].name, e[0].sets)) is e[0]])
                if last is not None:
                    self._gap = last, f"such calls outgrew the {_MOST_BYTES >> 20} MB that are kept"

    def forget_before(self, serial: int) -> None:
        """The envs have been replaced by an update with this serial number."""
        if self._entries and self._entries[0][0].request.serial < serial:
            self._keep_updates(lambda own: own >= serial)
            self.keep([own for own in self._entries if own[0].request.serial > serial])

    def forget(self, serial: int) -> None:
        """Give up a call, or an update that only calls need, that failed when it was repeated."""
        self._keep_updates(lambda own: own != serial)
        self.keep([own for own in self._entries if own[0].request.serial != serial])

    def forget_updates_after(self, serial: int) -> None:
        """They have been undone."""
        self._keep_updates(lambda own: own <= serial)

    def _keep_updates(self, is_kept: Callable[[int], bool]) -> None:
        self._updates = {serial: own for serial, own in self._updates.items() if is_kept(serial)}
        self._latest_updates = tuple(c for c in self._latest_updates if is_kept(_serial_of(c)))

    def keep(self, entries: list[tuple[EnvCall, bool]]) -> None:
        if all(call.sets is not None for call, _ in entries):
            self._updates, self._latest_updates = {}, ()
        of_updates = sum(_ENTRY_BYTES + own.payload.nbytes for own in self._updates.values())
        self._entries, self._nbytes = entries, of_updates + sum(_cost(call) for call, _ in entries)

    def gap(self, since: int) -> str | None:
        """What envs that were replaced at ``since`` would lack if rebuilt."""
        if self._gap is None or self._gap[0].request.serial < since:
            return None
        call, reason = self._gap
        what = f"the call of {call.name}" if call.name else "a call"
        return f"what {what} may have changed in them, because {reason}"

    def take_gap(self, since: int) -> str | None:
        """Like ``gap``, but it is told once."""
        if gap := self.gap(since):
            self._gap = None
        return gap

    def lasting(self, since: int) -> list[tuple[EnvCall, bool]]:
        """The calls since a replacement, each with whether the envs had been reset before it."""
        return [entry for entry in self._entries if entry[0].request.serial > since]

    def env_changes(self, state: WorkerState) -> list[EnvChange]:
        """The state's, and among them the earlier ones that calls have seen."""
        since, latest = state.replaced_at(), state.holdings()[2]
        own = set(map(_serial_of, state.envs))
        seen = sorted((*self._updates.values(), *self._latest_updates), key=_serial_of)
        dropped = [c for c in seen if since < _serial_of(c) < latest and _serial_of(c) not in own]
        return list(heapq.merge(state.envs, dropped, key=_serial_of))

    def among(self, state: WorkerState) -> tuple[Payload | Call, ...]:
        """The env updates and calls that new envs need, in the order in which they were made."""
        updates: list[Payload | Call] = [change.payload for change in self.env_changes(state)]
        calls = [Call(call.request, reset) for call, reset in self.lasting(state.replaced_at())]
        # The first makes the envs, even if it has replaced a task that came before some calls.
        return (*updates[:1], *heapq.merge(updates[1:], calls, key=_serial))


def _serial(item: Payload | Call) -> int:
    return (item.request if isinstance(item, Call) else item).serial


def _serial_of(change: EnvChange) -> int:
    return change.payload.serial


def _cost(call: EnvCall) -> int:
    return _ENTRY_BYTES + call.request.nbytes


def _digest(call: EnvCall) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for frame in call.request.frames():
        digest.update(frame)
    return digest.digest()
