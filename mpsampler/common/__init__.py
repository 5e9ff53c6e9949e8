"""Plumbing that several layers share: files, signals, the progress bar and tagged JSON."""

__all__: list[str] = []
