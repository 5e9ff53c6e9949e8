"""The names by which stored samplers refer to the classes in ``custom_workers``."""

from mpsampler.integrations.garage.custom_workers import CustomWorker as HostedWorker
from mpsampler.integrations.garage.custom_workers import PlaceholderEnv as Envelope

__all__ = ["Envelope", "HostedWorker"]
