"""Envs of other kinds than one gymnasium env."""

__all__: list[str] = []
