"""Bridges to other libraries. Each imports its library only when it is itself imported."""

__all__: list[str] = []
