"""A sampler's settings, beyond those of its worker factory."""

import numbers
from dataclasses import dataclass
from typing import Literal

from mpsampler.data.arguments import one_of, optional_limit, whole_number
from mpsampler.ipc.process.keeper import CLOSE_SECONDS


@dataclass
class Options:
    max_restarts: int = 3
    on_error: Literal["raise", "restart"] = "raise"
    step_timeout: float | None = None
    quota: Literal["fixed", "balanced"] = "fixed"
    check_finite: bool = False
    max_batch_bytes: int | None = None
    threads_per_worker: int = 1
    start_method: Literal["exec", "fork"] = "exec"
    progress: bool | None = None
    inference: Literal["workers", "parent"] = "workers"
    reseed_generators: bool = True
    close_timeout: float = CLOSE_SECONDS
    concurrent_envs: bool = False

    def __post_init__(self) -> None:
        self.max_restarts = whole_number("max_restarts", self.max_restarts, 0)
        self.threads_per_worker = whole_number("threads_per_worker", self.threads_per_worker)
        self.max_batch_bytes = optional_limit("max_batch_bytes", self.max_batch_bytes)
        one_of("on_error", self.on_error, "raise", "restart")
        one_of("quota", self.quota, "fixed", "balanced")
        one_of("start_method", self.start_method, "exec", "fork")
        one_of("inference", self.inference, "workers", "parent")
        for name in "check_finite", "reseed_generators", "concurrent_envs":
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.progress not in (True, False, None):
            raise TypeError(f"progress must be True, False or None, not {self.progress!r}.")
        if self.step_timeout is not None:
            _check_seconds("step_timeout", self.step_timeout)
        _check_seconds("close_timeout", self.close_timeout)


def _check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be seconds, not {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be positive, not {value!r}.")
