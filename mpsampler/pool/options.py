"""A sampler's settings, beyond those of its worker factory."""

import numbers
from dataclasses import dataclass
from typing import Literal

from mpsampler.data.arguments import one_of, optional_limit, whole_number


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

    def __post_init__(self) -> None:
        self.max_restarts = whole_number("max_restarts", self.max_restarts, 0)
        self.threads_per_worker = whole_number("threads_per_worker", self.threads_per_worker)
        self.max_batch_bytes = optional_limit("max_batch_bytes", self.max_batch_bytes)
        one_of("on_error", self.on_error, "raise", "restart")
        one_of("quota", self.quota, "fixed", "balanced")
        one_of("start_method", self.start_method, "exec", "fork")
        if self.check_finite not in (True, False):
            raise TypeError(f"check_finite must be True or False, not {self.check_finite!r}.")
        if self.progress not in (True, False, None):
            raise TypeError(f"progress must be True, False or None, not {self.progress!r}.")
        if self.step_timeout is not None:
            if isinstance(self.step_timeout, bool) or not isinstance(
                self.step_timeout, numbers.Real
            ):
                raise TypeError(f"step_timeout must be seconds or None, not {self.step_timeout!r}.")
            if not self.step_timeout > 0:
                raise ValueError(f"step_timeout must be positive, not {self.step_timeout!r}.")
