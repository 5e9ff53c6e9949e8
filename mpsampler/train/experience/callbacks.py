"""Callbacks. They run in the trainer's process, which goes through each batch for them."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.episode_log import Episode
from mpsampler.data.multi_agent import AnyBatch, places_of, policy_batches
from mpsampler.data.nest import map_nest
from mpsampler.store.episodes import info_rows
from mpsampler.train.config.keys import CALLBACKS, ConfigError


class DefaultCallbacks:
    """A base for a class of callbacks, which can be given as the config key ``callbacks``.

    The episode methods get the keywords ``episode``, ``policies`` and ``env_index``. RLlib's
    ``worker`` and ``base_env`` are None, because the envs may be in other processes.
    """

    def on_episode_start(self, **kwargs: Any) -> None:
        """Called before an episode's first step."""

    def on_episode_step(self, **kwargs: Any) -> None:
        """Called after each step."""

    def on_episode_end(self, **kwargs: Any) -> None:
        """Called after an episode's last step."""

    def on_train_result(self, **kwargs: Any) -> None:
        """Called with ``trainer`` and ``result``, which it may change."""


def as_functions(callbacks: Any) -> Any:
    """A class of callbacks, or an instance of one, as a dict of functions; else as it is."""
    if not any(hasattr(callbacks, name) for name in CALLBACKS):
        if isinstance(callbacks, Mapping):  # RLlib's defaults name others, with None
            return {key: f for key, f in callbacks.items() if f is not None or key in CALLBACKS}
        return {} if callbacks is None else callbacks
    instance = callbacks() if isinstance(callbacks, type) else callbacks
    if others := {name for name in dir(instance) if name.startswith("on_")} - set(CALLBACKS):
        raise ConfigError(
            f"The config key 'callbacks' has {min(others)}, which is not offered. "
            f"The callbacks are {', '.join(CALLBACKS)}."
        )

    def adapt(method: Callable[..., None]) -> Callable[[dict[str, Any]], None]:
        def call(info: dict[str, Any]) -> None:
            if "result" in info:
                method(**info)
            else:
                episode = info["episode"]
                own = {"policies": info["policy"], "env_index": episode.env_index}
                method(worker=None, base_env=None, episode=episode, **own)

        return call

    inherited = vars(DefaultCallbacks)
    return {
        name: adapt(getattr(instance, name))
        for name in CALLBACKS
        if getattr(type(instance), name, inherited[name]) is not inherited[name]
    }


class EpisodeInfo(dict[str, Any]):
    """The argument of an episode's callback."""

    def __missing__(self, key: str) -> Any:
        advice = " The envs may be in other processes: use their infos, or foreach_env."
        raise KeyError(f"A callback gets {list(self)}, not {key!r}.{advice * (key == 'env')}")


class EpisodeView(dict[str, Any]):
    """An episode as callbacks see it: a dict of ``reward``, ``length`` and ``policy_rewards``.

    A batch does not say when each of several agents acted. So their steps are shown side by side
    from the start of a fragment, which is their true timing only if all act at every step.

    Attributes:
        infos: The env's info from each step so far. With several agents, each is a dict of infos
            by agent.
        custom_metrics: Numbers that are put here appear in results, as a mean, min and max.
        user_data: For a callback's own notes.
        agent_rewards: Each agent's rewards so far, summed, by agent and policy id.
    """

    def __init__(self, episode_id: int, env_index: int = 0) -> None:
        super().__init__(reward=0.0, length=0, policy_rewards={})
        self.episode_id, self.env_index = episode_id, env_index
        self.infos: list[dict[Any, Any]] = []
        self.custom_metrics: dict[str, float] = {}
        self.user_data: dict[Any, Any] = {}
        self.hist_data: dict[Any, Any] = {}
        self.agent_rewards: dict[tuple[Any, Any], float] = defaultdict(float)
        self._last: dict[Any, dict[str, Any]] = {}

    def __missing__(self, key: str) -> Any:
        return vars(self)[key]

    @property
    def length(self) -> int:
        return int(self["length"])

    @property
    def total_reward(self) -> float:
        return float(self["reward"])

    def last_info_for(self, agent_id: Any = None) -> Any:
        """The agent's latest info; before its first step, the one from the reset."""
        return self._latest(agent_id, "info")

    def last_observation_for(self, agent_id: Any = None) -> Any:
        """The agent's latest observation, after the trainer's filter."""
        return self._latest(agent_id, "observation")

    def last_action_for(self, agent_id: Any = None) -> Any:
        return self._latest(agent_id, "action")

    def last_reward_for(self, agent_id: Any = None) -> Any:
        return self._latest(agent_id, "reward")

    def _latest(self, agent_id: Any, what: str) -> Any:
        # RLlib calls a single agent "agent0".
        return self._last.get(None, self._last.get(agent_id, {})).get(what)


class EpisodeCallbacks:
    """Calls the episode callbacks for one sampler's batches, step by step.

    Args:
        call: Takes a callback's name and an episode.
    """

    def __init__(self, call: Callable[[str, EpisodeView], None], single_policy_id: str) -> None:
        self._call, self._single_policy_id = call, single_policy_id
        self._running: dict[tuple[int, int], EpisodeView] = {}

    def update(self, batch: AnyBatch | None, finished: Sequence[Episode]) -> None:
        """Go through ``batch``, and give each of ``finished`` its custom metrics."""
        if batch is None:
            for episode in finished:
                self._end(EpisodeView(episode.episode_id), episode)
            return
        over = {episode.episode_id: episode for episode in finished}
        policy_ids = [self._single_policy_id] if isinstance(batch, EpisodeBatch) else list(batch)
        entries = defaultdict(list)
        for policy_id, part in zip(policy_ids, policy_batches(batch), strict=True):
            for entry in part.split():
                entries[int(entry.episode_ids[0])].append((policy_id, entry))
        ids, lengths = batch.episode_ids.tolist(), batch.lengths.tolist()
        for episode_id, length, place in zip(ids, lengths, places_of(batch), strict=True):
            view = self._running.get(place)
            if view is None or view.episode_id != episode_id:
                if view is not None and view.episode_id in over:  # known only now that it is over
                    self._end(view, over.pop(view.episode_id))
                view = self._running[place] = EpisodeView(episode_id, place[1])
                self._start(view, entries[episode_id])
            self._step(view, entries[episode_id], length)
            if episode_id in over:
                self._end(self._running.pop(place), over.pop(episode_id))

    def _start(self, view: EpisodeView, entries: list[tuple[Any, EpisodeBatch]]) -> None:
        for _, entry in entries:
            view._last[entry.agent_ids[0]] = {
                "observation": _row(entry.observations, 0),
                "info": info_rows(entry.episode_infos_by_episode, 1)[0],
            }
        self._call("on_episode_start", view)

    def _step(self, view: EpisodeView, entries: list[tuple[Any, EpisodeBatch]], n: int) -> None:
        """A batch does not say when each agent acted, so their steps are taken side by side."""
        infos = [info_rows(entry.env_infos, len(entry.rewards)) for _, entry in entries]
        for step in range(n):
            by_agent = {}
            for (policy_id, entry), rows in zip(entries, infos, strict=True):
                if step >= len(rows):
                    continue
                agent, reward = entry.agent_ids[0], float(entry.rewards[step])
                more = step + 1 < len(rows)
                seen = (entry.observations, step + 1) if more else (entry.last_observations, 0)
                by_agent[agent] = rows[step]
                view._last[agent] = {
                    "observation": _row(*seen),
                    "action": _row(entry.actions, step),
                    "reward": reward,
                    "info": rows[step],
                }
                view.agent_rewards[agent, policy_id] += reward
                view["reward"] += reward
            view["length"] += 1
            view.infos.append(by_agent.get(None, by_agent))
            self._call("on_episode_step", view)

    def _end(self, view: EpisodeView, episode: Episode) -> None:
        view.update(reward=episode.reward, length=episode.length)
        view["policy_rewards"] = {key: list(own) for key, own in episode.policy_rewards.items()}
        self._call("on_episode_end", view)
        episode.custom_metrics = _as_numbers(view.custom_metrics)


def _row(nest: Any, index: int) -> Any:
    """A copy, which does not keep the whole batch in memory."""
    return map_nest(lambda values: values[index : index + 1].copy()[0], nest)


def _as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    values = {name: np.asarray(value) for name, value in metrics.items()}
    for name, value in values.items():
        if value.size != 1 or not isinstance(value.item(), numbers.Real):
            raise ValueError(f"The custom metric {name!r} must be a number, not {metrics[name]!r}.")
    return {str(name): float(value.item()) for name, value in values.items()}
