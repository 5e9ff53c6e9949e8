"""The checkpoints that a run keeps so that a kill loses little."""

import contextlib
from pathlib import Path
from time import monotonic

from mpsampler.errors import one_line
from mpsampler.train.saving import checkpoints
from mpsampler.train.trainer import Trainer

_LEAST_SECONDS = 10.0
#: Training lasts this many times as long as the save before it, which limits saving to 2%.
_TRAINING_PER_SAVING = 50
#: The one before the latest stays, as another program may have just begun to read it.
_KEPT = 2


class RecentCheckpoints:
    """Saves now and then, and removes only what it has saved itself."""

    def __init__(self, trainer: Trainer, out: Path) -> None:
        self._trainer, self._out = trainer, out
        self._saved: list[Path] = []
        self._due = monotonic()

    def renew(self) -> str | None:
        """Save if it is time to. A disk that refuses need not end the run, so that is returned."""
        if (started := monotonic()) < self._due:
            return None
        try:
            self._saved.append(Path(self._trainer.save(self._out)))
        except OSError as error:
            return f"Cannot save in {self._out}: {error.strerror or one_line(error)}."
        finally:
            now = monotonic()
            self._due = now + max(_LEAST_SECONDS, _TRAINING_PER_SAVING * (now - started))
        self.discard(keep=_KEPT)
        return None

    def discard(self, keep: int = 0) -> None:
        """Call it once there is a later checkpoint."""
        while len(self._saved) > keep:
            with contextlib.suppress(OSError):  # the user may have moved it
                checkpoints.remove(self._saved.pop(0))
