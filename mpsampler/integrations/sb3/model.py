"""What the algorithms share: starting, replacing and closing the workers."""

import contextlib
import gc
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from mpsampler.data.arguments import whole_number
from mpsampler.data.nest import Array
from mpsampler.envs.updates import is_env
from mpsampler.integrations.sb3.networks import acting_weights
from mpsampler.integrations.sb3.recorded_rollout import RecordedRollout
from mpsampler.integrations.sb3.rollout_policies import RolloutParameters, RolloutPolicy
from mpsampler.integrations.sb3.sampler_vec_env import SamplerVecEnv, sampler_vec_env
from mpsampler.ipc.process.resources import usable_cpus


class WorkerModel(BaseAlgorithm):
    """Goes before one of SB3's algorithms in a class's bases.

    Args:
        policy: As in SB3, like every argument that is not listed here.
        env: An env id, a factory or an env; a list with one for each worker; or another model's
            ``get_env()``, to share its workers. An env is copied only if ``n_workers`` or
            ``n_envs`` is given. Otherwise SB3's own loop steps it, as it does any other ``VecEnv``.
        n_workers: The number of processes; 1 by default, since more envs change how a model learns.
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
        if _stays_in_process(env, n_workers, n_envs):
            super().__init__(policy, env, *args, **kwargs)
            return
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
        call = inspect.signature(super().load).bind(path, env, *args, **kwargs)
        if _stays_in_process(env, n_workers, n_envs):
            return super().load(*call.args, **call.kwargs)
        with _in_workers(env, n_workers, n_envs, kwargs.get("seed")) as envs:
            call.arguments.update(env=envs, force_reset=True)  # new envs have no episodes yet
            return super().load(*call.args, **call.kwargs)

    def set_env(
        self,
        env: Any,
        force_reset: bool = True,
        *,
        n_workers: int | None = None,
        n_envs: int | None = None,
    ) -> None:
        """Move to other envs, as many as before. The old workers stop unless still in use."""
        if env is None:
            raise TypeError("set_env needs an env. To stop the workers, call close().")
        old_workers = getattr(sampler_vec_env(self.env), "n_workers", None)
        needs_copies = self.n_envs > 1 and isinstance(env, gymnasium.Env)
        if not needs_copies and _stays_in_process(env, n_workers, n_envs):
            super().set_env(env, force_reset)
        else:
            if n_workers is None and n_envs is None:
                n_workers = old_workers
            with _in_workers(env, *_divide(self.n_envs, n_workers, n_envs), self.seed) as envs:
                super().set_env(envs, force_reset=True)  # new envs have no episodes yet
        if old_workers:
            gc.collect()  # the last learn's callback refers to the old workers, and to itself

    def close(self) -> None:
        """Stop the workers. The model can still predict and be saved."""
        if self.env is not None:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _workers_for(self, env: VecEnv, obstacle: str | None = None) -> SamplerVecEnv | None:
        """The workers that can act with the policy in ``env``; None if SB3 must step it itself."""
        workers = sampler_vec_env(env)
        if workers is None:
            return None
        if obstacle is None:
            try:
                workers.use_policy(self.policy)
                return workers
            except (TypeError, RuntimeError) as error:
                obstacle = f"the policy cannot be copied to them ({error})"
        warnings.warn(
            f"The workers only step the envs, and this process acts, because {obstacle}. A "
            "MultiprocessingVecEnv does that faster.",
            stacklevel=2,
        )
        return None

    def _record(
        self,
        env: VecEnv,
        kind: type[RolloutPolicy],
        length: int,
        *,
        steps_before: int = 0,
        random_actions: Mapping[int, Array] | None = None,
        noises: Sequence[ActionNoise] = (),
    ) -> RecordedRollout:
        """Record ``length`` steps of each env, ``steps_before`` steps into a rollout."""
        workers = sampler_vec_env(env)
        assert workers is not None
        sde_steps: Sequence[int] = ()
        if self.use_sde and self.sde_sample_freq > 0:
            sde_steps = range(-steps_before % self.sde_sample_freq, length, self.sde_sample_freq)
        elif self.use_sde and steps_before == 0:
            sde_steps = (0,)
        # From the generator that set_random_seed sets, so that it governs the workers too.
        seed = int(torch.randint(2**62, (), device="cpu"))
        workers.use_policy(self.policy)  # on_rollout_start may have changed it
        weights = acting_weights(self.policy)
        params = RolloutParameters(length, weights, seed, sde_steps, random_actions or {}, noises)
        rollout = workers.record(kind, params)
        # These differ from what the last step showed if an episode has been abandoned since.
        self._last_obs, self._last_episode_starts = rollout.first_observations, rollout.starts
        if isinstance(env, VecTransposeImage):
            self._last_obs = env.transpose_observations(rollout.first_observations)
        return rollout


@contextlib.contextmanager
def _in_workers(
    env: Any, n_workers: int | None, n_envs: int | None, seed: int | None
) -> Iterator[SamplerVecEnv]:
    """Start workers for ``env``, and close them again if the block raises."""
    envs = SamplerVecEnv(env, n_workers, n_envs, seed)
    try:
        yield envs
    except BaseException:
        envs.close()
        raise


def _stays_in_process(env: Any, n_workers: int | None, n_envs: int | None) -> bool:
    """Whether ``env`` goes to SB3 as it is."""
    asked_for_workers = n_workers is not None or n_envs is not None
    if env is None or isinstance(env, VecEnv):
        if asked_for_workers:
            raise TypeError("n_workers and n_envs need an env id or a factory to build envs from.")
        return True
    return is_env(env) and not (asked_for_workers or isinstance(env, gymnasium.vector.VectorEnv))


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
