"""Noticing that a trainer's config was edited after it was built."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

from mpsampler.train.config.files import differences, is_same, merge
from mpsampler.train.config.keys import ConfigError, yielding_schedules

Config = dict[str, Any]
_FRAGMENT_KEYS = "rollout_fragment_length", "sample_batch_size"


class ConfigWatcher:
    """Lets edits of ``config`` take effect, or undoes them with a warning.

    Args:
        fixed: The keys that are read only when the trainer is built.
        translate: From edits, and the config before them, to edits in our own keys.
        check: Returns a whole config with its values checked and converted.
    """

    def __init__(
        self,
        config: Config,
        fixed: Collection[str],
        translate: Callable[[Config, Config], Config],
        check: Callable[[Config], Config],
    ) -> None:
        self._config, self._in_force = config, merge(config, {})
        self._fixed, self._translate, self._check = fixed, translate, check

    def apply(self) -> None:
        """Take the edits since the last call. A bad one must not stop a run, or its save."""
        config = self._config
        if is_same(config, self._in_force):
            return
        edits = differences(config, self._in_force)
        try:
            problems = self._take(edits)
        except ConfigError as error:
            every = f" That includes all of {list(edits)}." if len(edits) > 1 else ""
            problems = [f"The change to trainer.config was undone. {error}{every}"]
        config.update(merge(self._in_force, {}))
        for key in config.keys() - self._in_force.keys():
            del config[key]
        for problem in problems:
            warnings.warn(problem, stacklevel=3)

    def set_within(self, key: str, values: Config) -> None:
        """The trainer's own change to items of the dict under ``key``, which is not undone."""
        self._in_force[key] |= values
        self._config[key] = merge(self._in_force[key], {})

    def _take(self, edits: Config) -> list[str]:
        before = self._in_force
        # Given as if chosen, so that a new train_batch_size is shared among the envs that exist.
        envs = {"num_envs_per_worker": before["num_envs_per_worker"]}
        pace = {key: before[key] for key in before.keys() & {"updates_per_step"}}
        # A fragment's length is translated alone, so that it changes neither the pace of updates
        # nor the size of a batch that was asked for.
        lengths = {key: value for key, value in edits.items() if key in _FRAGMENT_KEYS}
        others = {key: value for key, value in edits.items() if key not in _FRAGMENT_KEYS}
        first = self._translate(pace | lengths, before)
        edits = differences(first | self._translate(envs | others, before), before)
        allowed = {key: value for key, value in edits.items() if key not in self._fixed}
        self._in_force = self._check(merge(yielding_schedules(before, allowed), allowed))
        return [
            f"The change to trainer.config[{key!r}] was undone, as that key is read only when a "
            "trainer is built. Build another with the new config, and restore a checkpoint into it."
            for key in edits
            if key not in allowed
        ]
