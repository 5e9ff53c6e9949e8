"""What a worker's command handler needs from whatever does the jobs."""

import abc
from typing import Any

from mpsampler.data.layout import Target
from mpsampler.envs.group import Envs
from mpsampler.ipc.waiting import Waiter


class Driver(abc.ABC):
    """Holds a worker's envs and agent, and does its jobs: a sampler's, or a vector env's."""

    @property
    @abc.abstractmethod
    def envs(self) -> Envs: ...

    @abc.abstractmethod
    def run(self, job: tuple[Any, ...], target: Target | None) -> Any:
        """Do a job, and return its result."""

    @abc.abstractmethod
    def update_envs(self, update: Any) -> None: ...

    @abc.abstractmethod
    def close_envs(self) -> None: ...

    def update_agent(self, update: Any) -> None:
        raise NotImplementedError

    def set_attributes(self, update: Any) -> None:
        """Apply a ``SetAttrUpdate``, or a list of them, and leave all else as it is."""
        raise NotImplementedError

    def after_reply(self, waiter: Waiter) -> None:  # noqa: B027
        """In a process of its own: work that needs no command, until ``waiter`` sees the next."""

    def locate(self, error: BaseException) -> str:
        """In which env, episode and step an exception was raised, as far as that is known."""
        return ""

    def shutdown(self) -> None:  # noqa: B027
        """Called once, before the envs are closed for the last time."""
