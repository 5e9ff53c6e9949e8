"""A trainer class's config keys, and turning what a user gives into a whole config."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

from mpsampler.train import registry
from mpsampler.train.config import presets
from mpsampler.train.config.files import check_size, differences, merge
from mpsampler.train.config.keys import (
    COMMON_DEFAULTS,
    COMMON_LIVE_KEYS,
    COMMON_OPEN_KEYS,
    COMMON_RULES,
    ConfigError,
    Rule,
    checked,
    evaluation_settings,
    one_of,
    resolve,
)
from mpsampler.train.rllib import keys as rllib

_log = logging.getLogger("mpsampler")


class Configurable:
    """Each subclass's defaults, open keys, rules and live keys add to those of its bases."""

    name: ClassVar[str] = "Trainer"
    default_config: ClassVar[dict[str, Any]] = COMMON_DEFAULTS
    open_keys: ClassVar[tuple[str, ...]] = COMMON_OPEN_KEYS

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES
    #: The keys that the algorithm reads at each use, so that a later change takes effect.
    _live_keys: ClassVar[tuple[str, ...]] = COMMON_LIVE_KEYS

    def __init_subclass__(cls) -> None:
        base: Any = super(cls, cls)
        cls.default_config = merge(base.default_config, cls.default_config)
        cls.open_keys = tuple(dict.fromkeys((*base.open_keys, *cls.open_keys)))
        cls._live_keys = (*base._live_keys, *cls._live_keys)
        cls._rules = base._rules | cls._rules
        if cls.name == Configurable.name:
            cls.name = cls.__name__

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return rllib.without_stray_keys(cls.default_config)

    @classmethod
    def _translate(cls, given: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
        kept, ignored = rllib.without_ignored(given, base)
        if ignored:
            _log.warning("These keys of RLlib's have no effect here: %s.", ", ".join(ignored))
        return rllib.translate(kept, base, algorithm=getattr(cls._built_in_base(), "name", None))

    @classmethod
    def _resolve(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults, then the preset, then ``given``; all checked."""
        if not isinstance(given, Mapping):
            raise ConfigError(f"A config must be a dict, not {reprlib.repr(given)}.")
        try:
            check_size(given)
        except ValueError as error:
            raise ConfigError(f"The config is refused, as {error}") from None
        base = defaults = cls._defaults()
        preset, applied = given.get("preset", defaults["preset"]), given.get("applied_preset")
        if applied is not None and applied != preset:
            raise ConfigError(
                f"The config already has the values of the preset {applied!r}, so its 'preset' "
                f"cannot become {preset!r}. Give only the keys that are to change."
            )
        if applies := preset is not None and applied is None:
            checked("preset", preset, one_of(*presets.PRESETS))
            if "applied_preset" in given:  # a copy of the defaults, whose edits alone are chosen
                given = differences(given, defaults)
            base = merge(defaults, presets.preset_config(preset, cls.name, {}))
        own = cls._translate(given, base)
        if applies:
            own = merge(presets.preset_config(preset, cls.name, own), own)
            own["applied_preset"] = preset
        others = rllib.known_keys(defaults)
        try:
            config = resolve(defaults, own, cls.open_keys, cls._rules, other_names=others)
        except ConfigError as error:
            raise ConfigError(rllib.with_given_name(str(error), given)) from None
        evaluation_settings(config)
        return config

    @classmethod
    def _built_in_base(cls) -> Any:
        return next(filter(registry.is_built_in, cls.__mro__), None)

    @classmethod
    def _fixed_keys(cls) -> set[str]:
        """Of a user's subclass, only the keys that our own code reads are known to be fixed."""
        ours = cls._built_in_base()
        keys = ours.default_config.keys() if ours else COMMON_DEFAULTS.keys() - {"lr", "gamma"}
        return set(keys) - set(cls._live_keys)


def with_layout(given: Mapping[str, Any], layout: Mapping[str, int]) -> dict[str, Any]:
    """A config with the numbers of workers and envs that a list or a vector env has."""
    config = rllib.without_ignored(given, {})[0]  # which have been named once
    for key, count in layout.items():
        if max(config.setdefault(key, count), 1) != count:
            raise ConfigError(
                f"The config key {key!r} is {config[key]}, but the env that was given makes it "
                f"{count}. Leave it out."
            )
    return config
