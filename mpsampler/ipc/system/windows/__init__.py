"""Windows."""

__all__: list[str] = []
