"""Between simulators and a trainer: actions go one way, and batches the other."""

import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from mpsampler.data.arguments import whole_number
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.spec import EnvSpec
from mpsampler.external import checks, protocol
from mpsampler.external.acting import ActingPolicy, Memory
from mpsampler.external.episodes import Episode, OpenEpisodes
from mpsampler.external.protocol import Message, RequestError
from mpsampler.external.step_queue import LOGGED, Step, StepQueue, build_batch
from mpsampler.ipc.threads import interruptibly
from mpsampler.train.experience.inputs import InputReader, IOContext, filtered, fitted


class ExternalReader(InputReader):
    """The trainer's thread calls ``next`` and ``update``, and any other the episode methods.

    Those take the protocol's fields and return its replies. They raise ``RequestError`` before
    changing anything, also when the queue is full: the caller chooses how to wait.

    Attributes:
        on_room: Each is called, in the trainer's thread, when a full queue may have room again.
        servers: Closed when the trainer stops.
    """

    def __init__(
        self, ioctx: IOContext, max_open_episodes: int, max_queued_steps: int, timeout: float
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"episode_timeout must be above 0, not {timeout!r}.")
        config = ioctx.config
        self._ioctx, self._server_id = ioctx, uuid.uuid4().hex
        self._spec = EnvSpec(ioctx.observation_space, ioctx.action_space, config["horizon"])
        self._policy = ActingPolicy.copy_of(ioctx, version=0)
        self._queue = StepQueue(whole_number("max_queued_steps", max_queued_steps))
        self._episodes = OpenEpisodes(
            self._queue,
            limit=whole_number("max_open_episodes", max_open_episodes),
            timeout=timeout,
            whole=config["batch_mode"] == "complete_episodes",
            horizon=config["horizon"],
        )
        self._lock = threading.Lock()
        self._arrived, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._wanted = 0
        self._stopped = False
        self._failure: Exception | None = None
        self._finished: str | None = None
        self.on_room: list[Callable[[], None]] = []
        self.servers = contextlib.ExitStack()

    def next(self, num_steps: int) -> EpisodeBatch:
        """Wait for ``num_steps`` steps, and return all that have arrived."""
        with self._lock:
            self._wanted = num_steps
            self._queue.allow(num_steps)
            self._announce_room()
            interruptibly(
                lambda seconds: self._arrived.wait_for(
                    lambda: self._queue.n_steps >= num_steps or self._finished, seconds
                )
            )
            if self._failure is not None:
                raise self._failure
            if self._stopped or not self._queue.n_steps:
                raise RuntimeError(self._finished)
            fragments = self._queue.take()
            self._announce_room()
        batch, policies = build_batch(self._spec, fragments), self._ioctx.policies
        if (before := policies.sampler_filter) is None:
            return batch
        policies.sampler_filter = fitted(before, batch)
        return filtered(batch, before)

    def update(self) -> None:
        """Act with the trainer's weights from now on, as a new version if they have changed."""
        with self._lock:
            self._policy = self._policy.following(self._ioctx)

    def fail(self, error: Exception) -> None:
        """Have ``next`` raise this, once ``finish`` has been called."""
        self._failure = error

    def finish(self, reason: str) -> None:
        """Say that no more steps will come. ``next`` returns what is left, and then raises."""
        with self._lock:
            self._finished = self._finished or reason
            self._arrived.notify_all()

    def close(self) -> None:
        with self._lock:
            self._announce_room()
            self._stopped = True
        self.finish("This trainer has been stopped.")
        self.servers.close()

    def wait_for_stop(self) -> None:
        with self._lock:
            self._room.wait_for(lambda: self._stopped)

    def wait_for_room(self) -> None:
        with self._lock:
            self._room.wait_for(lambda: self._stopped or not self._queue.full)

    def describe(self) -> Message:
        return {
            "server_id": self._server_id,
            "algorithm": self._ioctx.algorithm,
            "observation_space": protocol.write_space(self._spec.observation_space),
            "action_space": protocol.write_space(self._spec.action_space),
        }

    def start_episode(
        self, episode_id: str | None = None, training_enabled: bool = True, start_step: int = 0
    ) -> Message:
        episode_id = uuid.uuid4().hex if episode_id is None else episode_id
        checks.check_id("episode_id", episode_id)
        checks.check_flag("training_enabled", training_enabled)
        checks.check_count("start_step", start_step)
        with self._lock:
            self._check_running()
            self._episodes.start(episode_id, bool(training_enabled), start_step, Memory())
            version = self._policy.version
        return {"episode_id": episode_id, "server_id": self._server_id, "policy_version": version}

    def get_action(self, episode_id: str, observation: Any) -> Message:
        with self._lock:
            episode = self._find(episode_id, adds_steps=True)
            action, step, memory = self._policy.act(observation, episode.memory, episode.training)
            self._add(episode, [step])
            episode.memory = memory
        return {"action": action, "policy_version": step.policy_version}

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        with self._lock:
            episode = self._find(episode_id, adds_steps=True)
            if episode.training and not self._ioctx.off_policy:
                raise RequestError(
                    f"{self._ioctx.algorithm} is on-policy: it learns only from actions that "
                    "get_action chose. To learn from log_action, use an off-policy trainer such "
                    "as DQN.",
                    "on_policy",
                )
            policy = self._policy
            if not policy.stateless:
                raise RequestError(
                    "The policy is recurrent, so it must choose every action: it would have no "
                    "state for a logged one."
                )
            rows = policy.observations.read(observation), policy.actions.read(action)
            self._add(episode, [Step(*rows, LOGGED, {}, {})])

    def log_returns(
        self, episode_id: str, reward: float, info: Mapping[str, Any] | None = None
    ) -> None:
        checked = None if info is None else checks.read_info(info)
        with self._lock:
            episode = self._find(episode_id, adds_steps=False)
            if (step := episode.pending) is None:
                episode.early_reward = checks.read_reward(reward, episode.early_reward)
                return
            step.reward = checks.read_reward(reward, step.reward)
            step.info = step.info if checked is None else checked
            episode.memory = dataclasses.replace(episode.memory, reward=step.reward)

    def log_gap(self, episode_id: str) -> None:
        """Note that the simulator has gone on without reporting all that happened."""
        with self._lock:
            self._episodes.skip(self._find(episode_id, adds_steps=False))

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        checks.check_flag("truncated", truncated)
        with self._lock:
            self._find(episode_id, adds_steps=True)
            self._episodes.end(episode_id, self._policy.observations.read(observation), truncated)
            self._announce_steps()

    def get_policy(self) -> Message:
        """All that a client needs to act by itself."""
        with self._lock:
            return {"server_id": self._server_id, **self._policy.as_message(self._ioctx)}

    def log_steps(self, episode_id: str, steps: list[Message]) -> Message:
        """Take steps whose actions a client chose with its copy of the policy."""
        if not isinstance(steps, list) or len(steps) > protocol.MOST_STEPS:
            raise RequestError(f"steps must be a list of at most {protocol.MOST_STEPS} steps.")
        with self._lock:
            episode = self._find(episode_id, adds_steps=True)
            self._add(episode, [self._policy.read_step(own, episode.training) for own in steps])
            return {"policy_version": self._policy.version}

    def _check_running(self) -> None:
        if self._stopped:
            raise RequestError("The trainer has stopped.", "stopped")

    def _find(self, episode_id: str, *, adds_steps: bool) -> Episode:
        checks.check_id("episode_id", episode_id)
        self._check_running()
        episode = self._episodes.find(episode_id)
        if adds_steps and episode.training and self._queue.full:
            raise RequestError(
                f"{self._queue.n_steps} steps are waiting for the trainer, which is the limit. "
                "Send this request again.",
                "queue_full",
            )
        return episode

    def _add(self, episode: Episode, steps: list[Step]) -> None:
        self._episodes.add(episode, steps)
        self._announce_steps()

    def _announce_steps(self) -> None:
        if self._queue.n_steps >= self._wanted:
            self._arrived.notify_all()

    def _announce_room(self) -> None:
        if not self._stopped:  # after that, the server's event loop may be gone
            self._room.notify_all()
            for announce in self.on_room:
                announce()
