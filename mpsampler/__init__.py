"""Collects reinforcement-learning experience on all of a machine's cores."""

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.metrics import EpisodeTracker, log_multitask_performance, log_performance
from mpsampler.data.spec import EnvSpec, StepType
from mpsampler.envs.updates import EnvUpdate, ExistingEnvUpdate, NewEnvUpdate, SetTaskUpdate
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.policies.mlp import MLPPolicy
from mpsampler.samplers.base import Sampler
from mpsampler.samplers.local import LocalSampler
from mpsampler.samplers.processes import MultiprocessingSampler
from mpsampler.workers.builtin import DefaultWorker, FragmentWorker, VecWorker
from mpsampler.workers.factory import WorkerFactory
from mpsampler.workers.worker import Worker

__all__ = [
    "DefaultWorker",
    "EnvSpec",
    "EnvUpdate",
    "EpisodeBatch",
    "EpisodeTracker",
    "ExistingEnvUpdate",
    "FragmentWorker",
    "LocalSampler",
    "MLPPolicy",
    "MultiprocessingSampler",
    "NewEnvUpdate",
    "Sampler",
    "SamplerError",
    "SetTaskUpdate",
    "StepType",
    "VecWorker",
    "Worker",
    "WorkerError",
    "WorkerFactory",
    "log_multitask_performance",
    "log_performance",
]
