"""Shared memory, queues and processes, with no knowledge of RL. Private."""

__all__: list[str] = []
