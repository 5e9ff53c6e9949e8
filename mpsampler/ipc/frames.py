"""The types that the ways of pickling share."""

from typing import TypeAlias

#: One piece of a pickled object: its stream, or the bytes of one of its arrays.
Frame: TypeAlias = bytes | bytearray | memoryview
#: How to build an object again, as ``__reduce__`` says it.
Reduced: TypeAlias = tuple[object, ...]
