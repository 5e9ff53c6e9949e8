"""Compares the speed at which PPO fills its rollout buffer: in workers, and through VecEnvs.

Each contender has a process of its own. They take turns in short windows, and each round's
ratio is to whichever VecEnv was faster in that round. Learning is the same for all, and is left
out. The exit status is 1 if the median ratio misses the target.
"""

import functools
import statistics
import sys
from typing import Any

import click

from mpsampler.bench.harness.results import Figure
from mpsampler.bench.harness.rounds import Contender, measure
from mpsampler.bench.harness.runner import Runner
from mpsampler.ipc.process.resources import usable_cpus

TARGET = 1.4


class Rollouts(Runner):
    """Times ``collect_rollouts``, with its callbacks, statistics and advantages."""

    def __init__(self, name: str, env: str, envs: int, workers: int, n_steps: int) -> None:
        # Imported here, so that the process that only directs the rounds stays small.
        import stable_baselines3 as sb3
        from stable_baselines3.common import env_util, vec_env

        from mpsampler.integrations.sb3 import PPO

        options: dict[str, Any] = {"n_steps": n_steps, "seed": 0, "device": "cpu"}
        self._model: sb3.PPO
        if name == "mpsampler":
            self._model = PPO(
                "MlpPolicy", env, n_workers=workers, n_envs=envs // workers, **options
            )
        else:
            # Forked processes share torch's pages, where 32 fresh ones would need gigabytes.
            start = {"start_method": "fork"} if name == "SubprocVecEnv" else {}
            vector = env_util.make_vec_env(
                env, envs, vec_env_cls=getattr(vec_env, name), vec_env_kwargs=start
            )
            self._model = sb3.PPO("MlpPolicy", vector, **options)
        _, self._callback = self._model._setup_learn(sys.maxsize)

    def collect(self) -> int:
        model = self._model
        assert model.env is not None
        before = model.num_timesteps
        model.collect_rollouts(model.env, self._callback, model.rollout_buffer, model.n_steps)
        return model.num_timesteps - before


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--env", default="HalfCheetah-v5")
@click.option("--envs", default=32, type=click.IntRange(1), help="In all.")
@click.option("--workers", default=usable_cpus(), type=click.IntRange(1))
@click.option("--n-steps", default=128, type=click.IntRange(2), help="Per env and rollout.")
@click.option("--rounds", default=15, type=click.IntRange(1))
def main(env: str, envs: int, workers: int, n_steps: int, rounds: int) -> None:
    if envs % workers:
        raise click.UsageError(f"--workers must divide --envs, but they are {workers} and {envs}.")
    contenders = [
        Contender(name, [functools.partial(Rollouts, name, env, envs, workers, n_steps)])
        for name in ("mpsampler", "DummyVecEnv", "SubprocVecEnv")
    ]
    rows = measure(contenders, rounds)
    click.echo(f"{env}: {envs} envs, {workers} workers, {n_steps} steps per env and rollout")
    for row in rows:
        click.echo(f"{row.name:<15}{statistics.median(row.rates):>10,.0f} steps/s")
    by_round = zip(*(row.rates for row in rows), strict=True)
    ratio = Figure.of("ratio", [ours / max(others) for ours, *others in by_round], at_least=TARGET)
    click.echo(
        f"{ratio.median:.2f} times the better VecEnv (quartiles {ratio.low:.2f} to "
        f"{ratio.high:.2f} over {rounds} rounds); the target is {TARGET}."
    )
    sys.exit(ratio.misses_target)


if __name__ == "__main__":
    main()
