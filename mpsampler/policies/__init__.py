"""The policy protocol, and a small numpy policy."""

from mpsampler.policies.mlp import MLPPolicy

__all__ = ["MLPPolicy"]
