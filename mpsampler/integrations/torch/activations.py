"""Recording and silencing the units of a policy's layers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from mpsampler.data.nest import Nest
from mpsampler.policies import interface

# What a wrapper must pass on for the sampler to treat it as it would the policy.
_FORWARDED = ("stateless", "reset", "observe", "get_row_states", "set_row_states")


def record_activations(policy: Any, layer_names: Iterable[str]) -> Any:
    """A policy that also puts each named layer's output in ``agent_infos["activations/<name>"]``.

    Names are dotted paths from the policy, as in ``named_modules``; a policy that is not itself
    a module can hold one as an attribute. Each layer must run once per step. The result shares
    ``policy``'s weights, and takes the same parameter updates.
    """
    names = [layer_names] if isinstance(layer_names, str) else list(layer_names)
    return _Hooked(policy, names, {})


def mask_activations(policy: Any, masks: Mapping[str, ArrayLike]) -> Any:
    """A policy whose named layers' outputs are multiplied by masks: 0 silences a unit, 1 keeps it.

    A mask has the shape of one row's output or of its leading axes, such as a convolution's
    channels. For an LSTM or GRU, the hidden state of its last layer is masked too.
    """
    arrays = {name: np.asarray(mask) for name, mask in masks.items()}
    for name, mask in arrays.items():
        if not np.isin(mask, (0, 1)).all():
            raise ValueError(f"The mask for {name!r} must hold only 0 and 1, or False and True.")
    return _Hooked(policy, [], {name: torch.tensor(mask == 0) for name, mask in arrays.items()})


class _Hooked:
    """Hooks are in place only during a step, so the wrapped policy is never changed."""

    def __init__(self, policy: Any, recorded: list[str], silenced: dict[str, Tensor]) -> None:
        interface.check_agent(policy)
        self.policy = policy
        self._recorded = recorded
        self._silenced = silenced
        for name in (*recorded, *silenced):
            self._layer(name)

    def __getattr__(self, name: str) -> Any:
        policy = vars(self).get("policy")  # absent while unpickling
        if policy is not None:
            if name == ("get_actions" if interface.acts_in_batches(policy) else "get_action"):
                act = interface.batched(policy) or policy.get_action
                return functools.partial(self._act, name, act)
            if name == "set_param_values" and interface.takes_parameters(policy):
                return functools.partial(interface.set_parameters, policy)
            if name in (*_FORWARDED, "get_param_values", "state_dict"):
                return getattr(policy, name)
        raise AttributeError(name)

    def _act(
        self, method: str, act: Callable[[Nest], Any], observations: Nest
    ) -> tuple[Any, dict[Any, Any]]:
        outputs: dict[str, list[Tensor]] = {name: [] for name in self._recorded}
        with self._hooks(outputs):
            actions, infos = interface.unpack_pair(method, act(observations))
        recorded = {}
        for name, seen in outputs.items():
            if len(seen) != 1:
                raise ValueError(f"The layer {name!r} ran {len(seen)} times in a step, not once.")
            alone = method == "get_action" and seen[0].ndim > 1
            recorded[f"activations/{name}"] = seen[0].squeeze(0) if alone else seen[0]
        return actions, {**infos, **recorded}

    @contextlib.contextmanager
    def _hooks(self, outputs: dict[str, list[Tensor]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            ran: set[str] = set()
            for name, silenced in self._silenced.items():
                hook = _silencer(name, silenced, ran)
                # First in line, so that a recording of the same layer sees the masked output.
                stack.enter_context(self._layer(name).register_forward_hook(hook, prepend=True))
            for name, seen in outputs.items():
                stack.enter_context(self._layer(name).register_forward_hook(_recorder(seen)))
            yield
            if unused := self._silenced.keys() - ran:
                raise ValueError(f"The masked layers {sorted(unused)} were not called in a step.")

    def _layer(self, name: str) -> nn.Module:
        root = self.policy
        while isinstance(root, _Hooked):
            root = root.policy
        layer = root
        for part in name.split("."):
            layer = getattr(layer, part, None)
        if not isinstance(layer, nn.Module):
            raise ValueError(f"The policy has no layer {name!r}. It has {_layer_names(root)}.")
        return layer


def _layer_names(policy: Any) -> list[str]:
    if isinstance(policy, nn.Module):
        return [name for name, _ in policy.named_modules() if name]
    held = {k: v for k, v in getattr(policy, "__dict__", {}).items() if isinstance(v, nn.Module)}
    return [name for key, module in held.items() for name, _ in module.named_modules(prefix=key)]


def _recorder(seen: list[Tensor]) -> Callable[..., None]:
    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) else output
        if not isinstance(values, Tensor):
            raise TypeError(f"{layer} gives a {type(values).__name__}, which cannot be recorded.")
        if isinstance(layer, nn.RNNBase) and values.ndim == 3:
            values = values.select(1 if layer.batch_first else 0, -1)
        seen.append(values.detach().clone())  # a later layer may work in place

    return hook


def _silencer(name: str, silenced: Tensor, ran: set[str]) -> Callable[..., Any]:
    def silence(values: Tensor, first_axis: int) -> Tensor:
        units = values.shape[first_axis:]
        if units[: silenced.ndim] != silenced.shape:
            raise ValueError(
                f"The mask for {name!r} has shape {tuple(silenced.shape)}, but the layer's units "
                f"have shape {tuple(units)}."
            )
        shape = (*silenced.shape, *[1] * (len(units) - silenced.ndim))
        return values.masked_fill(silenced.to(values.device).reshape(shape), 0)

    def hook(layer: nn.Module, inputs: Any, output: Any) -> Any:
        ran.add(name)
        if isinstance(layer, nn.RNNBase):
            values, state = output
            hidden = state[0] if isinstance(state, tuple) else state
            hidden = torch.cat([hidden[:-1], silence(hidden[-1:], -1)])
            return silence(values, -1), (hidden, state[1]) if isinstance(state, tuple) else hidden
        values = output[0] if isinstance(output, tuple) else output
        # A layer may be given a single sample, with no axis for rows.
        unit_axes = 1 + len(layer.kernel_size) if isinstance(layer, _ConvNd) else 1
        values = silence(values, min(1, values.ndim - unit_axes))
        return (values, *output[1:]) if isinstance(output, tuple) else values

    return hook
