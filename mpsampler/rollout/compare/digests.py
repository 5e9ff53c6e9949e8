"""Telling whether an agent has changed since its episodes were sampled."""

import hashlib
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from mpsampler.envs.seeding import find_generators
from mpsampler.train import checkpoints


def digest_of_files(source: str | Path) -> str:
    """Of a checkpoint's bytes. A copy that keeps times and sizes would fool anything less."""
    total = hashlib.sha256()
    if isinstance(source, Path):
        folder = checkpoints.find(source)
        for path in sorted(folder.iterdir()) if folder else [source, Path(f"{source}.zip")]:
            if path.is_file():
                total.update(_digest_of_file(path))
    return total.hexdigest()


def digest_of_code(source: str | Path, env: str, policy: Any) -> str:
    """Of the modules that are named, and of the weights that a named policy has loaded."""
    total = hashlib.sha256()
    for name in source, env:
        module = sys.modules.get(name.rpartition(":")[0]) if isinstance(name, str) else None
        if module is None:
            continue
        if (file := getattr(module, "__file__", None)) and Path(file).is_file():
            total.update(_digest_of_file(Path(file)))
        if name is source:
            weights = [value for value in vars(module).values() if _holds_weights(value)]
            _StablePickler(types.SimpleNamespace(write=total.update), policy).dump(
                [policy, weights]
            )
    return total.hexdigest()


def _digest_of_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _holds_weights(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = (np.ndarray, torch.Tensor, torch.nn.Module) if torch else (np.ndarray,)
    if isinstance(value, dict):
        return any(isinstance(item, kinds) for item in value.values())
    return isinstance(value, kinds) or (
        hasattr(value, "get_param_values") and not isinstance(value, type)
    )


class _StablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between runs for equal policies. If it misses any, they run anew."""

    def __init__(self, file: Any, policy: Any) -> None:
        super().__init__(file)
        # Workers seed these for each episode, so their state here has no effect.
        self._generators = {id(g) for g in find_generators(policy) if not hasattr(g, "contains")}

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(obj, torch.Tensor):  # its own pickle has an address
            data = obj.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return tuple, ([str(obj.dtype), tuple(obj.shape), data],)
        if id(obj) in self._generators:
            return tuple, ()
        return super().reducer_override(obj)
