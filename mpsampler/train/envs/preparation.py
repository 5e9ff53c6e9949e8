"""What a config does to each env that is built: adapters for older forms, and preprocessing."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from mpsampler import EnvSpec
from mpsampler.data.arguments import parameters_of
from mpsampler.envs.adapters.dict_envs import DictEnv, as_pettingzoo
from mpsampler.envs.adapters.old_gym import OldGymEnv, adapt_old_gym_env
from mpsampler.envs.updates import layers_of
from mpsampler.ipc.signals import ignoring
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.rllib.keys import with_their_model_keys
from mpsampler.train.rllib.policy_specs import as_mapping_function, is_spec
from mpsampler.train.rllib.preprocessors import PreprocessedEnv

Wrapper = Callable[[Any], Any]

NO_PREPROCESSOR = (
    "The config key 'model.custom_preprocessor' needs a gymnasium env with one agent. Change the "
    "observations in your env instead."
)


def preparation(config: Mapping[str, Any], example: Any) -> Wrapper:
    """The wrapper for envs like ``example``. It returns None if there is nothing to do."""
    settings, preprocessor = config["multiagent"], config["preprocessor"]
    specs = {
        policy_id: EnvSpec(entry[1], entry[2])
        for policy_id, entry in settings["policies"].items()
        if is_spec(entry) and len(entry) == 4 and None not in entry[1:3]
    }
    model = {**config["model"], "custom_model": None}
    return functools.partial(
        _prepared,
        config["preset"],
        specs,
        settings["policy_mapping_fn"],
        old_form=_resets_in_old_form(example),
        preprocessor=preprocessor,
        options=with_their_model_keys(model) if callable(preprocessor) else None,
    )


def is_atari(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) and hasattr(env.unwrapped, "ale")


def for_atari(env: Any, asker: str = "The preset 'atari'") -> gymnasium.Env[Any, Any]:
    """Stacks of small grey frames. Rewards and episode ends stay the env's own."""
    if not is_atari(env):
        raise ConfigError(f"{asker} needs an ALE env such as ALE/Pong-v5, not {env}.")
    game = env.unwrapped
    if env.observation_space != game.observation_space or len(game.observation_space.shape) < 2:
        raise ConfigError(
            f"{asker} does the preprocessing, so it needs the game's plain screen, not "
            f"{env.observation_space}."
        )
    # The wrapper skips frames itself, to take the maximum of the last two. It reads this attribute.
    game._frameskip = 1
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


def _prepared(
    preset: str | None,
    specs: dict[str, EnvSpec],
    mapping: Any,
    env: Any,
    *,
    old_form: bool = False,
    preprocessor: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    result = adapt_old_gym_env(env)
    if result is None and old_form:
        result = _with_adapter_inside(env)
    if result is None and specs and isinstance(adapted := as_pettingzoo(env), DictEnv):
        result = _with_spaces_of_policies(adapted, specs, mapping)
    ready = env if result is None else result
    if preset == "atari":
        ready = for_atari(ready)
    elif isinstance(preprocessor, str) and is_atari(ready):
        if preprocessor == "rllib":
            raise ConfigError(
                "The config key 'preprocessor_pref' is 'rllib', which is not offered for Atari "
                "games. Give 'deepmind', or leave it out for the game's own observations."
            )
        if len(ready.observation_space.shape) > 1:  # as in RLlib, a game's RAM stays as it is
            ready = for_atari(ready, "The config key 'preprocessor_pref'")
    if callable(preprocessor):
        if not isinstance(ready, gymnasium.Env):
            raise ConfigError(NO_PREPROCESSOR)
        ready = PreprocessedEnv(ready, preprocessor, options or {})
    return result if ready is env else ready


def _resets_in_old_form(env: Any) -> bool:
    """Where the signature of ``reset`` fits both of gym's forms, what it returns shows which."""
    inner = layers_of(env)[-1]
    if not isinstance(inner, gymnasium.Env) or as_pettingzoo(inner) is not inner:
        return False
    parameters = parameters_of(inner.reset) or {}
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    if "return_info" in parameters or (takes_any and "seed" not in parameters):
        with ignoring(Exception):  # a worker will report it, with its place
            result: Any = inner.reset()
            is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
            space = inner.observation_space
            return not is_pair or (isinstance(space, gymnasium.spaces.Tuple) and result in space)
    return False


def _with_adapter_inside(env: Any) -> Any:
    *outer, inner = layers_of(env)
    if not outer:
        return OldGymEnv(inner)
    outer[-1].env = OldGymEnv(inner)
    return env


def _with_spaces_of_policies(env: DictEnv, specs: dict[str, EnvSpec], mapping: Any) -> Any:
    """In RLlib the policies' specs say what the spaces are, and an env needs none of its own."""
    if env.has_spaces_by_agent:
        return None
    first, *others = specs.values()
    if any(spec != first for spec in others):
        policy_of = as_mapping_function(mapping, list(specs), env.possible_agents)
        env.spec_of = lambda agent: specs.get(policy_of(agent))
    elif getattr(env.env, "action_space", None) is None:
        vars(env.env).update(
            observation_space=first.observation_space, action_space=first.action_space
        )
    else:
        return None
    return env
