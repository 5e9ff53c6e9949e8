"""RLlib's config keys, translated into ours."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from mpsampler.train import registry
from mpsampler.train.config.files import is_same, merge
from mpsampler.train.config.keys import (
    ConfigError,
)
from mpsampler.train.experience.callbacks import as_functions
from mpsampler.train.rllib.derived import Config, derivations, looked_up, one_update_a_round

_log = logging.getLogger("mpsampler")

#: Keys that differ only in name. Each applies to the trainers that have the keys on the right.
_RENAMED = {
    "sample_batch_size": "rollout_fragment_length",
    "sgd_minibatch_size": "minibatch_size",
    "num_sgd_iter": "num_epochs",
    "lambda": "gae_lambda",
    "timesteps_per_iteration": "min_timesteps_per_iteration",
    "min_time_s_per_reporting": "min_iter_time_s",
    "min_time_s_per_iteration": "min_iter_time_s",
    "metrics_num_episodes_for_smoothing": "metrics_smoothing_episodes",
    "exploration_final_eps": "final_epsilon",
    "exploration_config.initial_epsilon": "initial_epsilon",
    "exploration_config.final_epsilon": "final_epsilon",
    "exploration_config.epsilon_timesteps": "epsilon_timesteps",
    "grad_norm_clipping": "grad_clip",
    "episodes_per_batch": "population_size",
    "stepsize": "lr",
    "q_model_config": "Q_model",
    "policy_model_config": "policy_model",
    "vf_share_layers": "model.vf_share_layers",
    "model.fcnet_hiddens": "model.hidden_sizes",
    "model.fcnet_activation": "model.activation",
    "model.lstm_use_prev_action_reward": "model.lstm_use_prev_action model.lstm_use_prev_reward",
    "model.custom_options": "model.custom_model_config",
}
#: Switches for what is not offered, with the values that ask for what is done here anyway.
_ONLY: dict[str, tuple[Any, ...]] = {
    "framework": ("torch",),
    "use_gae": (True,),
    "use_critic": (True,),
    "clip_actions": (True,),
    "normalize_actions": (True,),
    "shuffle_sequences": (True,),
    "synchronize_filters": (True,),
    "soft_horizon": (False,),
    "no_done_at_end": (False,),
    "ignore_worker_failures": (False,),
    "clip_rewards": (None, False),
    "kl_coeff": (0,),
    "worker_side_prioritization": (False,),
    "use_state_preprocessor": (False,),
    "noisy": (False,),
    "num_atoms": (1,),
    "sample_async": (False,),
    "monitor": (False,),
    "render_env": (False,),
    "record_env": (False,),
    "remote_worker_envs": (False,),
    "num_gpus_per_worker": (0,),
    "input_evaluation": ([], (), None),
    "model.free_log_std": (True,),
}
#: By the start of a key: the switch without which it does nothing, and RLlib's default for that.
_SWITCHES = {"prioritized_replay_": ("prioritized_replay", True), "kl_target": ("kl_coeff", 0.2)}
#: By algorithm: keys that RLlib does not read for it, though they would change something here.
_UNREAD: dict[str | None, tuple[str, ...]] = {
    "A3C": ("train_batch_size",),
    "SAC": ("model.fcnet_hiddens", "model.fcnet_activation"),
    "APEX": (
        *("exploration_final_eps", "exploration_fraction", "schedule_max_timesteps"),
        *(f"exploration_config.{key}" for key in ("initial_epsilon", "final_epsilon")),
        "exploration_config.epsilon_timesteps",
    ),
}
_EXPLORATION: dict[str | None, str] = {"DQN": "EpsilonGreedy", "APEX": "PerWorkerEpsilonGreedy"}
#: Keys about Ray's resources, TensorFlow, or other machinery that does not exist here.
_IGNORED = (
    *("compress_observations", "output_compress_columns", "log_sys_usage"),
    *("num_cpus_per_worker", "num_cpus_for_driver", "memory", "memory_per_worker"),
    *("object_store_memory", "collect_metrics_timeout", "simple_optimizer", "use_pytorch"),
    *("eager", "eager_tracing", "tf_session_args", "local_tf_session_args"),
    *("create_env_on_driver", "disable_env_checking", "noise_size"),
)
_OFF_IF_NONE = (
    *("exploration_config", "min_time_s_per_reporting", "min_time_s_per_iteration"),
    *("preprocessor_pref", "model.custom_preprocessor"),
)
_SECTIONS = "model", "exploration_config"


def without_ignored(given: Config, defaults: Config) -> tuple[dict[str, Any], list[str]]:
    """``given`` without the keys that cannot matter, and the names of those."""
    ignored = [key for key in given if key in _IGNORED and key not in defaults]
    kept = {key: value for key, value in given.items() if key not in ignored}
    if isinstance(evaluation := kept.get("evaluation_config"), Mapping):
        kept["evaluation_config"], more = without_ignored(evaluation, {})
        ignored += [f"evaluation_config.{key}" for key in more]
        kept["evaluation_config"].pop("input_evaluation", None)
        if is_same(evaluation.get("input"), "sampler"):  # evaluation always steps an env
            del kept["evaluation_config"]["input"]
        if is_same(evaluation.get("exploration_final_eps"), 0):  # the older way to ask for greedy
            for key in "exploration_final_eps", "exploration_fraction":
                kept["evaluation_config"].pop(key, None)
            kept["evaluation_config"].setdefault("explore", False)
    return kept, ignored


def without_stray_keys(defaults: Config) -> dict[str, Any]:
    """RLlib's scripts edit a shallow copy of the defaults, which puts their keys in ``model``."""
    stray = {*_RENAMED, *_ONLY, "model.custom_preprocessor"}
    model = {key: x for key, x in defaults["model"].items() if f"model.{key}" not in stray}
    return {**defaults, "model": model}


def with_given_name(message: str, given: Config) -> str:
    """An error about one of our keys also says what the user called it."""
    for key in _flat(given):
        if any(repr(own) in message for own in _RENAMED.get(key, "").split()):
            return f"{message} It was given as {key!r}."
    return message


def with_their_model_keys(model: Config) -> dict[str, Any]:
    """The config under ``model`` with RLlib's names too, for a custom model that reads them."""
    pairs = [
        (key.partition("model.")[2], own.partition("model.")[2]) for key, own in _RENAMED.items()
    ]
    return {**model, **{theirs: model[own] for theirs, own in pairs if theirs and own in model}}


def known_keys(defaults: Config) -> list[str]:
    """RLlib's keys that a trainer with these defaults takes, for suggestions."""
    ours = _flat(defaults)
    renamed = [theirs for theirs in _RENAMED if _is_renamed(theirs, ours)]
    return [*renamed, "framework", *(key for keys, _ in derivations(None) for key in keys)]


def all_keys(defaults: Config) -> list[str]:
    """Every key that means something to RLlib or to a trainer with these defaults."""
    names = [*_flat(defaults), *_RENAMED, *_ONLY, *_IGNORED, *known_keys(defaults), *_SECTIONS]
    return [*names, *(name.rpartition(".")[2] for name in names)]


def translate(
    given: Config, base: Config, prefix: str = "", algorithm: str | None = None
) -> dict[str, Any]:
    """``given`` in our keys. ``base`` has the values that hold where it says nothing.

    Args:
        algorithm: The built-in one that the trainer is, or is derived from.

    Raises:
        ConfigError: If a setting is not offered, or is given twice with different values.
    """
    flat, ours = _flat(given), _flat(base)
    if "env" in base and base.keys() <= given.keys():
        # In an edited copy of the defaults, only the edits were chosen.
        chosen = {key for key, value in flat.items() if not is_same(value, ours.get(key, flat))}
    else:
        chosen = set(flat)
    spelling = {key: key for key in chosen}

    def put(theirs: str, key: str, value: Any) -> None:
        if key in spelling and not is_same(_as_list(flat[key]), _as_list(value)):
            raise ConfigError(
                f"The config keys {prefix + theirs!r} and {prefix + spelling[key]!r} disagree: "
                f"they set {key!r} to {reprlib.repr(value)} and to {reprlib.repr(flat[key])}. "
                "Give only one."
            )
        flat[key], spelling[key] = value, theirs

    if unread := [key for key in _UNREAD.get(algorithm, ()) if key in flat and key not in ours]:
        _log.warning("As in RLlib, %s does not read %s.", algorithm, ", ".join(unread))
        flat = {key: value for key, value in flat.items() if key not in unread}
    free_log_std = flat.get("model.free_log_std")
    only = _ONLY | {"exploration_config.type": (_EXPLORATION.get(algorithm, "StochasticSampling"),)}
    if algorithm == "SAC":
        only["clip_actions"] = True, False  # its actions never leave their bounds
    for key in [key for key in flat if key not in ours]:
        if key in only:
            _check_offered(prefix + key, flat.pop(key), only[key])
        elif flat[key] is None and key in _OFF_IF_NONE:
            del flat[key]
        elif _is_renamed(key, ours):
            value = flat.pop(key)
            for own in _RENAMED[key].split():
                put(key, own, value)
    fragment = spelling.get("rollout_fragment_length")
    paced = fragment == "sample_batch_size" or (fragment and "train_batch_size" in flat)
    if paced and ours.get("overlap_sampling") is not None and "updates_per_step" not in spelling:
        flat["updates_per_step"] = one_update_a_round(ours | flat, spelling)
    for keys, derive in derivations(algorithm):
        if found := {key: flat.pop(key) for key in keys if key in flat and key not in ours}:
            settings = list(derive(found, ours | flat, spelling))
            if not settings:
                raise ConfigError(
                    f"The config key {prefix + next(iter(found))!r} is RLlib's, and is not "
                    "offered for this trainer."
                )
            for theirs, key, value in settings:
                if theirs == "train_batch_size" and key == "rollout_fragment_length":
                    spelling.pop(key, None)  # RLlib joins fragments until it has a batch
                put(theirs, key, value)
    for key in flat.keys() - ours.keys():
        if str(key).startswith("exploration_config.") and "exploration_config" not in base:
            raise ConfigError(f"The config key {prefix + key!r} is not offered for this trainer.")
    _complete(flat, ours, prefix, free_log_std=bool(free_log_std))
    return _nested(flat)


def _complete(flat: dict[str, Any], ours: Config, prefix: str, *, free_log_std: bool) -> None:
    """Give the values of our own keys the forms, and the switches, that they need."""
    for start, (switch, value) in _SWITCHES.items():
        is_off = switch in ours and not ours[switch] and switch not in flat
        if is_off and any(str(key).startswith(start) and x is not None for key, x in flat.items()):
            flat[switch] = value
    if isinstance(name := flat.get("model.custom_model"), str):
        flat["model.custom_model"] = looked_up(
            registry.find_model, f"{prefix}model.custom_model", name
        )
    if free_log_std and hasattr(flat.get("model.custom_model"), "value_function"):
        raise ConfigError(
            f"The config key '{prefix}model.free_log_std' is not offered for a TorchModelV2, which "
            "gives the spreads itself. Leave it out."
        )
    if "callbacks" in flat:
        flat["callbacks"] = as_functions(flat["callbacks"])
    if isinstance(flat.get("multiagent"), Mapping):
        flat["multiagent"] = _multiagent(flat["multiagent"])


def _multiagent(given: Config) -> dict[str, Any]:
    """``policy_graphs`` is the older name of ``policies``, and later ones may be only ids."""
    settings = dict(given)
    if older := settings.pop("policy_graphs", None):
        if settings.get("policies"):
            raise ConfigError("Give only one of 'multiagent.policies' and 'policy_graphs'.")
        settings["policies"] = older
    if isinstance(ids := settings.get("policies"), set | frozenset):
        settings["policies"] = dict.fromkeys(sorted(ids, key=str))
    return settings


def _is_renamed(key: str, ours: Config) -> bool:
    return key in _RENAMED and all(own in ours for own in _RENAMED[key].split())


def _check_offered(key: str, value: Any, offered: tuple[Any, ...]) -> None:
    if not any(is_same(value, own) for own in offered):
        raise ConfigError(
            f"The config key {key!r} is {reprlib.repr(value)}, which is not offered. "
            f"Leave it out, or give {offered[0]!r}."
        )


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _flat(config: Config) -> dict[str, Any]:
    """With the keys under ``model`` and ``exploration_config`` named with dots."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in _SECTIONS and isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            flat[key] = value
    return flat


def _nested(flat: Config) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, inner = str(key).partition(".")
        nested = {section: {inner: value}} if dot and section in _SECTIONS else {key: value}
        config |= merge({name: config[name] for name in nested if name in config}, nested)
    return config
