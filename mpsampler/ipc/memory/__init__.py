"""Shared memory, and what is kept in it."""

__all__: list[str] = []
