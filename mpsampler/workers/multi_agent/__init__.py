"""Collecting from envs with several agents."""

__all__: list[str] = []
