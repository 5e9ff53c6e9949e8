"""Training from simulators that run on their own and ask for actions."""

from mpsampler.external.client import PolicyClient
from mpsampler.external.env import ExternalEnv
from mpsampler.external.protocol import RequestError
from mpsampler.external.server import PolicyServer, PolicyServerInput

__all__ = ["ExternalEnv", "PolicyClient", "PolicyServer", "PolicyServerInput", "RequestError"]
