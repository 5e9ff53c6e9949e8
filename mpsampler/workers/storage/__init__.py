"""Where a worker's steps go, and how they become a batch."""

__all__: list[str] = []
