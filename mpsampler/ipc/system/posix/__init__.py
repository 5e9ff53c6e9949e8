"""Linux and macOS. What only Linux has is used under ``host.LINUX``."""

__all__: list[str] = []
