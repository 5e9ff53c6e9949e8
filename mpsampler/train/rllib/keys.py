"""RLlib's config keys, translated into ours."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mpsampler.train import registry
from mpsampler.train.config.files import is_same, merge
from mpsampler.train.config.keys import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    ConfigError,
    checked,
    resolve,
    whole,
)
from mpsampler.train.experience.callbacks import as_functions

#: Keys that differ only in name. Each applies to the trainers that have the keys on the right.
_RENAMED = {
    "sample_batch_size": "rollout_fragment_length",
    "sgd_minibatch_size": "minibatch_size",
    "num_sgd_iter": "num_epochs",
    "lambda": "gae_lambda",
    "timesteps_per_iteration": "min_timesteps_per_iteration",
    "exploration_final_eps": "final_epsilon",
    "exploration_config.initial_epsilon": "initial_epsilon",
    "exploration_config.final_epsilon": "final_epsilon",
    "exploration_config.epsilon_timesteps": "epsilon_timesteps",
    "grad_norm_clipping": "grad_clip",
    "episodes_per_batch": "population_size",
    "stepsize": "lr",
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
    "noisy": (False,),
    "num_atoms": (1,),
    "sample_async": (False,),
    "monitor": (False,),
    "render_env": (False,),
    "record_env": (False,),
    "remote_worker_envs": (False,),
    "num_gpus_per_worker": (0,),
    "model.free_log_std": (True,),
}
#: Keys about Ray's resources, TensorFlow, or other machinery that does not exist here.
_IGNORED = (
    *("compress_observations", "input_evaluation", "output_compress_columns", "log_sys_usage"),
    *("num_cpus_per_worker", "num_cpus_for_driver", "memory", "memory_per_worker"),
    *("object_store_memory", "collect_metrics_timeout", "simple_optimizer", "use_pytorch"),
    *("eager", "eager_tracing", "tf_session_args", "local_tf_session_args", "kl_target"),
    *("preprocessor_pref", "create_env_on_driver", "disable_env_checking"),
)
_BETA_KEYS = "prioritized_replay_beta_annealing_timesteps", "final_prioritized_replay_beta"
_SECTIONS = "model", "exploration_config"

Config = Mapping[str, Any]
#: What RLlib's key was called, our key, and the value for that.
Setting = tuple[str, str, Any]


def without_ignored(given: Config, defaults: Config) -> tuple[dict[str, Any], list[str]]:
    """``given`` without the keys that cannot matter, and the names of those."""
    ignored = [key for key in given if key in _IGNORED and key not in defaults]
    kept = {key: value for key, value in given.items() if key not in ignored}
    if isinstance(evaluation := kept.get("evaluation_config"), Mapping):
        kept["evaluation_config"], more = without_ignored(evaluation, {})
        ignored += [f"evaluation_config.{key}" for key in more]
        if is_same(evaluation.get("input"), "sampler"):  # evaluation always steps an env
            del kept["evaluation_config"]["input"]
        if is_same(evaluation.get("exploration_final_eps"), 0):  # the older way to ask for greedy
            for key in "exploration_final_eps", "exploration_fraction":
                kept["evaluation_config"].pop(key, None)
            kept["evaluation_config"].setdefault("explore", False)
    return kept, ignored


def without_stray_keys(defaults: Config) -> dict[str, Any]:
    """RLlib's scripts edit a shallow copy of the defaults, which puts their keys in ``model``."""
    model = {key: x for key, x in defaults["model"].items() if f"model.{key}" not in _RENAMED}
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
    return [*renamed, "framework", *(key for keys, _ in _DERIVED for key in keys)]


def translate(given: Config, base: Config, prefix: str = "") -> dict[str, Any]:
    """``given`` in our keys. ``base`` has the values that hold where it says nothing.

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

    greedy = "EpsilonGreedy", "PerWorkerEpsilonGreedy"
    exploration = greedy if "n_step" in ours else ("StochasticSampling",)
    only = _ONLY | {"exploration_config.type": exploration}
    for key in [key for key in flat if key not in ours]:
        if key in only:
            _check_offered(prefix + key, flat.pop(key), only[key])
        elif key == "exploration_config" and flat[key] is None:
            del flat[key]
        elif _is_renamed(key, ours):
            value = flat.pop(key)
            for own in _RENAMED[key].split():
                put(key, own, value)
    paced = spelling.get("rollout_fragment_length") == "sample_batch_size"
    if paced and ours.get("overlap_sampling") is not None and "updates_per_step" not in spelling:
        flat["updates_per_step"] = _one_update_a_round(ours | flat, spelling)
    for keys, derive in _DERIVED:
        if found := {key: flat.pop(key) for key in keys if key in flat and key not in ours}:
            settings = list(derive(found, ours | flat, spelling))
            if not settings:
                raise ConfigError(
                    f"The config key {prefix + next(iter(found))!r} is RLlib's, and has no "
                    "meaning for this trainer."
                )
            for theirs, key, value in settings:
                if theirs == "train_batch_size" and key == "rollout_fragment_length":
                    spelling.pop(key, None)  # RLlib joins fragments until it has a batch
                put(theirs, key, value)
    for key in flat.keys() - ours.keys():
        if str(key).startswith("exploration_config.") and "exploration_config" not in base:
            raise ConfigError(f"The config key {prefix + key!r} is not offered for this trainer.")
    if isinstance(name := flat.get("model.custom_model"), str):
        try:
            flat["model.custom_model"] = registry.find_model(name)
        except ValueError as error:
            raise ConfigError(f"The config key '{prefix}model.custom_model': {error}") from None
    if "callbacks" in flat:
        flat["callbacks"] = as_functions(flat["callbacks"])
    return _nested(flat)


def _train_batch_size(found: Config, config: Config, chosen: Config) -> Iterator[Setting]:
    """The steps in an update from replay or from a store, and otherwise those in an iteration."""
    theirs = "train_batch_size"
    size = checked(theirs, found[theirs], whole(1))
    if "buffer_size" in config or "shuffle_buffer_bytes" in config:
        yield theirs, "minibatch_size", size
    elif config.get("rollout_fragment_length") is not None:
        workers = max(checked("num_workers", config["num_workers"], whole(0)), 1)
        envs = checked("num_envs_per_worker", config["num_envs_per_worker"], whole(1))
        if "num_envs_per_worker" not in chosen and size % workers == 0:
            envs = math.gcd(envs, size // workers)  # so that the batch has exactly that size
            yield theirs, "num_envs_per_worker", envs
        yield theirs, "rollout_fragment_length", math.ceil(size / (workers * envs))


def _one_update_a_round(config: Config, chosen: Config) -> float:
    """RLlib's DQN updates once for each ``sample_batch_size`` of every env: one in a worker."""
    steps = checked("sample_batch_size", config["rollout_fragment_length"], whole(1))
    envs = config["num_envs_per_worker"] if "num_envs_per_worker" in chosen else 1
    workers = max(checked("num_workers", config["num_workers"], whole(0)), 1)
    return float(1 / (steps * workers * checked("num_envs_per_worker", envs, whole(1))))


def _training_intensity(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """RLlib gives the steps drawn from replay for each step collected."""
    if "updates_per_step" in config:
        theirs, rate = "training_intensity", config["updates_per_step"]
        if found[theirs] is not None:
            size = checked("minibatch_size", config["minibatch_size"], whole(1))
            rate = checked(theirs, found[theirs], POSITIVE) / size
        yield theirs, "updates_per_step", rate


def _target_updates(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """RLlib counts env steps between copies to the target network, and we count updates."""
    if "target_update_interval" in config and "updates_per_step" in config:
        theirs = "target_network_update_freq"
        steps = checked(theirs, found[theirs], whole(0))
        rate = checked("updates_per_step", config["updates_per_step"], POSITIVE)
        yield theirs, "target_update_interval", max(round(steps * rate), 1)


def _epsilon_schedule(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """Epsilon falls during that fraction of that many steps. The defaults are RLlib's."""
    if "epsilon_timesteps" in config:
        defaults = {"exploration_fraction": 0.1, "schedule_max_timesteps": 100_000}
        rules = {"exploration_fraction": FRACTION, "schedule_max_timesteps": whole(1)}
        steps = math.prod(resolve(defaults, found, rules=rules).values())
        yield next(iter(found)), "epsilon_timesteps", max(round(steps), 1)


def _beta_schedule(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """Beta moves to its final value in that many steps. The defaults are RLlib's."""
    if "prioritized_replay_beta_schedule" in config:
        defaults = dict(zip(_BETA_KEYS, (20_000, 0.4), strict=True))
        rules = dict(zip(_BETA_KEYS, (whole(1), FRACTION), strict=True))
        given = dict(found)
        if (fraction := given.pop("beta_annealing_fraction", None)) is not None:
            steps = config.get("schedule_max_timesteps", 100_000)
            steps = checked("schedule_max_timesteps", steps, whole(1))
            steps *= checked("beta_annealing_fraction", fraction, FRACTION)
            given.setdefault(_BETA_KEYS[0], max(round(steps), 1))
        last = list(resolve(defaults, given, rules=rules).values())
        first = [0, config["prioritized_replay_beta"]]
        yield next(iter(found)), "prioritized_replay_beta_schedule", [first, last]


def _device(found: Config, config: Config, chosen: Config) -> Iterator[Setting]:
    count = checked("num_gpus", found["num_gpus"], NOT_NEGATIVE)
    if count > 1:
        raise ConfigError(f"The config key 'num_gpus' is {count:g}, but a learner uses only one.")
    named = "device" in chosen and str(config["device"]).startswith("cuda")
    yield "num_gpus", "device", "cpu" if not count else config["device"] if named else "cuda"


#: Keys that need arithmetic. A function gets those that were given, the flat config, and the
#: keys of that which the user chose. It yields nothing if they do not apply to the trainer.
_DERIVED: list[tuple[tuple[str, ...], Callable[[Config, Config, Config], Iterator[Setting]]]] = [
    (("train_batch_size",), _train_batch_size),
    (("training_intensity",), _training_intensity),
    (("target_network_update_freq",), _target_updates),
    ((*_BETA_KEYS, "beta_annealing_fraction"), _beta_schedule),  # before the next takes its key
    (("exploration_fraction", "schedule_max_timesteps"), _epsilon_schedule),
    (("num_gpus",), _device),
]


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
