"""Collects reinforcement-learning experience on all of a machine's cores."""

from mpsampler import moved
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.metrics import EpisodeTracker, log_multitask_performance, log_performance
from mpsampler.data.multi_agent import MultiAgentBatch
from mpsampler.data.replay.buffer import ReplayBuffer
from mpsampler.data.spec import EnvSpec, StepType
from mpsampler.envs.adapters.dict_envs import MultiAgentEnv
from mpsampler.envs.resolver import register_env
from mpsampler.envs.updates import (
    EnvUpdate,
    ExistingEnvUpdate,
    NewEnvUpdate,
    SetAttrUpdate,
    SetTaskUpdate,
)
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.policies.filters import MeanStdFilter
from mpsampler.policies.mlp import MLPPolicy
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.samplers.base import Sampler
from mpsampler.samplers.local import LocalSampler
from mpsampler.samplers.processes import MultiprocessingSampler
from mpsampler.samplers.ray_sampler import RaySampler
from mpsampler.samplers.stream import Stream
from mpsampler.vector import MultiAgentVectorEnv, MultiprocessingVectorEnv, make_vec
from mpsampler.workers.builtin import DefaultWorker, FragmentWorker, MultiAgentWorker, VecWorker
from mpsampler.workers.factory import WorkerFactory
from mpsampler.workers.worker import Worker

moved.install()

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
    "MeanStdFilter",
    "MultiAgentBatch",
    "MultiAgentEnv",
    "MultiAgentVectorEnv",
    "MultiAgentWorker",
    "MultiprocessingSampler",
    "MultiprocessingVectorEnv",
    "NewEnvUpdate",
    "PolicyMap",
    "RaySampler",
    "ReplayBuffer",
    "Sampler",
    "SamplerError",
    "SetAttrUpdate",
    "SetTaskUpdate",
    "StepType",
    "Stream",
    "VecWorker",
    "Worker",
    "WorkerError",
    "WorkerFactory",
    "log_multitask_performance",
    "log_performance",
    "make_vec",
    "register_env",
]
