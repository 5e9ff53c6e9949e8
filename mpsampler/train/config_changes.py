"""Noticing that a trainer's config was edited after it was built."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mpsampler.train.config_files import is_same, merge

Config = dict[str, Any]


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
        """Raises ``ValueError`` for a bad value, once: the config is then as it was."""
        config, before = self._config, self._in_force
        if is_same(config, before):
            return
        try:
            edits = self._translate(_differences(config, before), before)
            if refused := [key for key in _differences(edits, before) if key in self._fixed]:
                warnings.warn(
                    f"The change to trainer.config of {', '.join(map(repr, refused))} was undone, "
                    "as that is read only when a trainer is built. Build another with the new "
                    "config, and restore a checkpoint into it.",
                    stacklevel=3,
                )
            allowed = {key: value for key, value in edits.items() if key not in self._fixed}
            self._in_force = self._check(merge(before, allowed))
        finally:
            config.clear()
            config.update(merge(self._in_force, {}))


def _differences(new: Mapping[str, Any], old: Mapping[str, Any]) -> Config:
    """The parts of ``new`` that merging it over ``old`` would change."""
    found = {}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := _differences(value, old[key]):
                found[key] = inner
        elif key not in old or not is_same(value, old[key]):
            found[key] = value
    return found
