"""Workers as a pool: starting them, sending them jobs, and rebuilding those that fail."""

__all__: list[str] = []
