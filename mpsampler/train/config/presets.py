"""Tuned settings for families of envs."""

from collections.abc import Mapping
from typing import Any

from mpsampler.train.config.keys import ConfigError, yielding_schedules

_ATARI_MODEL = {"hidden_sizes": [512], "activation": "relu"}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "mujoco": {
        "PPO": {
            "num_workers": 2,
            "num_envs_per_worker": 4,
            "rollout_fragment_length": 256,
            "observation_filter": "MeanStdFilter",
            # A short horizon finds a gait sooner, and a long one then keeps it from falling.
            "gamma_schedule": [[400_000, 0.99], [700_000, 0.995]],
            "minibatch_size": 128,
            "lr": 5e-4,
            "lr_schedule": [[0, 5e-4], [1_000_000, 1e-5]],
        },
    },
    "atari": {
        # Schulman et al., 2017, with the epochs of OpenAI's baselines.
        "PPO": {
            "num_workers": 2,
            "num_envs_per_worker": 4,
            "rollout_fragment_length": 128,
            "num_epochs": 4,
            "minibatch_size": 256,
            "lr": 2.5e-4,
            "lr_schedule": [[0, 2.5e-4], [10_000_000, 5e-6]],
            "clip_param": 0.1,
            "vf_clip_param": 0.1,
            "entropy_coeff": 0.01,
            "clip_rewards": True,
            "normalize_rewards": False,
            "learner_threads": 2,
            "model": {**_ATARI_MODEL, "vf_share_layers": True},
        },
        # Mnih et al., 2015, with a tenth of the replay.
        "DQN": {
            "buffer_size": 100_000,
            "learning_starts": 20_000,
            "minibatch_size": 32,
            "lr": 1e-4,
            "target_update_interval": 500,
            "final_epsilon": 0.01,
            "epsilon_timesteps": 250_000,
            "timesteps_per_iteration": 4096,
            "prioritized_replay": True,
            "clip_rewards": True,
            "learner_threads": 2,
            "model": _ATARI_MODEL,
        },
    },
    "classic": {
        "PPO": {
            "rollout_fragment_length": 128,
            "observation_filter": "MeanStdFilter",
            "gamma": 0.98,
            "gae_lambda": 0.9,
            "minibatch_size": 256,
            "lr": 1e-3,
            "lr_schedule": [[0, 1e-3], [200_000, 5e-5]],
        },
        # No observation filter: with one, some runs take most of their steps to find a goal.
        "DQN": {
            "minibatch_size": 128,
            "updates_per_step": 0.5,
            "lr": 1e-3,
            "lr_schedule": [[0, 1e-3], [100_000, 2e-5]],
            "model": {"hidden_sizes": [128, 128]},
        },
    },
}


def preset_config(preset: str, algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's settings, to go between the algorithm's defaults and the config ``given``."""
    if preset not in PRESETS:
        raise ConfigError(
            f"The config key 'preset' must be one of {list(PRESETS)}, not {preset!r}."
        )
    if algorithm not in PRESETS[preset]:
        offered = " and ".join(PRESETS[preset])
        raise ConfigError(f"The preset {preset!r} has settings for {offered}, not for {algorithm}.")
    config = yielding_schedules(PRESETS[preset][algorithm], given)
    model = given.get("model")
    if isinstance(model, Mapping) and model.get("custom_model") is not None:
        config.get("model", {}).pop("hidden_sizes", None)
    return config
