"""What the five algorithms share: starting, replacing and closing the workers."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from mpsampler.data.arguments import whole_number
from mpsampler.data.nest import Array
from mpsampler.integrations.sb3.agents import Agent, Order
from mpsampler.integrations.sb3.networks import acting_weights
from mpsampler.integrations.sb3.recording import Recording
from mpsampler.integrations.sb3.vec_env import WorkerEnvs, worker_envs
from mpsampler.ipc.resources import usable_cpus


class WorkerModel(BaseAlgorithm):
    """Goes before one of SB3's algorithms in a class's bases.

    Args:
        policy: As in SB3, like every argument that is not listed here.
        env: An env id, a factory or an env to copy; a list with one for each worker; or
            another model's ``get_env()``, to share its workers.
        n_workers: The number of processes. By default, one for each usable CPU.
        n_envs: Envs in each worker; 1 by default. The attribute ``n_envs`` is SB3's: the total.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        n_workers: int | None = None,
        n_envs: int | None = None,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(super().__init__).bind(policy, env, *args, **kwargs).arguments
        with _in_workers(env, n_workers, n_envs, given.get("seed")) as envs:
            super().__init__(policy, envs, *args, **kwargs)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        *args: Any,
        n_workers: int | None = None,
        n_envs: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """SB3's ``load``, with the constructor's ``env``, ``n_workers`` and ``n_envs``."""
        given = inspect.signature(super().load).bind(path, env, *args, **kwargs).arguments
        _check_force_reset(env, given.get("force_reset", True))
        with _in_workers(env, n_workers, n_envs, kwargs.get("seed")) as envs:
            return super().load(path, envs, *args, **kwargs)

    def set_env(
        self,
        env: Any,
        force_reset: bool = True,
        *,
        n_workers: int | None = None,
        n_envs: int | None = None,
    ) -> None:
        """Move to other envs, as many as before, and close the old workers."""
        if env is None:
            raise TypeError("set_env needs an env. To stop the workers, call close().")
        _check_force_reset(env, force_reset)
        old = worker_envs(self.env)
        if worker_envs(env) is None:
            if n_workers is None and n_envs is None and old is not None:
                n_workers = old.n_workers
            n_workers, n_envs = _divide(self.n_envs, n_workers, n_envs)
        with _in_workers(env, n_workers, n_envs, self.seed) as envs:
            super().set_env(envs, force_reset)
        if old is not None and old is not worker_envs(envs):
            old.close()

    def close(self) -> None:
        """Stop the workers. The model can still predict and be saved."""
        if self.env is not None:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _workers(self, env: VecEnv) -> WorkerEnvs:
        workers = worker_envs(env)
        if workers is None:
            raise TypeError(
                f"Cannot collect through a {type(env).__name__}, because the workers step the "
                "envs. Wrap each env in its factory, and change envs with set_env."
            )
        return workers

    def _record(
        self,
        env: VecEnv,
        kind: type[Agent],
        length: int,
        *,
        steps_before: int = 0,
        random_actions: Mapping[int, Array] | None = None,
        noises: Sequence[ActionNoise] = (),
    ) -> Recording:
        """Record ``length`` steps of each env, ``steps_before`` steps into a rollout."""
        sde_ticks: Sequence[int] = ()
        if self.use_sde and self.sde_sample_freq > 0:
            sde_ticks = range(-steps_before % self.sde_sample_freq, length, self.sde_sample_freq)
        elif self.use_sde and steps_before == 0:
            sde_ticks = (0,)
        # From the generator that set_random_seed sets, so that it governs the workers too.
        seed = int(torch.randint(2**62, (), device="cpu"))
        weights = acting_weights(self.policy)
        order = Order(length, weights, seed, sde_ticks, random_actions or {}, noises)
        recording = self._workers(env).record(self.policy, kind, order)
        # These differ from what the last step showed if an episode has been abandoned since.
        self._last_obs, self._last_episode_starts = recording.first_observations, recording.starts
        if isinstance(env, VecTransposeImage):
            self._last_obs = env.transpose_observations(recording.first_observations)
        return recording


@contextlib.contextmanager
def _in_workers(
    env: Any, n_workers: int | None, n_envs: int | None, seed: int | None
) -> Iterator[Any]:
    """``env`` as a ``VecEnv``. Workers that are started for it are closed if the block raises."""
    if env is None or worker_envs(env) is not None:
        if n_workers is not None or n_envs is not None:
            raise TypeError("n_workers and n_envs need an env id or a factory to build envs from.")
        yield env
        return
    envs = WorkerEnvs(env, n_workers, n_envs, seed)
    try:
        yield envs
    except BaseException:
        envs.close()
        raise


def _check_force_reset(env: Any, force_reset: bool) -> None:
    if not force_reset and env is not None and worker_envs(env) is None:
        raise ValueError("force_reset=False is not supported: new workers have no episodes yet.")


def _divide(total: int, n_workers: int | None, n_envs: int | None) -> tuple[int, int]:
    """Fill in whichever of the two counts are missing, so that they multiply to ``total``."""
    if n_workers is not None:
        n_workers = whole_number("n_workers", n_workers)
    elif n_envs is not None:
        n_workers = max(1, total // whole_number("n_envs", n_envs))
    else:
        n_workers = max(n for n in range(1, usable_cpus() + 1) if total % n == 0)
    n_envs = total // n_workers if n_envs is None else n_envs
    if n_workers * n_envs != total:
        raise ValueError(
            f"set_env needs n_workers * n_envs to be the model's {total} envs. "
            "To change the number, save the model and load it with the new env."
        )
    return n_workers, n_envs
