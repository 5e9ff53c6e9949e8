"""torch modules as policies: their wrappers for training, and their batch normalisation."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from mpsampler.data.nest import Nest
from mpsampler.envs.reachable import find_instances
from mpsampler.ipc.torch_modules import fix_lazy_weights

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")

#: The attributes under which torch's wrappers keep their module, and so the prefixes of its keys.
_COMPILED, _PARALLEL = "_orig_mod", "module"


def unwrapped(policy: Any, *, keep_compiled: bool = False) -> Any:
    """The module inside ``DataParallel``, ``DistributedDataParallel`` and ``torch.compile``."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(policy, torch.nn.Module):
        return policy
    parallel = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    if type(policy) in parallel:
        return unwrapped(policy.module, keep_compiled=keep_compiled)
    if _COMPILED not in policy._modules:
        return policy
    inner = unwrapped(compiled := policy._modules[_COMPILED])
    return policy if keep_compiled and inner is compiled else inner


def with_keys_of(module: "nn.Module", params: Mapping[str, object]) -> Mapping[str, object]:
    """A ``state_dict`` under the module's own keys, if only wrappers make the two differ."""
    wrappers = {_COMPILED, _PARALLEL}
    if wrappers.isdisjoint([*module._modules, str(next(iter(params), "")).partition(".")[0]]):
        return params

    def bare(key: object) -> str:
        head, _, rest = str(key).partition(".")
        return bare(rest) if head in wrappers else str(key)

    keys = module.state_dict().keys()
    own = {bare(key): key for key in keys}
    if params.keys() == keys or len(own) != len(params) or set(map(bare, params)) != own.keys():
        return params
    return {own[bare(key)]: value for key, value in params.items()}


def with_rows_apart(policy: object, act: Callable[[Nest], T]) -> Callable[[Nest], T]:
    """``act``, with the policy's batch normalisation on its running statistics.

    On those of the batch, each env's action would depend on the other envs.
    """
    layers = list(filter(_is_batch_norm, _layers_in(policy)))
    for layer in layers:
        if layer.running_mean is None:
            raise TypeError(
                f"The policy's {layer} keeps no running statistics, so even after eval() each "
                "env's action would depend on the other envs. Let it track them, or use LayerNorm."
            )
    if not layers:
        return act

    def act_on_running_statistics(observations: Nest) -> T:
        training = [layer for layer in layers if layer.training]  # the policy may be the caller's
        try:
            for layer in training:
                layer.training = False
            return act(observations)
        finally:
            for layer in training:
                layer.training = True

    return act_on_running_statistics


def fix_lazy_layers(policy: object) -> None:
    """Before a copy that is not pickled, which would otherwise draw weights of its own."""
    for layer in _layers_in(policy):
        if isinstance(layer, sys.modules["torch"].nn.modules.lazy.LazyModuleMixin):
            fix_lazy_weights(layer)


def _layers_in(policy: object) -> list["nn.Module"]:
    torch = sys.modules.get("torch")
    modules = find_instances(policy, (torch.nn.Module,), in_code=True) if torch else []
    return [layer for module in modules for layer in module.modules()]


def _is_batch_norm(layer: object) -> bool:
    scripted = str(getattr(layer, "original_name", ""))
    base = sys.modules["torch"].nn.modules.batchnorm._BatchNorm
    return isinstance(layer, base) or scripted.startswith("BatchNorm")
