"""The benchmark. Run it with ``python -m mpsampler.bench``; it has no Python API."""

__all__: list[str] = []
