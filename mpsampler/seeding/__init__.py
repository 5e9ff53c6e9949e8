"""Finding and seeding random generators."""

__all__: list[str] = []
