"""Where a trainer's experience comes from, and where it goes."""

__all__: list[str] = []
