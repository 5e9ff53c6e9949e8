"""Episode stores: folders of episodes that survive a kill and open without running code."""

from mpsampler.store.reader import EpisodeStore, salvage
from mpsampler.store.writer import StoreWriter

__all__ = ["EpisodeStore", "StoreWriter", "salvage"]
