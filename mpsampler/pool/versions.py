"""Putting updates in force, and undoing those that turn out to be bad."""

from collections.abc import Iterable

from mpsampler.errors import WorkerError
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.pool.desired_state import DesiredState


class Versions:
    """The desired states that a pool may need.

    Attributes:
        current: What the next jobs are sent under.
        accepted: The latest that workers have worked under.
        restored: The state that an undoing went back to, until the workers have been held to it.
        failed_update: If the latest ``WorkerError`` came from taking an update, its serial number.
    """

    def __init__(self, state: DesiredState) -> None:
        self.current = self.accepted = self._before = state
        self.restored: DesiredState | None = None
        self.failed_update = 0
        self._confirmed: dict[int, DesiredState] = {}

    def propose(self, state: DesiredState) -> None:
        """Put a state in force, which is ``current`` with one request's updates."""
        self._before, self.current = self.current, state
        if self._before.policy not in (None, state.policy):  # the caller may have trained it since
            self._before.policy.undo = None

    def accept(self) -> None:
        # Not keeping the state before, whose parameters would outlast the next update.
        self.accepted = self._before = self.current
        self._confirmed.clear()
        if self.current.policy is not None:
            self.current.policy.undo = None

    def confirm(self, worker: int, state: DesiredState, workers: Iterable[int]) -> None:
        """A state is good once every worker has worked under it, or one has and all are alike."""
        self._confirmed[worker] = state
        if not state.is_uniform():
            every = [self._confirmed.get(other, self.accepted) for other in workers]
            state = min(every, key=lambda own: own.version)
        self.accepted = max(state, self.accepted, key=lambda own: own.version)
        self._confirmed = {
            w: s for w, s in self._confirmed.items() if s.version > self.accepted.version
        }

    def undo_if_to_blame(self, error: BaseException, *, envs_are_checked: bool = True) -> None:
        """After a request has failed. Its updates stay, unless they or the request were bad.

        The bad update may be from an earlier request, which was interrupted.
        """
        current, before, accepted, serial = (
            self.current,
            self._before,
            self.accepted,
            self.failed_update,
        )
        if isinstance(error, WorkerError):
            # A bad update that a later one has replaced needs no undoing.
            if not current.has(serial) or accepted.has(serial):
                return
            self.restore(accepted if before.has(serial) else before)
            error.add_note("The update was undone in every worker.")
            if before.has(serial):
                error.add_note(f"So were all others since agent version {accepted.version}.")
        elif isinstance(error, ValueError | TypeError) and not raised_by_signal_handler(error):
            is_earlier = not envs_are_checked and before.has_same_envs(current)
            self.restore(accepted if is_earlier else before)

    def restore(self, state: DesiredState) -> None:
        """Undo the updates since ``state``."""
        policy = self.current.policy
        self.restored = self.current = self._before = state
        if policy is not None and policy is not state.policy and policy.undo is not None:
            policy.undo()
