"""Trainer classes and custom models by name. Built-in trainers are imported on first use."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpsampler.train.trainer import Trainer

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
_registered: "dict[str, type[Trainer]]" = {}
_preprocessors: dict[str, type] = {}
_models: dict[str, Callable[..., Any]] = {}


def algorithms() -> list[str]:
    return [name for name in _BUILT_IN if name not in _RLLIB_NAMES.values()]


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
    """The built-in or registered trainer of that name. RLlib calls it ``get_agent_class``.

    Raises:
        ValueError: If there is none. It lists the known names.
        ImportError: If the trainer needs torch, and that is not installed.
    """
    if name in _registered:
        return _registered[name]
    if name not in _BUILT_IN and name not in _RLLIB_NAMES:
        known = ", ".join([*_BUILT_IN, *_registered])
        raise ValueError(f"Unknown trainer {name!r}. The known ones are {known}.")
    return built_in_class(_RLLIB_NAMES.get(name, name))


get_agent_class = get_trainer_class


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

    @staticmethod
    def register_custom_preprocessor(name: str, preprocessor_class: type) -> None:
        """Let ``name`` stand for a ``Preprocessor`` as ``model.custom_preprocessor``."""
        if not isinstance(name, str) or not hasattr(preprocessor_class, "transform"):
            raise TypeError(
                f"Give a name and a Preprocessor, not {name!r}, {preprocessor_class!r}."
            )
        _preprocessors[name] = preprocessor_class


def find_preprocessor(name: str) -> type:
    if name not in _preprocessors:
        raise ValueError(f"No preprocessor is registered as {name!r} with ModelCatalog.")
    return _preprocessors[name]


def find_model(name: str) -> Callable[..., Any]:
    if name not in _models:
        known = f"The registered ones are {', '.join(_models)}." if _models else "None is."
        raise ValueError(f"No model is registered as {name!r} with register_model. {known}")
    return _models[name]


def name_of_model(model: Callable[..., Any]) -> str | None:
    return next((name for name, own in _models.items() if own is model), None)
