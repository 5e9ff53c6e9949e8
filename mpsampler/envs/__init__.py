"""Turning an id, spec, factory or update into envs that can be stepped together. Private."""

__all__: list[str] = []
