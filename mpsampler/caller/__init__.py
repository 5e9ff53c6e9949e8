"""What a worker takes from the process that started it, so that it behaves like that process."""

__all__: list[str] = []
