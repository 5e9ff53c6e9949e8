"""PettingZoo envs, parallel and turn-based, behind one interface."""

import inspect
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from mpsampler.data.fields import DataError, as_flag
from mpsampler.data.infos import Info
from mpsampler.data.nest import Nest, take
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.envs import group
from mpsampler.envs.calls import awaited, copied
from mpsampler.envs.recording import Recording
from mpsampler.envs.threads import EnvThreads, WorkerThread
from mpsampler.seeding.generators import derive

MASK = "action_mask"


class AgentStep(NamedTuple):
    """What the env has just told one agent. Valid only until the env is called again."""

    agent: Hashable
    observation: Nest
    reward: Any
    terminated: bool
    truncated: bool
    info: Info


#: By agent.
Actions = dict[Hashable, Nest]
#: What was recorded before a step of an env, and what that step has told the agents.
Move = tuple[dict[str, object], Iterable[AgentStep]]


def is_game(env: object) -> bool:
    return callable(getattr(env, "observation_space", None))


def is_turn_based(game: Any) -> bool:
    return hasattr(game, "agent_iter") or (_adapts_itself(game) and game.turn_based)


def _adapts_itself(game: object) -> bool:
    return hasattr(type(game), "is_adapter")


def _adapter(game: Any) -> "ParallelAdapter":
    if _adapts_itself(game):
        return game  # type: ignore[no-any-return]
    return AECAdapter(game) if is_turn_based(game) else ParallelAdapter(game)


def answer_of(result: object) -> Any:
    """What a game's ``reset`` or ``step`` has returned, or will return if it is async."""
    return awaited(copied(result)) if inspect.iscoroutine(result) else result


def _flags(terminated: object, truncated: object) -> tuple[bool, bool]:
    if type(terminated) is bool and type(truncated) is bool:
        return terminated, truncated
    return as_flag("terminated", terminated), as_flag("truncated", truncated)


class ParallelAdapter:
    """Every live agent acts in each step.

    ``reset`` and ``step`` yield an ``AgentStep`` for each agent whose step is complete, or who has
    joined. Those that are neither terminated nor truncated act next; if none do, it is over.
    """

    turn_based = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self._finished: set[Hashable] = set()
        self._known: set[Hashable] = set()

    def reset(self, **keywords: object) -> Iterator[AgentStep]:
        observations, infos = group.unpack_reset(answer_of(self.env.reset(**keywords)))
        self._finished, self._known = set(), set(self.env.agents)
        for agent in list(self.env.agents):
            observation = _observation_of(observations, agent)
            yield AgentStep(agent, observation, 0.0, False, False, infos.get(agent) or {})

    def step(self, actions: Actions) -> Iterator[AgentStep]:
        acted = list(actions)
        result = answer_of(self.env.step(actions))
        try:
            observations, rewards, terminations, truncations, infos = result
        except (TypeError, ValueError):
            raise group.wrong_step_result(result) from None
        live = dict.fromkeys(self.env.agents)
        if self._finished:  # some envs are slow to take a finished agent off their list
            self._finished = {
                agent
                for agent in self._finished
                if agent in live and (terminations.get(agent, True) or truncations.get(agent, True))
            }
        for agent in {**dict.fromkeys(acted), **live}:
            if agent in self._finished:
                continue
            terminated, truncated = _flags(terminations.get(agent), truncations.get(agent))
            if terminated or truncated:
                self._finished.add(agent)
            elif agent not in live:
                raise DataError(f"the agent {agent!r} left, but was not terminated or truncated.")
            observation, info = _observation_of(observations, agent), infos.get(agent) or {}
            yield AgentStep(
                agent, observation, rewards.get(agent, 0.0), terminated, truncated, info
            )
        self._known.update(live)
        if not self._known.issuperset(rewards):
            for agent in [agent for agent in rewards if agent not in self._known]:
                flags = _flags(terminations.get(agent), truncations.get(agent))
                if any(flags) and np.any(rewards[agent]):  # it came and went within this step
                    self._known.add(agent)
                    yield AgentStep(agent, None, rewards[agent], *flags, {})

    def playing(self) -> Sequence[Hashable]:
        """The agents that are in the episode now, including any that wait for their first turn."""
        return list(self.env.agents)

    def look(self, agent: Hashable) -> AgentStep:
        raise NotImplementedError("No agent of a parallel env waits for its turn.")

    def owed(self) -> dict[Hashable, object]:
        """The rewards that wait for their agents' next turns."""
        return {}


class AECAdapter(ParallelAdapter):
    """One agent acts in each step. Its step is complete at its next turn."""

    turn_based = True

    def reset(self, **keywords: object) -> Iterator[AgentStep]:
        answer_of(self.env.reset(**keywords))
        return self._until_someone_acts()

    def step(self, actions: Actions) -> Iterator[AgentStep]:
        answer_of(self.env.step(*actions.values()))
        return self._until_someone_acts()

    def look(self, agent: Hashable) -> AgentStep:
        """What ``last`` would say if it were this agent's turn."""
        env = self.env
        if agent not in env.agents:
            raise DataError(f"the agent {agent!r} left without a last turn.")
        flags = _flags(env.terminations[agent], env.truncations[agent])
        reward = env._cumulative_rewards[agent]  # part of the interface, despite its name
        return AgentStep(agent, env.observe(agent), reward, *flags, env.infos[agent] or {})

    def owed(self) -> dict[Hashable, object]:
        return {agent: self.env._cumulative_rewards.get(agent, 0) for agent in self.env.agents}

    def _until_someone_acts(self) -> Iterator[AgentStep]:
        env, finished = self.env, set()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            terminated, truncated = _flags(terminated, truncated)
            if agent in finished and (terminated or truncated):
                raise DataError(f"the finished agent {agent!r} was not removed by step(None).")
            yield AgentStep(agent, observation, reward, terminated, truncated, info or {})
            if not (terminated or truncated):
                return
            finished.add(agent)
            answer_of(env.step(None))


class PettingZooEnvs(group.Envs):
    """A worker's PettingZoo envs. ``spec`` has Dict spaces with a key for each possible agent."""

    def __init__(
        self, envs: Sequence[Any], max_episode_length: int | None, threads: WorkerThread
    ) -> None:
        self.threads = threads
        self.adapters = list(map(_adapter, envs))
        self.turn_based = any(adapter.turn_based for adapter in self.adapters)
        first, agents = envs[0], getattr(envs[0], "possible_agents", ())
        super().__init__(
            envs,
            EnvSpec(
                spaces.Dict([(agent, first.observation_space(agent)) for agent in agents]),
                spaces.Dict([(agent, first.action_space(agent)) for agent in agents]),
                max_episode_length,
            ),
        )

    @property
    def broken(self) -> bool:
        return super().broken or (isinstance(self.threads, EnvThreads) and bool(self.threads.stuck))

    def replace_env(self, row: int, env: Any) -> None:
        """Swap one env between two of its episodes. It has been through ``as_pettingzoo``."""
        if not is_game(env) or is_turn_based(env) != self.adapters[row].turn_based:
            kind = "turn-based" if self.adapters[row].turn_based else "parallel"
            raise DataError(f"the update gave {env}, in place of a {kind} multi-agent env.")
        self.envs[row], self.adapters[row] = env, _adapter(env)

    def each_env(self) -> list[Any]:
        return [adapter.env for adapter in self.adapters]

    def reset(self, row: int) -> Iterator[AgentStep]:
        return self.adapters[row].reset(seed=self._seeds.pop(row, None), **self.take_options(row))

    def step(self, row: int, actions: Actions, recording: Recording) -> Move:
        adapter = self.adapters[row]
        return recording.capture(adapter.env), adapter.step(actions)

    def look(self, row: int, agent: Hashable) -> AgentStep:
        return self.threads.run(row, lambda: self.adapters[row].look(agent))

    def owed(self, row: int) -> dict[Hashable, object]:
        return self.threads.run(row, self.adapters[row].owed)

    def start_all(self) -> None:
        def start(row: int) -> None:
            self.threads.run(row, lambda: list(self.reset(row)))

        for row in range(self.n):
            start(row)

    def seed_env(self, row: int, seed: int) -> None:
        super().seed_env(row, seed)
        env = self.envs[row]
        for index, agent in enumerate(getattr(env, "possible_agents", ())):
            env.action_space(agent).seed(derive(seed, "actions", index=index))


def has_mask(space: AnySpace) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def space_with_mask(space: AnySpace, info: Info) -> AnySpace:
    """The space that the policy sees: a mask from the info is moved into the observation."""
    if MASK not in info or has_mask(space):
        return space
    parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
    return spaces.Dict([*parts.items(), (MASK, _mask_space(info[MASK]))])


def observation_with_mask(step: AgentStep, raw_space: AnySpace, space: spaces.Dict) -> Nest:
    mask = step.info.get(MASK)
    if mask is None:
        if not (step.terminated or step.truncated):
            raise DataError(f'the info of the agent {step.agent!r} has lost its "{MASK}".')
        mask = take(create_empty_array(space[MASK], 1), 0)
    is_dict = isinstance(raw_space, spaces.Dict)
    return {**(step.observation if is_dict else {"observation": step.observation}), MASK: mask}


def _mask_space(mask: Nest) -> AnySpace:
    """gymnasium gives a Dict, a Tuple or a MultiDiscrete a mask for each of its parts."""
    if isinstance(mask, Mapping):
        return spaces.Dict({key: _mask_space(part) for key, part in mask.items()})
    if isinstance(mask, tuple) and any(isinstance(p, tuple | Mapping) or np.ndim(p) for p in mask):
        return spaces.Tuple(map(_mask_space, mask))
    return spaces.Box(0, 1, np.shape(mask), np.int8)


def _observation_of(observations: Mapping[Hashable, Nest], agent: Hashable) -> Nest:
    if agent not in observations:
        raise DataError(f"the env gave no observation for the agent {agent!r}.")
    return observations[agent]
