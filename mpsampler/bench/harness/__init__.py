"""Timing contenders in turns, and showing, saving and comparing the results."""

__all__: list[str] = []
