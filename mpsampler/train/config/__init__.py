"""A trainer's config: its keys, its files and its presets."""

__all__: list[str] = []
