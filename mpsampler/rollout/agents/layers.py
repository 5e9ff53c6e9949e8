"""Recording every layer of a policy and silencing units, without being told the layers' sizes."""

import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler.data.nest import Array, Nest
from mpsampler.policies import interface
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.seeding.generators import GlobalRandomState

__all__ = ["with_hooks"]


def with_hooks(policy: Any, *, record: bool, masks: Mapping[str, Any] | None = None) -> Any:
    """A policy with hooks on its torch layers, or None if it has no such layers.

    Args:
        record: Report the output of each innermost layer that runs once in a step.
        masks: By layer, a 0 or 1 for each unit, or ``{"ablate": [unit, ...]}``.
    """
    if isinstance(policy, PolicyMap):
        hooked = {
            key: with_hooks(own, record=record, masks=masks) for key, own in policy.policies.items()
        }
        hooked = {key: own for key, own in hooked.items() if own is not None}
        return policy.with_policies(policy.policies | hooked) if hooked else None
    if not (layers := _layers(policy)):
        return None
    for name, mask in (masks or {}).items():
        if name not in layers:
            raise ValueError(f"The policy has no layer {name!r}. It has {', '.join(layers)}.")
        if isinstance(mask, Mapping) and not _lists_units(mask):
            raise ValueError(f"The mask for {name!r} must be 0s and 1s, or {{ablate: [units]}}.")
    return _LateHooks(policy, record, dict(masks or {}))


def _lists_units(mask: Mapping[str, Any]) -> bool:
    units = mask.get("ablate")
    return len(mask) == 1 and isinstance(units, list) and all(type(u) is int for u in units)


class _LateHooks:
    """Sets its hooks at the first step, which shows each layer's size and whether it runs."""

    def __init__(self, policy: Any, record: bool, masks: dict[str, Any]) -> None:
        self._policy, self._record, self._masks = policy, record, masks
        self._hooked: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy ask before there is a policy
            raise AttributeError(name)
        if name == ("get_actions" if interface.acts_in_batches(self._policy) else "get_action"):
            return functools.partial(self._act, name)
        return getattr(self._policy, name)

    def _act(self, method: str, observations: Nest) -> Any:
        if self._hooked is None:
            from mpsampler.integrations.torch import mask_activations, record_activations

            widths, hooked = _output_widths(self._policy, observations), self._policy
            if masks := {name: _mask(name, own, widths) for name, own in self._masks.items()}:
                hooked = mask_activations(hooked, masks)
            innermost = (n for n, own in _layers(self._policy).items() if not list(own.children()))
            once = [name for name in innermost if len(widths[name]) == 1 and widths[name][0]]
            self._hooked = record_activations(hooked, once if self._record else [])
        return getattr(self._hooked, method)(observations)


def _mask(name: str, given: Any, widths: Mapping[str, list[int]]) -> Array:
    if not isinstance(given, Mapping):
        return np.asarray(given)
    if not widths[name]:
        raise ValueError(f"The layer {name!r} does not run when the policy acts.")
    units = range(widths[name][0])
    if wrong := [unit for unit in given["ablate"] if unit not in units]:
        raise ValueError(f"The layer {name!r} has {len(units)} units, and so no unit {wrong[0]}.")
    return ~np.isin(units, given["ablate"])


def _output_widths(policy: Any, observations: Nest) -> dict[str, list[int]]:
    """Each layer's units or channels, each time that it runs; 0 for an output that is no tensor.

    It tries a copy and restores the generators, so that the episode is the same as without.
    """
    probe, state, torch = copy.deepcopy(policy), GlobalRandomState(), sys.modules["torch"]
    widths: dict[str, list[int]] = defaultdict(list)

    def note(name: str, layer: Any, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) else output
        if not torch.is_tensor(values):
            widths[name].append(0)
            return
        axis = 1 if values.ndim > 2 and not isinstance(layer, torch.nn.RNNBase) else -1
        widths[name].append(values.shape[axis] if values.ndim else 1)

    for name, layer in _layers(probe).items():
        layer.register_forward_hook(functools.partial(note, name))
    (interface.batched(probe) or probe.get_action)(copy.deepcopy(observations))
    state.restore()
    return widths


def _layers(policy: Any) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    held = {"": policy} if isinstance(policy, torch.nn.Module) else getattr(policy, "__dict__", {})
    return {
        name: layer
        for prefix, module in held.items()
        if isinstance(module, torch.nn.Module)
        for name, layer in module.named_modules(prefix=prefix)
        if name
    }
