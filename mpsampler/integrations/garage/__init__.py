"""The names of ``garage.sampler``, with samplers that run on mpsampler.

Only the three samplers are new. The other names are garage's own objects, so that subclasses and
``isinstance`` checks mean the same whichever module a name came from.

Beside what :doc:`/garage` lists, a stock worker's batches differ from garage's in these ways:

- ``episode_infos`` are kept by ``VecWorker``, which in garage raises if they are scalars.
- An env that times out before ``max_episode_length`` ends its episode. garage's ``DefaultWorker``
  and ``FragmentWorker`` go on stepping it.
- Fragments are cut only where an episode or the call ends, not every ``timesteps_per_call`` steps,
  and none is dropped. Each env takes the same multiple of that number.
- Shapes and dtypes are those of the env's spec. ``GymEnv`` declares float32, so float64
  observations are rounded. A flattened Box observation gets its shape back, and any other mismatch
  is an error. Dict and Tuple values stay one object for each step.
- ``actions`` are what the policy returned, not ``EnvStep.action``, which a wrapper may change.
- Infos are copied. A key that only some steps have gets a mask under ``"_" + key``, and strings go
  into object arrays.

A custom worker, or one from a ``WorkerFactory`` with its own ``__call__``, gets each update as you
passed it. It also gets the seeding, the worker order, the ``TIMEOUT`` at a cut and the count of
whole episodes; if its ``rollout`` overshoots an exact count, the call raises. Two faults that a
subclass would inherit are corrected: ``VecWorker``'s overwritten observations, and the stale last
observation of ``DefaultWorker`` and ``PEARLWorker``, unless the subclass transforms what it
records. A subclass of ``VecWorker`` still mishandles ``episode_infos``, and abandons its running
episodes at every call.

The samplers differ in these ways too:

- The seed is the one last given to ``set_seed``, and your own generators are not reseeded. Without
  a factory, ``n_workers`` is the number of CPUs that the process may use.
- The workers' steps are counted in your own exploration policy, so its noise decays with every
  sampler as it does with garage's ``LocalSampler``.
- ``start_method="fork"`` starts workers as garage does on Linux, and takes unpicklable envs.
- An env of a ``VecWorker`` that has finished its episodes for a call still has a row in the
  policy's input, filled with another env's observation. That row's action is discarded.
- A restored sampler has the latest policy and envs, and starts new random streams. After
  ``shutdown_worker``, which ``Trainer.train`` calls, a sampler can be pickled but cannot sample.
- ``total_env_steps`` is read-only, and the progress bar appears only for long calls.
- Arguments that ``worker_factory`` overrides cause a warning. ``is_tf_worker=True``, a factory that
  overrides ``prepare_worker_messages``, and a ``num_samples`` that is not a positive whole number
  are refused.

Two things lie outside the sampler, and stay as they are. garage's ``EpisodeBatch.to_list`` gives
the wrong ``episode_infos``, so use ``split``. ``MetaEvaluator`` builds garage's ``LocalSampler``.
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
