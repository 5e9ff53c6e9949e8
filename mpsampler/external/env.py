"""An env that runs in a thread of the trainer's process, and asks for its actions."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gymnasium import Space

from mpsampler.data.batch import EpisodeBatch
from mpsampler.external.protocol import RequestError
from mpsampler.external.reader import ExternalReader
from mpsampler.train.experience.inputs import InputReader, IOContext

_Result = TypeVar("_Result")


class ExternalEnv(threading.Thread):
    """A simulator that cannot be stepped. A subclass defines ``run``, which plays episodes.

    A trainer takes it as its env, starts the thread in its first iteration, and raises whatever
    ``run`` raises. Once the trainer has stopped, the next call ends the thread. The methods may be
    called from any thread, and mean what those of ``PolicyClient`` do.

    Args:
        max_concurrent: The most episodes that may be open at once.
        max_queued_steps: Calls wait while this many steps wait for the trainer. If the trainer's
            batch is larger, that is the limit.
        episode_timeout: The seconds without a call after which an episode is abandoned.
    """

    def __init__(
        self,
        action_space: Space[Any],
        observation_space: Space[Any],
        max_concurrent: int = 1024,
        *,
        max_queued_steps: int = 2048,
        episode_timeout: float = 300.0,
    ) -> None:
        super().__init__(daemon=True)
        self.action_space, self.observation_space = action_space, observation_space
        self.__limits = max_concurrent, max_queued_steps, episode_timeout
        self.__reader: ExternalReader | None = None

    def run(self) -> None:
        """Play episodes for as long as the trainer is to learn."""
        raise NotImplementedError("A subclass of ExternalEnv must define run().")

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Open an episode, and return its id."""
        reply = self.__call(lambda reader: reader.start_episode(episode_id, training_enabled))
        return str(reply["episode_id"])

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """The policy's action for this observation."""
        return self.__call(lambda reader: reader.get_action(episode_id, observation))["action"]

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Report an action that was chosen elsewhere."""
        self.__call(lambda reader: reader.log_action(episode_id, observation, action))

    def log_returns(
        self, episode_id: str, reward: float, info: Mapping[str, Any] | None = None
    ) -> None:
        """Add to the reward of the last action."""
        self.__call(lambda reader: reader.log_returns(episode_id, reward, info))

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Close an episode with its last observation. ``truncated`` says that it was cut short."""
        self.__call(lambda reader: reader.end_episode(episode_id, observation, truncated))

    def as_input(self, ioctx: IOContext) -> InputReader:
        """Called by the trainer that takes this env."""
        if self.__reader is not None:
            raise ValueError("An ExternalEnv serves one trainer. Make a new one for the next.")
        self.__reader = _ThreadReader(self, ioctx, *self.__limits)
        return self.__reader

    def trainers_reader(self) -> ExternalReader:
        """What takes this env's steps. A ``PolicyServer`` passes its clients' calls to it."""
        if self.__reader is None:
            raise RuntimeError("This ExternalEnv has no trainer. Give it to one as its env.")
        return self.__reader

    def __call(self, call: Callable[[ExternalReader], _Result]) -> _Result:
        reader = self.trainers_reader()
        while True:
            try:
                return call(reader)
            except RequestError as error:
                if error.code == "stopped" and threading.current_thread() is self:
                    raise SystemExit from None  # which passes an "except Exception" in run()
                if error.code != "queue_full":
                    raise
            reader.wait_for_room()


class _ThreadReader(ExternalReader):
    """Starts the env when the first batch is wanted, and tells the trainer how it ends."""

    def __init__(
        self, env: ExternalEnv, ioctx: IOContext, episodes: int, steps: int, timeout: float
    ) -> None:
        super().__init__(ioctx, episodes, steps, timeout)
        self._env, self._run = env, env.run
        env.run = self._run_and_report  # type: ignore[method-assign]

    def next(self, num_steps: int) -> EpisodeBatch:
        if self._env.ident is None:
            self._env.start()
        return super().next(num_steps)

    def _run_and_report(self) -> None:
        try:
            self._run()
        except SystemExit:
            pass
        except Exception as error:
            self.fail(error)
        finally:
            name = type(self._env).__name__
            self.finish(f"{name}.run() has returned, so there are no more steps to learn from.")
