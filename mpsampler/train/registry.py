"""Trainer classes by name."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpsampler.train.trainer import Trainer

_BUILT_IN = {
    "PPO": "mpsampler.train.ppo:PPOTrainer",
    "DQN": "mpsampler.train.dqn:DQNTrainer",
    "ES": "mpsampler.train.es:ESTrainer",
    "MockFailing": "mpsampler.train.mocks:FailingTrainer",
    "MockSaturating": "mpsampler.train.mocks:SaturatingTrainer",
    "MockParameter": "mpsampler.train.mocks:ParameterTrainer",
}
_registered: dict[str, "type[Trainer]"] = {}


def register_trainer(name: str, trainer_class: "type[Trainer]") -> None:
    """Make ``get_trainer_class(name)`` return this subclass of ``Trainer``."""
    if not isinstance(name, str):
        raise TypeError(f"A trainer's name must be a string, not {name!r}.")
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "training_step")):
        raise TypeError(f"trainer_class must be a subclass of Trainer, not {trainer_class!r}.")
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in trainer, which checkpoints refer to by name.")
    _registered[name] = trainer_class


def get_trainer_class(name: str) -> "type[Trainer]":
    """The built-in or registered trainer of that name.

    Raises:
        ValueError: If there is none. It lists the known names.
        ImportError: If the trainer needs torch, and that is not installed.
    """
    if name in _registered:
        return _registered[name]
    if name not in _BUILT_IN:
        known = ", ".join([*_BUILT_IN, *_registered])
        raise ValueError(f"Unknown trainer {name!r}. The known ones are {known}.")
    return built_in_class(name)


def built_in_class(name: str) -> "type[Trainer]":
    try:
        found: type[Trainer] = pkgutil.resolve_name(_BUILT_IN[name])
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            f'{name} needs torch. In a checkout of mpsampler, run: pip install ".[train]"'
        ) from None
    return found


def is_built_in(trainer_class: type) -> bool:
    return f"{trainer_class.__module__}:{trainer_class.__qualname__}" in _BUILT_IN.values()
