"""Compares the wall time of PPOTrainer and of Stable-Baselines3's PPO for the same steps.

Both have SB3's default hyperparameters and networks, the same number of envs and one torch
thread. The time covers building, sampling and learning, and leaves out imports. They take turns,
and the exit status is 1 unless PPOTrainer's median is the lower.
"""

import statistics
import sys
import time

import click
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

from mpsampler.train import PPOTrainer

FRAGMENT = 256

# Each is (PPOTrainer's key, SB3's argument, the value).
HYPERPARAMETERS = [
    ("lr", "learning_rate", 3e-4),
    ("minibatch_size", "batch_size", 64),
    ("num_epochs", "n_epochs", 10),
    ("gamma", "gamma", 0.99),
    ("gae_lambda", "gae_lambda", 0.95),
    ("clip_param", "clip_range", 0.2),
    ("vf_loss_coeff", "vf_coef", 0.5),
    ("entropy_coeff", "ent_coef", 0.0),
    ("grad_clip", "max_grad_norm", 0.5),
]


def ours(env: str, envs: int, workers: int, fragment: int, iterations: int) -> int:
    config = {key: value for key, _, value in HYPERPARAMETERS} | {
        "seed": 0,
        "num_workers": workers,
        "num_envs_per_worker": envs // max(workers, 1),
        "rollout_fragment_length": fragment,
        "model": {"hidden_sizes": [64, 64], "activation": "tanh"},
    }
    with PPOTrainer(config, env) as trainer:
        return sum(trainer.train()["timesteps_this_iter"] for _ in range(iterations))


def theirs(env: str, envs: int, workers: int, fragment: int, iterations: int) -> int:
    options = {name: value for _, name, value in HYPERPARAMETERS}
    vector = make_vec_env(env, envs)
    model = sb3.PPO("MlpPolicy", vector, n_steps=fragment, seed=0, device="cpu", **options)
    model.learn(iterations * envs * fragment)
    vector.close()
    return model.num_timesteps


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--env", default="CartPole-v1")
@click.option("--envs", default=8, type=click.IntRange(1), help="In all.")
@click.option("--workers", default=0, type=click.IntRange(0), help="For PPOTrainer.")
@click.option(
    "--iterations", default=8, type=click.IntRange(1), help=f"Of {FRAGMENT} steps an env."
)
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(env: str, envs: int, workers: int, iterations: int, rounds: int) -> None:
    if envs % max(workers, 1):
        raise click.UsageError(f"--workers must divide --envs, but they are {workers} and {envs}.")
    torch.set_num_threads(1)
    contenders = {"PPOTrainer": ours, "SB3 PPO": theirs}
    for learn in contenders.values():  # the first use of torch's optimisers imports much more
        learn(env, 1, 0, 64, 1)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    steps = iterations * envs * FRAGMENT
    for number in range(rounds):
        for name in sorted(contenders, reverse=number % 2 == 1):
            started = time.perf_counter()
            taken = contenders[name](env, envs, workers, FRAGMENT, iterations)
            seconds[name].append(time.perf_counter() - started)
            if taken != steps:
                raise click.ClickException(f"{name} took {taken} steps, not {steps}.")
    click.echo(f"{env}: {steps:,} steps, {envs} envs, {workers} workers, {rounds} rounds")
    for name, own in seconds.items():
        click.echo(f"{name:<12}{statistics.median(own):6.2f} s ({min(own):.2f} to {max(own):.2f})")
    ratio = statistics.median(seconds["PPOTrainer"]) / statistics.median(seconds["SB3 PPO"])
    click.echo(f"PPOTrainer takes {ratio:.2f} of SB3's time; the target is below 1.")
    sys.exit(ratio >= 1)


if __name__ == "__main__":
    main()
