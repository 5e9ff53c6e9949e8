"""What is measured: envs, policies, our own contenders, and the table in ``selection``."""

__all__: list[str] = []
