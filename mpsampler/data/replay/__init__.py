"""A replay buffer for any batch."""

__all__: list[str] = []
