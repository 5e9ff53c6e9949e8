"""garage's three samplers, each a thin layer over the core's sampler of the same name."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from garage.sampler import Sampler

import mpsampler as mps
from mpsampler.integrations.garage import factories, updates
from mpsampler.integrations.garage.batches import to_garage
from mpsampler.integrations.garage.policies import BatchedPolicy, ExplorationSchedules, SinglePolicy
from mpsampler.policies.interface import is_parameters

FORMAT_VERSION = 1


class _Sampler(Sampler):  # type: ignore[misc]
    def __init__(
        self,
        agents: Any,
        envs: Any,
        *,
        worker_factory: Any = None,
        max_episode_length: float | None = None,
        is_tf_worker: bool = False,
        seed: int | None = None,
        n_workers: int | None = None,
        worker_class: Callable[..., Any] | None = None,
        worker_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Start the workers, and return once they have built their envs.

        Args:
            agents: A garage policy, a list with one for each worker, or None until an update.
            envs: A garage env or ``EnvUpdate``, or a list with one for each worker.
            worker_factory: A garage ``WorkerFactory``, which stands for the next six arguments.
            max_episode_length: Episodes are cut at this length. Needed without a factory.
            is_tf_worker: Must be False: TensorFlow policies are not supported.
            seed: By default the one last given to garage's ``set_seed``, else a random one.
            n_workers: By default, the CPUs that this process may use.
            worker_class: Any garage worker class; by default ``DefaultWorker``.
            worker_args: Further keyword arguments for the worker class.
            **options: The settings of ``mpsampler.Sampler``, such as ``start_method``.
        """
        if is_tf_worker:
            raise ValueError("is_tf_worker=True is not supported. Use a torch or numpy policy.")
        if "observation_filter" in options:
            raise TypeError("observation_filter is not supported. Use garage's normalize wrapper.")
        if "n_envs" in options:
            raise TypeError('As in garage, give n_envs as worker_args={"n_envs": ...}.')
        factory, self._kind = factories.to_core(
            factories.choose_factory(
                worker_factory,
                max_episode_length=max_episode_length,
                seed=seed,
                n_workers=n_workers,
                worker_class=worker_class,
                worker_args=worker_args,
            )
        )
        adapted = self._adapt(agents, envs)
        self._keep(self._core_class()(*adapted, worker_factory=factory, **options))
        self._schedules().follow(agents)

    @staticmethod
    def _core_class() -> type[mps.Sampler]:
        raise NotImplementedError

    def _keep(self, core: mps.Sampler) -> None:
        # garage's Trainer writes all that it can reach through __dict__ to experiment.json, which
        # would include the shared memory. It cannot see into a closure.
        self._core: Callable[[], mps.Sampler] = lambda: core
        schedules = ExplorationSchedules(len(core.worker_pids))
        self._schedules: Callable[[], ExplorationSchedules] = lambda: schedules

    @classmethod
    def from_worker_factory(cls, worker_factory: Any, agents: Any, envs: Any) -> Self:
        """The same as ``cls(agents, envs, worker_factory=worker_factory)``."""
        return cls(agents, envs, worker_factory=worker_factory)

    def obtain_samples(
        self, itr: Any, num_samples: int, agent_update: Any, env_update: Any = None
    ) -> Any:
        """Collect at least ``num_samples`` steps, as a ``garage.EpisodeBatch``.

        Args:
            itr: Ignored.
            num_samples: The fewest steps to return.
            agent_update: Parameters (a dict, tuple or array), a new policy, None for no change,
                or a list with one of those for each worker.
            env_update: Anything that ``envs`` can be, with None for no change.
        """
        adapted = self._adapt(agent_update, env_update)
        return self._finish(self._core().obtain_samples(itr, num_samples, *adapted), agent_update)

    def obtain_exact_episodes(
        self, n_eps_per_worker: int, agent_update: Any, env_update: Any = None
    ) -> Any:
        """Collect exactly that many whole episodes from each worker, in worker order."""
        adapted = self._adapt(agent_update, env_update)
        batch = self._core().obtain_exact_episodes(n_eps_per_worker, *adapted)
        return self._finish(batch, agent_update)

    def _finish(self, batch: mps.EpisodeBatch, agent_update: Any) -> Any:
        self._schedules().follow(agent_update)
        self._schedules().advance(batch)
        return to_garage(batch)

    def shutdown_worker(self) -> None:
        """Stop the workers for good. It may be repeated, and the sampler can still be pickled."""
        self._core().close()

    @property
    def total_env_steps(self) -> int:
        """The steps in all batches so far."""
        return self._core().total_env_steps

    def _adapt(self, agents: Any, envs: Any) -> tuple[Any, Any]:
        if self._kind == "custom":
            return agents, _for_each_worker(updates.for_custom_worker, envs)
        adapter = SinglePolicy if self._kind == "single" else BatchedPolicy
        return (
            _for_each_worker(lambda item: item if is_parameters(item) else adapter(item), agents),
            _for_each_worker(updates.for_stock_worker, envs),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "kind": self._kind, "core": self._core()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"This sampler has format version {state['format_version']}. Upgrade mpsampler."
            )
        self._kind = "custom" if state["kind"] == "hosted" else state["kind"]  # its first name
        self._keep(state["core"])


class LocalSampler(_Sampler):
    """A garage sampler that runs its workers one after another on the calling thread."""

    @staticmethod
    def _core_class() -> type[mps.Sampler]:
        return mps.LocalSampler


class MultiprocessingSampler(_Sampler):
    """A garage sampler with one process for each worker."""

    @staticmethod
    def _core_class() -> type[mps.Sampler]:
        return mps.MultiprocessingSampler


class RaySampler(_Sampler):
    """A garage sampler with one Ray actor for each worker. It also takes ``actor_options``."""

    @staticmethod
    def _core_class() -> type[mps.Sampler]:
        return mps.RaySampler


def _for_each_worker(adapt: Callable[[Any], Any], update: Any) -> Any:
    if not isinstance(update, list):
        return None if update is None else adapt(update)
    # A repeated item stays one object, which the core then serialises once.
    distinct = {id(item): item for item in update if item is not None}
    adapted = {key: adapt(item) for key, item in distinct.items()}
    return [adapted.get(id(item)) for item in update]
