"""The module paths in stored pickles, and where those things live now."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

#: By old module: the module that has all of its names now, or else the new place of each name.
MOVED: dict[str, str | dict[str, str]] = {
    "mpsampler.envs.dict_envs": "mpsampler.envs.adapters.dict_envs",
    "mpsampler.envs.old_gym": "mpsampler.envs.adapters.old_gym",
    "mpsampler.envs.pettingzoo": "mpsampler.envs.adapters.pettingzoo",
    "mpsampler.envs.registries": "mpsampler.caller.registries",
    "mpsampler.integrations.garage.hosting": {
        "Envelope": "mpsampler.integrations.garage.custom_workers:PlaceholderEnv",
        "HostedWorker": "mpsampler.integrations.garage.custom_workers:CustomWorker",
    },
    # ActorCriticPolicy reads its action space from what these held.
    "mpsampler.integrations.torch.distributions": {
        "CategoricalActions": "types:SimpleNamespace",
        "GaussianActions": "types:SimpleNamespace",
    },
    "mpsampler.integrations.torch.numpy_forward": "mpsampler.networks.numpy_forward",
    "mpsampler.samplers.stats": "mpsampler.pool.stats",
    "mpsampler.train.actions": "mpsampler.networks.actions",
    "mpsampler.train.actor": "mpsampler.train.algorithms.actor",
    "mpsampler.train.actor_critic": "mpsampler.train.algorithms.actor_critic",
    "mpsampler.train.adam": "mpsampler.train.algorithms.adam",
    "mpsampler.train.callbacks": "mpsampler.train.experience.callbacks",
    "mpsampler.train.dqn": "mpsampler.train.algorithms.dqn",
    "mpsampler.train.encoding": "mpsampler.networks.encoding",
    "mpsampler.train.envs": {
        "_WrappingCreator": "mpsampler.train.envs.training_env:_WrappingCreator",
        "_call_with_agent": "mpsampler.train.rllib.policy_specs:_call_with_agent",
        "_create": "mpsampler.train.envs.training_env:_create",
        "_prepared": "mpsampler.train.envs.preparation:_prepared",
    },
    "mpsampler.train.fixed_policies": "mpsampler.train.rllib.fixed_policies",
    "mpsampler.train.inputs": "mpsampler.train.experience.inputs",
    "mpsampler.train.learner": "mpsampler.train.algorithms.learner",
    "mpsampler.train.mocks": "mpsampler.train.algorithms.mocks",
    "mpsampler.train.model_v2": "mpsampler.train.rllib.model_v2",
    "mpsampler.train.networks": {
        "_Branches": "mpsampler.networks.layers:Branches",
        "_ChannelsFirst": "mpsampler.networks.layers:_ChannelsFirst",
    },
    "mpsampler.train.offline": "mpsampler.train.experience.offline",
    "mpsampler.train.on_policy": "mpsampler.train.algorithms.on_policy",
    "mpsampler.train.optimiser": "mpsampler.train.algorithms.optimiser",
    "mpsampler.train.ppo": {
        "ActorCritic": "mpsampler.train.algorithms.actor_critic:ActorCritic",
        "PPOPolicy": "mpsampler.train.algorithms.actor_critic:StochasticPolicy",
    },
    "mpsampler.train.reward_scale": "mpsampler.train.algorithms.reward_scale",
    "mpsampler.train.saved": "mpsampler.train.saving.saved",
    "mpsampler.train.script": "mpsampler.train.algorithms.script",
}


def install() -> None:
    if _OldModules not in sys.meta_path:
        sys.meta_path.append(_OldModules)


def forwarder(old: str) -> Callable[[str], object]:
    """The ``__getattr__`` of a module, which finds the names that have left it."""
    new = MOVED[old]

    def find(name: str) -> object:
        place = f"{new}:{name}" if isinstance(new, str) else new.get(name)
        if place is None or name.startswith("__"):
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return pkgutil.resolve_name(place)

    return find


class _OldModules:
    """The last finder, and the loader of what it finds: modules that only forward their names."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return importlib.util.spec_from_loader(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)
