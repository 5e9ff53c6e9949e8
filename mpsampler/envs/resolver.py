"""The ways of naming an env, for samplers, trainers and rollouts alike."""

import ast
import copy
import dataclasses
import importlib
import os
import reprlib
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs import registration

from mpsampler.data.arguments import parameters_of, takes_keyword
from mpsampler.envs.adapters.dict_envs import as_pettingzoo
from mpsampler.envs.modules import import_named
from mpsampler.envs.updates import (
    EnvUpdate,
    ExistingEnvUpdate,
    MakeFromCreator,
    MakeFromSpec,
    NewEnvUpdate,
    apply_update,
    is_env,
)
from mpsampler.ipc.signals import ignoring

Creator: TypeAlias = Callable[[dict[str, Any]], object]

_creators: dict[str, Creator] = {}


def register_env(name: str, creator: Creator) -> None:
    """Let ``name`` stand for the env that ``creator(env_config)`` returns.

    Each env gets its own copy of the config, which also has the attributes ``worker_index``
    (from 1; 0 for an env that is built only to be looked at) and ``vector_index`` (from 0).
    """
    if not isinstance(name, str) or not callable(creator):
        raise TypeError(f"register_env takes a name and a function, not {name!r} and {creator!r}.")
    _creators[name] = creator


def registered_creator(name: str) -> Creator | None:
    return _creators.get(name)


@dataclasses.dataclass(frozen=True)
class NamedEnv:
    """A registered env that a checkpoint has brought into a process that does not know it."""

    name: str
    creator: Creator


def resolve(env: object, env_config: Mapping[str, object] | None = None) -> Any:
    """A form of ``env`` that another process can build, with ``env_config`` bound. Builds nothing.

    Args:
        env: A gymnasium id or spec, a registered name, ``"module:name"`` for an id, a class or a
            function, a class or a function itself, an env, or an ``EnvUpdate``.
        env_config: Keyword arguments for an id, and for a class or a function unless that takes
            the whole config as its first argument. None where the caller has no such setting.

    Returns:
        A gymnasium spec, a factory, an env or an ``EnvUpdate``.
    """
    if isinstance(env, str):
        env = _find(env, prefer_id=env_config is None)
    config = copy.deepcopy(dict(env_config or {}))
    if isinstance(env, NamedEnv):
        return MakeFromCreator(env.creator, config, whole=True)
    if isinstance(env, registration.EnvSpec):
        return _configured(env, config)
    if isinstance(env, EnvUpdate | MakeFromCreator) or is_env(env):
        if config:
            raise ValueError(
                f"env_config cannot change the {type(env).__name__} that was given as the env. "
                "Give an id, a class or a function instead."
            )
        return env
    if not callable(env):
        raise TypeError(
            "An env must be given as an id, a gymnasium EnvSpec, an env, a factory or an "
            f"EnvUpdate, not {reprlib.repr(env)}. Use a list to give one for each worker."
        )
    whole = _takes_whole_config(env, env_config)
    return env if env_config is None and not whole else MakeFromCreator(env, config, whole=whole)


def as_update(env: object) -> EnvUpdate:
    """The update that gives a worker ``env``, in any form that ``resolve`` takes or returns."""
    source = resolve(env)
    if isinstance(source, EnvUpdate):
        return source
    if isinstance(source, registration.EnvSpec):
        return NewEnvUpdate(MakeFromSpec(source))
    return ExistingEnvUpdate(source) if is_env(source) else NewEnvUpdate(source)


def make_env(env: object, seed: int = 0) -> Any:
    """Build one env here, as a worker would see it. An env that exists already is copied."""
    update = as_update(env)
    if isinstance(update, ExistingEnvUpdate):
        update = copy.deepcopy(update)
    return as_pettingzoo(apply_update(update, None, seed))


def with_render_mode(source: object, mode: str) -> Any:
    """What ``resolve`` returned, with ``render_mode`` set if it is built from such settings."""
    if isinstance(source, registration.EnvSpec):
        return _configured(source, {"render_mode": mode})
    if isinstance(source, MakeFromCreator) and (
        source.whole or takes_keyword(source.creator, "render_mode")
    ):
        return dataclasses.replace(source, config={**source.config, "render_mode": mode})
    return source


def with_rendering(update: EnvUpdate) -> EnvUpdate:
    """An env that is given by its name or spec is made to render; others stay as they are."""
    maker = getattr(update, "env_constructor", None)
    if isinstance(maker, MakeFromSpec) and not maker.spec.kwargs.get("render_mode"):
        return as_update(with_render_mode(maker.spec, "rgb_array"))
    if isinstance(maker, MakeFromCreator) and not maker.config.get("render_mode"):
        return as_update(with_render_mode(maker, "rgb_array"))
    return update


def name_of_env(env: object) -> str:
    """What to call an env in reports and in stored files."""
    if isinstance(env, str):
        return env
    if isinstance(env, NamedEnv | registration.EnvSpec):
        return env.name if isinstance(env, NamedEnv) else env.id
    named = env if hasattr(env, "__qualname__") else type(env)
    return f"{named.__module__}:{named.__qualname__}"


def _find(text: str, *, prefer_id: bool) -> object:
    """The registered creator, spec, class or function that a string names.

    ``"mazes:Maze"`` can mean both a class and the latest version of an id. Samplers read it as
    gymnasium does, and checkpoints hold it for the class.
    """
    if text in _creators:
        return NamedEnv(text, _creators[text])
    if text not in gymnasium.registry:
        _refuse_file(text)
    module, _, name = text.rpartition(":")
    found = None
    try:
        if module:
            found = getattr(import_named(module), name, None)
        elif name.startswith("ALE/") and name not in gymnasium.registry:
            importlib.import_module("ale_py")
        if name in _creators:
            return NamedEnv(name, _creators[name])
        namespace, base, version = registration.parse_env_id(name)
        if version is None and (prefer_id or not callable(found)):
            version = registration.find_highest_version(namespace, base)  # as gymnasium.make does
        env_id = registration.get_env_id(namespace, base, version)
        if callable(found) and env_id not in gymnasium.registry:
            return found
        return gymnasium.spec(env_id)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(
            f"Unknown env id {text!r}: {str(error).rstrip('.')}. An env that gymnasium does not "
            "know, such as a PettingZoo env, is given as a factory or as 'module:function'."
        ) from None


def _refuse_file(text: str) -> None:
    """A file's path cannot name an env in a worker, so say what can."""
    file, _, name = text.rpartition(":") if ":" in text else (text, "", "")
    file = os.path.expanduser(file)
    if os.path.isfile(f"{file}.py") and (os.sep in file or not name):
        file += ".py"
    if not (file.endswith(".py") and os.path.isfile(file)):
        return
    path = Path(os.path.abspath(file))
    if not path.stem.isidentifier():
        raise ValueError(
            f"{text!r} is a file's path, but an env is named as 'module:name'. Rename the file, "
            "so that Python can import it: use only letters, digits and underscores."
        )
    parts = Path(os.path.relpath(path)).with_suffix("").parts
    if all(part.isidentifier() for part in parts):
        module, setting = ".".join(parts), ""
    else:
        module, setting = path.stem, f", with PYTHONPATH={shlex.quote(str(path.parent))}"
    names = [name] if name else _envs_defined_in(path) or ["NAME"]
    spellings = " or ".join(f"{module}:{name}" for name in names)
    raise ValueError(
        f"{text!r} is a file's path, but an env is named by its module and its class, function "
        f"or id. Write {spellings}{setting}."
    )


def _envs_defined_in(path: Path) -> list[str]:
    """The classes in a file that look like envs, or else its functions that may make one."""
    body = []
    with ignoring(OSError, SyntaxError, ValueError):
        body = ast.parse(path.read_bytes()).body
    classes = [
        node.name
        for node in body
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).split("[")[0].endswith("Env") for base in node.bases)
    ]
    functions = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    return classes or [name for name in functions if "env" in name or name.startswith("make")]


def _configured(spec: registration.EnvSpec, config: dict[str, Any]) -> registration.EnvSpec:
    """The spec of the env that ``gymnasium.make(spec, **config)`` would build."""
    if not config:
        return spec
    own = {key: config.pop(key, None) for key in ("max_episode_steps", "disable_env_checker")}
    changes = {key: value for key, value in own.items() if value is not None}
    if own["max_episode_steps"] == -1:  # gymnasium's way of asking for no limit
        changes["max_episode_steps"] = None
    return dataclasses.replace(spec, kwargs={**spec.kwargs, **config}, **changes)


def _takes_whole_config(
    build: Callable[..., object], env_config: Mapping[str, object] | None
) -> bool:
    first = next(iter((parameters_of(build) or {}).values()), None)
    if first is None or first.name == "seed" or first.kind > first.POSITIONAL_OR_KEYWORD:
        return False
    named, required = first.name in ("config", "env_config"), first.default is first.empty
    if env_config is None:
        return named and required
    return first.name not in env_config and (named or required)
