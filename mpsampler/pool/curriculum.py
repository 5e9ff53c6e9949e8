"""The env updates that have come through streams, and that envs take at their next episode."""

from dataclasses import dataclass

from mpsampler.caller.context import CallerContext
from mpsampler.pool.desired_state import DesiredState, WorkerState
from mpsampler.pool.protocol import WAITING_UPDATE, Updates
from mpsampler.pool.records import WorkerRecord
from mpsampler.pool.versions import Versions


@dataclass
class Curriculum:
    """A bad one may show only after many batches, so it cannot be undone by itself.

    Attributes:
        before: The state before the first of them.
        latest: The serial number of the last of them.
        is_open: Whether all env updates since ``before`` are of this kind.
    """

    before: DesiredState
    latest: int = 0
    is_open: bool = True

    def complete(
        self,
        updates: Updates,
        record: WorkerRecord,
        own: WorkerState,
        registry: CallerContext | None,
    ) -> Updates:
        """Like the record's. But envs that are running take the updates at their next episode."""
        updates = updates._replace(at_next_episode=not updates.rebuild)
        return record.complete(updates, own, registry)._replace(outline=record.outline[0])

    def is_to_blame(self, serial: int, state: DesiredState) -> bool:
        """For a failure while taking the update with this serial number."""
        first = max(own.holdings()[2] for own in self.before.workers)
        held = {change.payload.serial for own in state.workers for change in own.envs}
        return serial == WAITING_UPDATE or (serial in held and first < serial <= self.latest)

    def undo_if_to_blame(self, versions: Versions) -> bool:
        """After a ``WorkerError``, which has not been laid to a later update."""
        if not self.is_to_blame(versions.failed_update, versions.current):
            return False
        versions.accepted = self._with_earlier_envs(versions.accepted)
        versions.restore(self._with_earlier_envs(versions.current))
        return True

    def _with_earlier_envs(self, state: DesiredState) -> DesiredState:
        pairs = zip(self.before.workers, state.workers, strict=True)
        workers = tuple(old._replace(agent=own.agent, params=own.params) for old, own in pairs)
        return state._replace(workers=workers, envs_serial=self.before.envs_serial)
