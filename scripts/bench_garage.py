"""Steps a second from garage's MultiprocessingSampler and from mpsampler's, side by side.

Both get the same garage env, policy and worker class, and new parameters at every call. They take
turns in short windows, as in ``python -m mpsampler.bench``. The exit status is 1 if a target is
missed.
"""

import functools
import importlib
import sys
import warnings

import click

import mpsampler as mps
from mpsampler.bench.harness.results import Result
from mpsampler.bench.harness.rounds import WINDOW_SECONDS, Contender, measure
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.text import describe_result

TARGETS = {"VecWorker": 2.0, "FragmentWorker": 2.0, "DefaultWorker": None}
MODULES = {"garage": "garage.sampler", "mpsampler": "mpsampler.integrations.garage"}
# garage's PointEnv is missing because garage's VecWorker raises on its episode infos.
ENVS = ("CartPole-v1", "Pendulum-v0")


class SamplerRunner(Runner):
    """The two contenders differ in ``module`` alone."""

    def __init__(
        self, module: str, env_id: str, worker: str, workers: int, args: dict[str, int], steps: int
    ) -> None:
        warnings.simplefilter("ignore")
        from garage.envs import GymEnv
        from garage.experiment.deterministic import set_seed
        from garage.torch.policies import DiscreteQFArgmaxPolicy, GaussianMLPPolicy
        from garage.torch.q_functions import DiscreteMLPQFunction

        names = importlib.import_module(module)
        set_seed(0)
        env = GymEnv(env_id)
        if env.action_space.shape:
            self._policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64))
        else:
            qf = DiscreteMLPQFunction(env.spec, hidden_sizes=(64, 64))
            self._policy = DiscreteQFArgmaxPolicy(qf, env.spec)
        self._steps = steps
        self._sampler = names.MultiprocessingSampler(
            self._policy,
            env,
            max_episode_length=env.spec.max_episode_length,
            seed=0,
            n_workers=workers,
            worker_class=getattr(names, worker),
            worker_args=args,
        )

    def collect(self) -> int:
        batch = self._sampler.obtain_samples(0, self._steps, self._policy.get_param_values())
        return len(batch.rewards)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--env", "env_ids", type=click.Choice(ENVS), multiple=True, default=ENVS)
@click.option(
    "--worker",
    "worker_names",
    type=click.Choice(list(TARGETS)),
    multiple=True,
    default=["VecWorker", "FragmentWorker"],
)
@click.option("--workers", type=click.IntRange(1), default=mps.WorkerFactory().n_workers)
@click.option("--envs", type=click.IntRange(1), default=8, help="Envs per worker.")
@click.option("--timesteps-per-call", type=click.IntRange(1), default=1, help="For FragmentWorker.")
@click.option("--steps", type=click.IntRange(1), default=6400, help="Steps per call.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=WINDOW_SECONDS)
def main(
    env_ids: tuple[str, ...],
    worker_names: tuple[str, ...],
    workers: int,
    envs: int,
    timesteps_per_call: int,
    steps: int,
    rounds: int,
    seconds: float,
) -> None:
    worker_args = {
        "DefaultWorker": {},
        "VecWorker": {"n_envs": envs},
        "FragmentWorker": {"n_envs": envs, "timesteps_per_call": timesteps_per_call},
    }
    missed = False
    for env_id in env_ids:
        for worker in worker_names:
            args = worker_args[worker]
            builds = {
                name: [functools.partial(SamplerRunner, path, env_id, worker, workers, args, steps)]
                for name, path in MODULES.items()
            }
            contenders = [
                Contender("garage", builds["garage"], peer=True),
                Contender("mpsampler", builds["mpsampler"], "garage", target=TARGETS[worker]),
            ]
            rows = measure(contenders, rounds, seconds)
            result = Result(worker, env_id, workers, args.get("n_envs", 1), steps, rows)
            click.echo(describe_result(result))
            missed |= any(row.ratio and row.ratio.misses_target for row in rows)
    sys.exit(missed)


if __name__ == "__main__":
    main()
