"""Specs, nests of arrays and batches. Private: import the public names from ``mpsampler``."""

__all__: list[str] = []
