"""Those of RLlib's config keys that take arithmetic, or a look-up, to become ours."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mpsampler.train import registry
from mpsampler.train.config.keys import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    ConfigError,
    checked,
    one_of,
    resolve,
    whole,
)

Config = Mapping[str, Any]
#: What RLlib's key was called, our key, and the value for that.
Setting = tuple[str, str, Any]
#: It gets those of its keys that were given, the flat config, and the keys of that which the user
#: chose. It yields nothing if they do not apply to the trainer.
Derivation = Callable[[Config, Config, Config], Iterator[Setting]]

_BETA_KEYS = "prioritized_replay_beta_annealing_timesteps", "final_prioritized_replay_beta"


def looked_up(find: Callable[[str], Any], key: str, name: str) -> Any:
    try:
        return find(name)
    except ValueError as error:
        raise ConfigError(f"The config key {key!r}: {error}") from None


def _preprocessor(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """A custom one takes the place of RLlib's own."""
    if "preprocessor" in config:
        theirs = "model.custom_preprocessor"
        if isinstance(value := found.get(theirs), str):
            value = looked_up(registry.find_preprocessor, theirs, value)
        elif value is None:
            theirs = "preprocessor_pref"
            value = checked(theirs, found[theirs], one_of("deepmind", "rllib"))
        yield theirs, "preprocessor", value


def _train_batch_size(found: Config, config: Config, chosen: Config) -> Iterator[Setting]:
    """The steps in an update from replay or from a store, and otherwise those in an iteration."""
    theirs = "train_batch_size"
    size = checked(theirs, found[theirs], whole(1))
    if "buffer_size" in config or "shuffle_buffer_bytes" in config:
        yield theirs, "minibatch_size", size
    elif config.get("rollout_fragment_length") is not None:
        workers = max(checked("num_workers", config["num_workers"], whole(0)), 1)
        envs = checked("num_envs_per_worker", config["num_envs_per_worker"], whole(1))
        if "rollout_fragment_length" in chosen:  # RLlib collects whole rounds until it has enough
            steps = _round(config, chosen)
            size = math.ceil(size / steps) * steps
        if "num_envs_per_worker" not in chosen and size % workers == 0:
            envs = math.gcd(envs, size // workers)  # so that the batch has exactly that size
            yield theirs, "num_envs_per_worker", envs
        yield theirs, "rollout_fragment_length", math.ceil(size / (workers * envs))


def _round(config: Config, chosen: Config, least_fragment: int = 1) -> int:
    """The steps in a fragment from every env. RLlib has one env in a worker, unless told more."""
    name = chosen["rollout_fragment_length"]
    steps: int = checked(name, config["rollout_fragment_length"], whole(1))
    envs = config["num_envs_per_worker"] if "num_envs_per_worker" in chosen else 1
    n_envs: int = checked("num_envs_per_worker", envs, whole(1))
    workers: int = checked("num_workers", config["num_workers"], whole(0))
    return max(steps, least_fragment) * max(workers, 1) * n_envs


def one_update_a_round(config: Config, chosen: Config) -> float:
    """RLlib's pace of learning from replay. Its fragments have at least ``n_step`` steps."""
    n_step = checked("n_step", config["n_step"], whole(1)) if "n_step" in chosen else 1
    return 1 / _round(config, chosen, n_step)


def _training_intensity(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """RLlib gives the steps drawn from replay for each step collected."""
    if "updates_per_step" in config:
        theirs, rate = "training_intensity", config["updates_per_step"]
        if found[theirs] is not None:
            size = checked("minibatch_size", config["minibatch_size"], whole(1))
            rate = checked(theirs, found[theirs], POSITIVE) / size
        yield theirs, "updates_per_step", rate


def _target_updates(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """RLlib changes the target at the first update after more than that many env steps."""
    if "target_update_interval" in config and "updates_per_step" in config:
        theirs = "target_network_update_freq"
        steps = checked(theirs, found[theirs], whole(0))
        rate = checked("updates_per_step", config["updates_per_step"], POSITIVE)
        yield theirs, "target_update_interval", math.floor(round(steps * rate, 6)) + 1


def _apex_target_updates(found: Config, config: Config, _: Config) -> Iterator[Setting]:
    """In Ape-X, RLlib counts the steps that updates have drawn from replay."""
    theirs = "target_network_update_freq"
    steps = checked(theirs, found[theirs], whole(0))
    size = checked("minibatch_size", config["minibatch_size"], whole(1))
    yield theirs, "target_update_interval", steps // size + 1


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


def derivations(algorithm: str | None) -> list[tuple[tuple[str, ...], Derivation]]:
    """RLlib's keys, and what they mean for this algorithm."""
    target_updates = _apex_target_updates if algorithm == "APEX" else _target_updates
    return [
        (("train_batch_size",), _train_batch_size),
        (("training_intensity",), _training_intensity),
        (("target_network_update_freq",), target_updates),
        ((*_BETA_KEYS, "beta_annealing_fraction"), _beta_schedule),  # before the next takes its key
        (("exploration_fraction", "schedule_max_timesteps"), _epsilon_schedule),
        (("num_gpus",), _device),
        (("model.custom_preprocessor", "preprocessor_pref"), _preprocessor),
    ]
