"""The episodes that simulators have open, and how their steps reach the queue."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass

from mpsampler.data.nest import Nest
from mpsampler.external.acting import Memory
from mpsampler.external.protocol import RequestError
from mpsampler.external.step_queue import LOGGED, Fragment, Step, StepQueue

#: Whole episodes wait outside the queue until they end, so they need a limit of their own.
_LONGEST_WHOLE_EPISODE = 100_000
_TIMEOUTS_REMEMBERED = 10_000


@dataclass
class Episode:
    """One open episode.

    Attributes:
        number: Its ``episode_ids`` in batches.
        env_id: No other open episode has it, so that learners can join its fragments.
        n_steps: Those that are complete.
        pending: The last step, which still gathers rewards and lacks its next observation.
        early_reward: What has been logged while there is no pending step.
        at_start: Whether no action has been taken yet. After a gap or a restart, an early reward
            is for a step that is not here.
    """

    number: int
    env_id: int
    training: bool
    n_steps: int
    last_seen: float
    memory: Memory
    at_start: bool
    pending: Step | None = None
    fragment: Fragment | None = None
    early_reward: float = 0.0


class OpenEpisodes:
    """Episodes by id. Every method either succeeds or changes nothing.

    Args:
        timeout: An episode with no call for that many seconds is abandoned, as a sampler's is:
            its queued steps stay, and none of them is marked as an ending.
        whole: Whether an episode is queued only once it has ended, as one entry.
        horizon: After that many steps, an episode is truncated and goes on as a new one.
    """

    def __init__(
        self, queue: StepQueue, *, limit: int, timeout: float, whole: bool, horizon: int | None
    ) -> None:
        self._queue, self._limit, self._timeout = queue, limit, timeout
        self._whole, self._horizon = whole, horizon
        self._open: OrderedDict[str, Episode] = OrderedDict()  # the longest silent comes first
        self._timed_out: OrderedDict[str, None] = OrderedDict()
        self._free_env_ids: list[int] = []
        self._numbers = itertools.count()

    def start(self, episode_id: str, training: bool, start_step: int, memory: Memory) -> None:
        self._expire()
        if episode_id in self._open:
            raise RequestError(f"The episode {episode_id!r} is already open.", "episode_exists")
        if len(self._open) >= self._limit:
            raise RequestError(
                f"{self._limit} episodes are open, which is the limit. End one first.",
                "too_many_episodes",
            )
        env_id = heapq.heappop(self._free_env_ids) if self._free_env_ids else len(self._open)
        self._timed_out.pop(episode_id, None)
        n_steps, now = self._since_horizon(start_step), self._queue.clock()
        self._open[episode_id] = Episode(
            next(self._numbers), env_id, training, n_steps, now, memory, at_start=start_step == 0
        )

    def find(self, episode_id: str) -> Episode:
        self._expire()
        if episode_id in self._timed_out:
            raise RequestError(
                f"The episode {episode_id!r} timed out, after {self._timeout:g} seconds without "
                "a call. Start a new one.",
                "episode_timed_out",
            )
        if episode_id not in self._open:
            raise RequestError(
                f"The episode {episode_id!r} is unknown: it has ended, or was never started.",
                "unknown_episode",
            )
        self._open.move_to_end(episode_id)
        episode = self._open[episode_id]
        episode.last_seen = self._queue.clock()
        return episode

    def add(self, episode: Episode, steps: list[Step]) -> None:
        """Each step's observation completes the step before it."""
        held = len(episode.fragment.steps) if self._whole and episode.fragment else 0
        if held + len(steps) > _LONGEST_WHOLE_EPISODE:
            raise RequestError(
                f"This trainer learns from whole episodes, of at most {_LONGEST_WHOLE_EPISODE} "
                "steps. End this one, or give the trainer a horizon.",
                "episode_too_long",
            )
        for step in steps:
            if episode.at_start:
                step.reward += episode.early_reward
                episode.at_start = False
            self._complete(episode, step.observation, terminated=False, truncated=False)
            episode.pending = step

    def skip(self, episode: Episode) -> None:
        """Go on after steps that are missing, as a new episode that has not begun at step 0."""
        episode.number, episode.at_start = next(self._numbers), False
        episode.n_steps = self._since_horizon(episode.n_steps + 1)
        episode.pending = episode.fragment = None

    def end(self, episode_id: str, observation: Nest, truncated: bool) -> None:
        episode = self._open[episode_id]
        self._complete(episode, observation, terminated=not truncated, truncated=truncated)
        self._remove(episode_id)

    def _since_horizon(self, n_steps: int) -> int:
        return n_steps % self._horizon if self._horizon else n_steps

    def _complete(
        self, episode: Episode, observation: Nest, *, terminated: bool, truncated: bool
    ) -> None:
        step = episode.pending
        if step is None or not episode.training:
            return
        fragment = self._fragment_for(episode, step.policy_version)
        fragment.steps.append(step)
        episode.n_steps += 1
        fragment.last_observation, fragment.terminated = observation, terminated
        fragment.truncated = truncated or episode.n_steps == self._horizon
        if not self._whole:
            self._queue.count(1)
        if fragment.terminated or fragment.truncated:
            if self._whole:
                self._queue.add(fragment)
                self._queue.count(len(fragment.steps))
            episode.number, episode.n_steps, episode.fragment = next(self._numbers), 0, None

    def _fragment_for(self, episode: Episode, version: int) -> Fragment:
        """The episode's last fragment, unless the trainer has it or another version acted in it."""
        fragment = episode.fragment
        if fragment is not None and not fragment.taken:
            if fragment.policy_version == LOGGED:
                fragment.policy_version = version
            if self._whole or version in (LOGGED, fragment.policy_version):
                return fragment
        fragment = Fragment(episode.number, episode.env_id, episode.n_steps, [], version)
        episode.fragment = fragment
        if not self._whole:
            self._queue.add(fragment)
        return fragment

    def _remove(self, episode_id: str) -> None:
        heapq.heappush(self._free_env_ids, self._open.pop(episode_id).env_id)

    def _expire(self) -> None:
        cutoff = self._queue.clock() - self._timeout
        while self._open:
            episode_id, episode = next(iter(self._open.items()))
            if episode.last_seen >= cutoff:
                return
            self._remove(episode_id)
            self._timed_out[episode_id] = None
            if len(self._timed_out) > _TIMEOUTS_REMEMBERED:
                self._timed_out.popitem(last=False)
