"""Trainer classes and custom models by name. Built-in trainers are imported on first use."""

import pkgutil
from collections.abc import Callable
from typing import Any

_BUILT_IN = {
    "PPO": "mpsampler.train.algorithms.ppo:PPOTrainer",
    "DQN": "mpsampler.train.algorithms.dqn:DQNTrainer",
    "SAC": "mpsampler.train.algorithms.sac:SACTrainer",
    "ES": "mpsampler.train.algorithms.es:ESTrainer",
    "PG": "mpsampler.train.algorithms.pg:PGTrainer",
    "BC": "mpsampler.train.algorithms.bc:BCTrainer",
    "A3C": "mpsampler.train.algorithms.a3c:A3CTrainer",
    "APEX": "mpsampler.train.algorithms.apex:ApexTrainer",
    "script": "mpsampler.train.algorithms.script:ScriptTrainer",
    "MockFailing": "mpsampler.train.algorithms.mocks:FailingTrainer",
    "MockSaturating": "mpsampler.train.algorithms.mocks:SaturatingTrainer",
    "MockParameter": "mpsampler.train.algorithms.mocks:ParameterTrainer",
}
BUILT_IN_MODELS = {
    name: f"mpsampler.train.rllib.model_v2:{name}"
    for name in ("FullyConnectedNetwork", "TorchModelV2")
}
_RLLIB_NAMES = {
    "__fake": "MockFailing",
    "__sigmoid_fake_data": "MockSaturating",
    "__parameter_tuning": "MockParameter",
}
_registered: dict[str, type] = {}
_models: dict[str, Callable[..., Any]] = {}


def algorithms() -> list[str]:
    return [name for name in _BUILT_IN if name not in _RLLIB_NAMES.values()]


def add_trainer(name: str, trainer_class: type) -> None:
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in trainer, which checkpoints refer to by name.")
    _registered[name] = trainer_class


def find_trainer(name: str) -> type:
    if name in _registered:
        return _registered[name]
    if name not in _BUILT_IN and name not in _RLLIB_NAMES:
        known = ", ".join([*_BUILT_IN, *_registered])
        raise ValueError(f"Unknown trainer {name!r}. The known ones are {known}.")
    return built_in_class(_RLLIB_NAMES.get(name, name))


def built_in_class(name: str) -> type:
    """A built-in trainer by its name, or one of the models."""
    try:
        found: type = pkgutil.resolve_name((_BUILT_IN | BUILT_IN_MODELS)[name])
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            f'{name} needs torch. In a checkout of mpsampler, run: pip install ".[train]"'
        ) from None
    return found


def is_built_in(trainer_class: type) -> bool:
    return f"{trainer_class.__module__}:{trainer_class.__qualname__}" in _BUILT_IN.values()


def register_model(name: str, model: Callable[..., Any]) -> None:
    """Let ``name`` stand for ``model`` as the config key ``model.custom_model``."""
    if not isinstance(name, str) or not callable(model):
        raise TypeError(f"register_model takes a name and a model, not {name!r} and {model!r}.")
    _models[name] = model


class ModelCatalog:
    """Where RLlib's scripts look for ``register_model``."""

    register_custom_model = staticmethod(register_model)


def find_model(name: str) -> Callable[..., Any]:
    if name not in _models:
        known = f"The registered ones are {', '.join(_models)}." if _models else "None is."
        raise ValueError(f"No model is registered as {name!r} with register_model. {known}")
    return _models[name]


def name_of_model(model: Callable[..., Any]) -> str | None:
    return next((name for name, own in _models.items() if own is model), None)
