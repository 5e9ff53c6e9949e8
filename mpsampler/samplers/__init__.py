"""Planning, supervising and gathering calls. Private."""

__all__: list[str] = []
