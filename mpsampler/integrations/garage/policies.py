"""garage's policies, shown to the core with only the methods that garage's worker would call.

The core prefers ``get_actions``, but a policy written for garage's ``DefaultWorker`` may leave it
empty, or override ``get_action`` alone. Pickled samplers refer to these classes by name.
"""

import functools
import reprlib
from typing import Any

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array
from mpsampler.integrations.garage.devices import DeviceFollower
from mpsampler.policies.interface import is_parameters


class _Adapter:
    def __init__(self, policy: Any, method: str) -> None:
        if isinstance(policy, type) or not hasattr(policy, method):
            raise TypeError(
                f"This worker class needs a policy with {method}, or parameters as a dict, "
                f"tuple or array, not {reprlib.repr(policy)}."
            )
        self._policy = policy

    @functools.cached_property
    def _device(self) -> DeviceFollower:
        return DeviceFollower()

    @property
    def set_param_values(self) -> Any:
        """A property, so that the core sees it missing when the policy lacks it."""
        return self._policy.set_param_values


class SinglePolicy(_Adapter):
    """For ``DefaultWorker``."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy, "get_action")

    def get_action(self, observation: Any) -> Any:
        self._device.follow(self._policy)
        return self._policy.get_action(observation)

    def reset(self) -> None:
        self._device.follow(self._policy)
        self._policy.reset()


class BatchedPolicy(_Adapter):
    """For ``VecWorker`` and ``FragmentWorker``."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy, "get_actions")

    def get_actions(self, observations: Array) -> Any:
        self._device.follow(self._policy)
        return self._policy.get_actions(observations)

    def reset(self, do_resets: Array) -> None:
        self._device.follow(self._policy)
        self._policy.reset(do_resets.tolist())


class ExplorationSchedules:
    """Counts the workers' steps in the caller's exploration policies, whose copies took them.

    In garage's ``LocalSampler`` the policy itself acts, and TD3 relies on that to decay its noise.
    An algorithm that calls ``update`` afterwards does not count them twice: that sets the total.
    """

    def __init__(self, n_workers: int) -> None:
        self._policies: list[Any] = [None] * n_workers

    def follow(self, update: Any) -> None:
        items = update if isinstance(update, list) else [update] * len(self._policies)
        for worker, item in enumerate(items):
            if item is not None and not is_parameters(item):
                self._policies[worker] = item if hasattr(item, "_total_env_steps") else None

    def advance(self, batch: EpisodeBatch) -> None:
        for worker, policy in enumerate(self._policies):
            if policy is not None:
                policy._total_env_steps += int(batch.lengths[batch.worker_ids == worker].sum())
