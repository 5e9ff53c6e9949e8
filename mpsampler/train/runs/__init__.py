"""``mpsampler train``, and the folder that it fills."""

__all__: list[str] = []
