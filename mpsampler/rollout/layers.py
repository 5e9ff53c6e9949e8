"""Recording every layer of a policy, without being told their names."""

import copy
import functools
import sys
from collections import Counter
from typing import Any

from mpsampler.data.nest import Nest
from mpsampler.envs.seeding import GlobalRandomState
from mpsampler.policies import interface
from mpsampler.policies.policy_map import PolicyMap


def with_all_layers(policy: Any) -> Any:
    """A policy that reports the output of each torch layer that runs once in a step.

    It is None if there are no torch layers.
    """
    if isinstance(policy, PolicyMap):
        hooked = {key: with_all_layers(own) for key, own in policy.policies.items()}
        hooked = {key: own for key, own in hooked.items() if own is not None}
        return PolicyMap({**policy.policies, **hooked}, policy.mapping_fn) if hooked else None
    return _AllLayers(policy) if _innermost_layers(policy) else None


class _AllLayers:
    """Chooses the layers at its first step: a critic's, for one, may never run."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._recorder: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy ask before there is a policy
            raise AttributeError(name)
        if name == ("get_action" if interface.batched(self._policy) is None else "get_actions"):
            return functools.partial(self._act, name)
        return getattr(self._policy, name)

    def _act(self, method: str, observations: Nest) -> Any:
        if self._recorder is None:
            from mpsampler.integrations.torch import record_activations

            names = _layers_that_run_once(self._policy, observations)
            self._recorder = record_activations(self._policy, names)
        return getattr(self._recorder, method)(observations)


def _layers_that_run_once(policy: Any, observations: Nest) -> list[str]:
    """Tries a copy and restores the generators, so that the episode is the same as without."""
    trial, state = copy.deepcopy(policy), GlobalRandomState()
    runs: Counter[str] = Counter()

    def count(name: str, layer: Any, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) else output
        runs[name] += 1 if sys.modules["torch"].is_tensor(values) else 2

    for name, layer in _innermost_layers(trial).items():
        layer.register_forward_hook(functools.partial(count, name))
    (interface.batched(trial) or trial.get_action)(copy.deepcopy(observations))
    state.restore()
    return [name for name, times in runs.items() if times == 1]


def _innermost_layers(policy: Any) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    held = {"": policy} if isinstance(policy, torch.nn.Module) else getattr(policy, "__dict__", {})
    return {
        name: layer
        for prefix, module in held.items()
        if isinstance(module, torch.nn.Module)
        for name, layer in module.named_modules(prefix=prefix)
        if name and next(layer.children(), None) is None
    }
