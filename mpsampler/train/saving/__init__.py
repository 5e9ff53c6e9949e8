"""Checkpoints: their format, and what can be built from one."""

__all__: list[str] = []
