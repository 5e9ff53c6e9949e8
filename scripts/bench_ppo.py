"""Compares the wall time of PPOTrainer and of Stable-Baselines3's PPO for the same steps.

SB3 is given PPOTrainer's settings: the same hyperparameters, networks, normalisation and number of
envs, and one torch thread. If PPOTrainer has workers, SB3 runs both in one process and with its
process for each env, and the faster counts. Each first trains for an iteration that is not timed.
Then they take turns, and the exit status is 1 if PPOTrainer's median is over half of SB3's.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from mpsampler.train import PPOTrainer

# SB3's argument for each of PPOTrainer's keys.
ARGUMENTS = {
    "lr": "learning_rate",
    "rollout_fragment_length": "n_steps",
    "minibatch_size": "batch_size",
    "num_epochs": "n_epochs",
    "gamma": "gamma",
    "gae_lambda": "gae_lambda",
    "clip_param": "clip_range",
    "vf_clip_param": "clip_range_vf",
    "vf_loss_coeff": "vf_coef",
    "entropy_coeff": "ent_coef",
    "grad_clip": "max_grad_norm",
    "seed": "seed",
}


@contextlib.contextmanager
def sb3_iteration(env: str, config: dict[str, Any], kind: type) -> Iterator[Callable[[], int]]:
    """A function that trains for one iteration, and returns the steps taken."""
    n_envs = config["num_envs_per_worker"] * max(config["num_workers"], 1)
    vector = VecNormalize(
        make_vec_env(env, n_envs, vec_env_cls=kind),
        norm_obs=config["observation_filter"] != "NoFilter",
        norm_reward=config["normalize_rewards"],
    )
    options = {name: config[key] for key, name in ARGUMENTS.items()}
    model = sb3.PPO("MlpPolicy", vector, device="cpu", **options)

    def iterate() -> int:
        before = model.num_timesteps
        return model.learn(1, reset_num_timesteps=False).num_timesteps - before

    with contextlib.closing(vector):
        yield iterate


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--env", default="Hopper-v4")
@click.option("--preset", default="mujoco", type=click.Choice(["mujoco", "classic", "none"]))
@click.option("--envs", default=8, type=click.IntRange(1), help="In all.")
@click.option("--workers", type=click.IntRange(0), help="For PPOTrainer; by default the preset's.")
@click.option("--iterations", default=2, type=click.IntRange(1), help="In each turn.")
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(
    env: str, preset: str, envs: int, workers: int | None, iterations: int, rounds: int
) -> None:
    config: dict[str, Any] = {"seed": 0, "preset": None if preset == "none" else preset}
    if workers is None:
        workers = PPOTrainer(config, env).config["num_workers"]
    if envs % max(workers, 1):
        raise click.UsageError(f"--workers must divide --envs, but they are {workers} and {envs}.")
    config |= {"num_workers": workers, "num_envs_per_worker": envs // max(workers, 1)}
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(PPOTrainer(config, env))
        contenders = {"PPOTrainer": lambda: trainer.train()["timesteps_this_iter"]}
        for kind in [DummyVecEnv, SubprocVecEnv] if workers else [DummyVecEnv]:
            iterate = stack.enter_context(sb3_iteration(env, trainer.config, kind))
            contenders[f"SB3, {kind.__name__}"] = iterate
        steps = {name: iterate() for name, iterate in contenders.items()}
        if len(set(steps.values())) > 1:
            raise click.ClickException(f"Their iterations differ in length: {steps}.")
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(rounds):
            for name in sorted(contenders, reverse=number % 2 == 1):
                started = time.perf_counter()
                for _ in range(iterations):
                    contenders[name]()
                seconds[name].append(time.perf_counter() - started)
    click.echo(f"{env}: {iterations * steps['PPOTrainer']:,} steps, {envs} envs, {workers} workers")
    for name, own in seconds.items():
        click.echo(f"{name:<20}{statistics.median(own):6.2f} s ({min(own):.2f} to {max(own):.2f})")
    ours, *theirs = map(statistics.median, seconds.values())
    click.echo(f"PPOTrainer takes {ours / min(theirs):.2f} of SB3's time.")
    sys.exit(ours > min(theirs) / 2)


if __name__ == "__main__":
    main()
