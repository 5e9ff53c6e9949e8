"""The sampler whose workers run in the caller's process."""

from mpsampler.data.multi_agent import BatchT
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.backends.local import LocalBackend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler


class LocalSampler(Sampler[BatchT]):
    """A sampler that runs its workers one after another on the calling thread.

    It returns the same data as ``MultiprocessingSampler``, and a debugger can follow it into
    the env. See ``Sampler`` for its arguments.
    """

    def _make_backend(self, options: Options) -> Backend:
        if options.step_timeout is not None:
            raise ValueError(
                "LocalSampler cannot stop a stuck env, so it takes no step_timeout. "
                "Use MultiprocessingSampler."
            )
        return LocalBackend(options.threads_per_worker)
