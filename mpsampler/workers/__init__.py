"""One stepping loop, and the workers built on it. Private."""

__all__: list[str] = []
