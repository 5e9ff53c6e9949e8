"""Where workers live: in the caller, in processes of their own, or on a Ray cluster."""

__all__: list[str] = []
