"""From garage's arguments to its ``WorkerFactory``, and from that to the core's."""

import warnings
from typing import Any, Literal

from garage.experiment.deterministic import get_seed
from garage.sampler import DefaultWorker, FragmentWorker, VecWorker, WorkerFactory

import mpsampler as mps
from mpsampler.integrations.garage.custom_workers import CustomWorker

#: A stock worker with one env, a stock worker with many, or any other worker.
Kind = Literal["single", "batched", "custom"]

_STOCK = {
    DefaultWorker: mps.DefaultWorker,
    VecWorker: mps.VecWorker,
    FragmentWorker: mps.FragmentWorker,
}


def choose_factory(factory: Any, **arguments: Any) -> Any:
    """The given garage factory, or one made from the other arguments, where None is a default."""
    given = [name for name, value in arguments.items() if value is not None]
    if factory is None:
        if "max_episode_length" not in given:
            raise TypeError("A sampler needs either worker_factory or max_episode_length.")
        arguments["n_workers"] = mps.WorkerFactory(n_workers=arguments["n_workers"]).n_workers
        if "worker_class" not in given:
            del arguments["worker_class"]
        return WorkerFactory(**arguments)
    if not isinstance(factory, WorkerFactory):
        raise TypeError(f"worker_factory must be a garage WorkerFactory, not {factory!r}.")
    if type(factory).prepare_worker_messages is not WorkerFactory.prepare_worker_messages:
        raise TypeError(
            f"{type(factory).__name__} overrides prepare_worker_messages, which these samplers "
            "never call. Pass a list with one update for each worker instead."
        )
    if given:
        warnings.warn(f"worker_factory overrides {', '.join(given)}.", stacklevel=3)
    return factory


def to_core(factory: Any) -> tuple[mps.WorkerFactory, Kind]:
    cls, worker_args = factory._worker_class, dict(factory._worker_args)
    if isinstance(cls, type) and issubclass(cls, mps.Worker):
        raise TypeError(
            f"mpsampler's {cls.__name__} cannot step garage's envs. Use a garage worker class, "
            "such as those in mpsampler.integrations.garage."
        )
    common = {
        # garage's own default is read when garage is imported, before set_seed can be called.
        "seed": get_seed() if factory._seed is None else factory._seed,
        "max_episode_length": factory._max_episode_length,
        "n_workers": factory.n_workers,
    }
    if type(factory).__call__ is WorkerFactory.__call__:
        # Built for its checks: a class that cannot take its arguments fails here, in the caller.
        mps.WorkerFactory(worker_class=cls, worker_args=worker_args, **common)
        if cls is DefaultWorker:
            return mps.WorkerFactory(worker_class=_STOCK[cls], **common), "single"
        if cls in (VecWorker, FragmentWorker):
            worker_args.setdefault("n_envs", cls.DEFAULT_N_ENVS)
            core = mps.WorkerFactory(worker_class=_STOCK[cls], worker_args=worker_args, **common)
            return core, "batched"
    core = mps.WorkerFactory(worker_class=CustomWorker, worker_args={"factory": factory}, **common)
    return core, "custom"
