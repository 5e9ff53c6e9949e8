"""Finding what a ``module:name`` string or an env id stands for."""

import dataclasses
import functools
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from typing import Any

from mpsampler.envs import updates

__all__ = ["env_source", "import_object", "is_import_path"]


def is_import_path(text: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", text) is not None


def import_object(name: str) -> Any:
    # A console script, unlike "python -m", leaves the working directory off the path.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return pkgutil.resolve_name(name)


def env_source(env: Any, env_config: Mapping[str, Any]) -> Any:
    """What a sampler takes, for an env that is to be built with these keyword arguments."""
    if isinstance(env, str) and is_import_path(env):
        env = import_object(env)
    elif isinstance(env, str):
        env = updates.as_update(env).env_constructor.spec  # type: ignore[attr-defined]
        return dataclasses.replace(env, kwargs={**env.kwargs, **env_config})
    return functools.partial(env, **env_config) if env_config else env
