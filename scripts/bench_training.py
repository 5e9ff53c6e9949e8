"""Times whole trainings before and after the change that docs/choosing.rst shows for each library.

A training runs from building the envs to closing them, and includes learning. Its start lasts until
the first update. The two sides are paused and resumed in short turns, so that a machine whose speed
drifts treats them alike.
"""

import contextlib
import functools
import importlib
import io
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import click
import gymnasium
import psutil
import torch
from gymnasium import wrappers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import mpsampler

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

ENV, N_ENVS, BATCH_SIZE = "HalfCheetah-v5", 32, 1024
TURN_SECONDS = 0.4


def gymnasium_code(steps: int, changed: bool) -> None:
    import ppo_vector_env

    with contextlib.closing((mpsampler if changed else gymnasium).make_vec(ENV, N_ENVS)) as envs:
        ppo_vector_env.train(envs, steps)


def cleanrl_code(steps: int, changed: bool) -> None:
    import ppo_vector_env

    def make_env() -> gymnasium.Env:
        env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gymnasium.make(ENV)))
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

    cls = mpsampler.MultiprocessingVectorEnv if changed else gymnasium.vector.SyncVectorEnv
    with contextlib.closing(cls([make_env] * N_ENVS)) as envs:
        ppo_vector_env.train(envs, steps)


def sampler_code(steps: int, changed: bool) -> None:
    import ppo_sampler

    if changed:
        ppo_sampler.train(ENV, steps)
    else:
        gymnasium_code(steps, changed=False)


def sb3_vec_env_code(steps: int, changed: bool) -> None:
    import sb3_vec_normalize as example

    cls = example.MultiprocessingVecEnv if changed else None
    with contextlib.closing(example.make_vec_env(ENV, N_ENVS, vec_env_cls=cls)) as envs:
        example.train(envs, steps)


def sb3_import_code(steps: int, changed: bool) -> None:
    import sb3_vec_normalize as example

    from mpsampler.integrations.sb3 import PPO

    settings = {"seed": 0, **example.SETTINGS}
    if changed:
        model = PPO("MlpPolicy", ENV, n_workers=2, n_envs=N_ENVS // 2, **settings)
    else:
        model = example.PPO("MlpPolicy", example.make_vec_env(ENV, N_ENVS), **settings)
    model.learn(steps).get_env().close()


def torchrl_code(steps: int, changed: bool) -> None:
    import torchrl_ppo as example
    from torchrl.collectors import Collector
    from torchrl.envs import DoubleToFloat, GymWrapper

    if changed:
        example.train(ENV, steps)
        return
    learner = example.Learner(example.make_policy(ENV))
    envs = gymnasium.make_vec(ENV, N_ENVS, vector_kwargs={"autoreset_mode": "SameStep"})
    env = GymWrapper(envs).append_transform(DoubleToFloat())
    collector = Collector(env, learner.actor, frames_per_batch=BATCH_SIZE, total_frames=steps)
    for data in collector:
        learner.update(data)
    collector.shutdown()


def garage_code(steps: int, changed: bool) -> None:
    from garage import Trainer
    from garage.envs import GymEnv
    from garage.experiment import SnapshotConfig, deterministic
    from garage.torch import algos, optimizers, policies, value_functions

    module = importlib.import_module(
        "mpsampler.integrations.garage" if changed else "garage.sampler"
    )
    deterministic.set_seed(0)
    env, batch_size = GymEnv("Pendulum-v0"), 200 * N_ENVS
    policy = policies.GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64))
    value = value_functions.GaussianMLPValueFunction(env.spec, hidden_sizes=(64, 64))
    sampler = module.MultiprocessingSampler(
        policy,
        env,
        max_episode_length=200,
        n_workers=2,
        worker_class=module.VecWorker,
        worker_args={"n_envs": N_ENVS // 2},
    )
    adam = functools.partial(
        optimizers.OptimizerWrapper, torch.optim.Adam, max_optimization_epochs=4, minibatch_size=256
    )
    algo = algos.PPO(env.spec, policy, value, sampler, adam(policy), adam(value))
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(SnapshotConfig(folder, "none", 1))
        trainer.setup(algo, env)
        trainer.train(n_epochs=max(1, steps // batch_size), batch_size=batch_size)


TRAININGS: dict[str, Callable[[int, bool], None]] = {
    "gymnasium": gymnasium_code,
    "cleanrl": cleanrl_code,
    "sampler": sampler_code,
    "sb3-vec-env": sb3_vec_env_code,
    "sb3-import": sb3_import_code,
    "torchrl": torchrl_code,
    "garage": garage_code,
}


def train(name: str, steps: int, changed: bool, connection: Connection) -> None:
    """In a process of its own: report being ready, the first update, and the end."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def on_update(*_: object) -> None:
        if not updated:
            updated.append(True)
            connection.send("updating")

    updated: list[bool] = []
    with contextlib.redirect_stdout(io.StringIO()):
        TRAININGS[name](BATCH_SIZE, False)  # for the imports, which both sides need
        register_optimizer_step_pre_hook(on_update)
        connection.send("ready")
        connection.recv()
        TRAININGS[name](steps, changed)
    connection.send("done")


class Side:
    """One training, which runs only during its turns."""

    def __init__(self, name: str, steps: int, changed: bool) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=train, args=(name, steps, changed, theirs))
        self.process.start()
        theirs.close()
        self._paused: list[psutil.Process] = []
        self.seconds = self.start_seconds = 0.0
        self.done = False

    def wait_until_ready(self) -> None:
        self._connection.recv()

    def take_turn(self) -> None:
        started = time.perf_counter()
        if not self.seconds:
            self._connection.send("go")
        self._signal(psutil.Process.resume)
        message = self._connection.recv() if self._connection.poll(TURN_SECONDS) else None
        self.seconds += time.perf_counter() - started
        if message == "updating":
            self.start_seconds = self.seconds
        self.done = message == "done"
        if self.done:
            self.process.join()
        else:
            own = psutil.Process(self.process.pid)
            self._paused = [own, *own.children(recursive=True)]
            self._signal(psutil.Process.suspend)

    def stop(self) -> None:
        self._signal(psutil.Process.resume)
        self.process.terminate()

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TRAININGS)))
@click.option("--steps", default=51_200, type=click.IntRange(12_800))
def main(names: tuple[str, ...], steps: int) -> None:
    for name in names or TRAININGS:
        before, after = sides = [Side(name, steps, changed) for changed in (False, True)]
        try:
            for side in sides:
                side.wait_until_ready()
            # Both start before either trains on, so that their later turns alternate.
            for side in sides:
                while not side.start_seconds:
                    side.take_turn()
            while running := [side for side in sides if not side.done]:
                for side in running:
                    side.take_turn()
        finally:
            for side in sides:
                side.stop()
        gain = (before.seconds - before.start_seconds) / (after.seconds - after.start_seconds)
        click.echo(
            f"{name}: {before.seconds:.1f} s before and {after.seconds:.1f} s after, of which the "
            f"start took {before.start_seconds:.1f} s and {after.start_seconds:.1f} s; "
            f"{gain:.2f}x from then on"
        )


if __name__ == "__main__":
    main()
