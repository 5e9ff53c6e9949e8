"""The sampler whose workers are processes."""

from mpsampler.data.multi_agent import BatchT
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.backends.process import ProcessBackend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler


class MultiprocessingSampler(Sampler[BatchT]):
    """A sampler with one process for each worker. See ``Sampler`` for its arguments."""

    def _make_backend(self, options: Options) -> Backend:
        return ProcessBackend(options)
