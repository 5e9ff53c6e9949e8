"""Copying what the user has given, within a worker, as sending it to another would."""

import copy
import sys
from typing import TypeVar

from gymnasium.utils import EzPickle

from mpsampler.envs.reachable import find_instances
from mpsampler.ipc import pickling

T = TypeVar("T")


def copy_of(obj: T) -> T:
    """Like ``deepcopy``, which builds an ``EzPickle`` env anew and cuts a manager's proxy loose."""
    proxy = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", EzPickle)
    found = find_instances(obj, (EzPickle, proxy))
    if any(isinstance(each, EzPickle) for each in found):
        return pickling.load(pickling.dump(obj))  # type: ignore[no-any-return]
    return copy.deepcopy(obj, {id(each): each for each in found})
