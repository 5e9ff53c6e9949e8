"""What scripts written for RLlib expect."""

__all__: list[str] = []
