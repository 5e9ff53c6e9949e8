"""Starting, watching and ending processes."""

__all__: list[str] = []
