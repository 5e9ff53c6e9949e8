"""The names of ``garage.sampler``, with samplers that run on mpsampler.

Only the three samplers are new. The other names are garage's own objects, so that subclasses and
``isinstance`` checks mean the same whichever module a name came from.
"""

try:
    from garage.sampler import (
        DefaultWorker,
        EnvUpdate,
        ExistingEnvUpdate,
        FragmentWorker,
        InProgressEpisode,
        NewEnvUpdate,
        Sampler,
        SetTaskUpdate,
        VecWorker,
        Worker,
        WorkerFactory,
        _apply_env_update,
    )
except ImportError as error:
    raise ImportError(
        f"mpsampler.integrations.garage needs garage, which failed to import ({error}). "
        "pip alone cannot install it beside numpy 2: run `scripts/install-garage VENV` from "
        "mpsampler's source tree."
    ) from error

from mpsampler.integrations.garage.samplers import LocalSampler, MultiprocessingSampler, RaySampler

__all__ = [
    "DefaultWorker",
    "EnvUpdate",
    "ExistingEnvUpdate",
    "FragmentWorker",
    "InProgressEpisode",
    "LocalSampler",
    "MultiprocessingSampler",
    "NewEnvUpdate",
    "RaySampler",
    "Sampler",
    "SetTaskUpdate",
    "VecWorker",
    "Worker",
    "WorkerFactory",
    "_apply_env_update",
]
