"""Multi-agent envs in RLlib's style, which return dicts by agent and end with ``"__all__"``."""

import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium import Space, spaces

from mpsampler.data.arguments import takes_keyword
from mpsampler.data.fields import DataError, as_flag, as_reward
from mpsampler.data.infos import snapshot
from mpsampler.data.nest import Nest
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.envs.adapters.pettingzoo import Actions, AgentStep, answer_of

ALL, COMMON = "__all__", "__common__"
_KINDS = ("observation", "action")
_PARTS = ("the observation", "the reward", "terminated", "truncated", "the info")
_MOST_EMPTY_STEPS = 100_000


class MultiAgentEnv(gymnasium.Env[Nest, Nest]):
    """The base class of multi-agent envs in RLlib's style.

    ``reset`` returns ``(observations, infos)``, and ``step(actions)`` returns ``(observations,
    rewards, terminateds, truncateds, infos)``. Each is a dict by agent. The agents that get an
    observation act next, and the flag under ``"__all__"`` ends the episode. The older form also
    works, in which ``reset()`` returns only the observations and ``step`` one dict of dones, which
    count as terminations. While an agent waits, its rewards add up. If it ends without a last
    observation, its latest one is used.

    An env that derives from RLlib's class of this name is recognised too, and so is any class whose
    own methods set ``"__all__"``. A worker resets the env once when it is built, to learn its
    agents.

    Give the spaces as the dicts ``observation_spaces`` and ``action_spaces``, or as
    ``observation_space`` and ``action_space``: one that all agents share, or a Dict by agent.

    Attributes:
        turn_based: Whether an agent may have to wait while others act. Such an env gives only
            whole episodes. By default, it is true unless ``reset`` gives every agent, and more
            than one, an observation.
    """

    turn_based: bool | None = None


def is_multi_agent_env(env: object) -> bool:
    """Whether it has that base class: ours, or RLlib's own."""
    return any(cls.__name__ == "MultiAgentEnv" for cls in type(env).__mro__)


def as_pettingzoo(env: Any) -> Any:
    """A ``DictEnv`` around an env in RLlib's style. Any other env is returned as it is."""
    if callable(getattr(env, "observation_space", None)) or hasattr(env, "num_envs"):
        return env
    if is_multi_agent_env(env):
        return DictEnv(env)
    # Without that base class, only a step can tell. Spare the envs that never say "__all__".
    methods = [item for cls in type(env).__mro__ for item in vars(cls).values()]
    if not any(_mentions_all(m.__code__) for m in methods if isinstance(m, types.FunctionType)):
        return env
    observations, _ = _reset(env, 0, None)
    if not isinstance(observations, Mapping):
        return env
    joint = [_is_keyed_by(getattr(env, f"{kind}_space", None), observations) for kind in _KINDS]
    if joint == [True, False]:  # an ordinary Dict observation
        return env
    actions = {agent: _space(env, "action", agent).sample() for agent in observations}
    return DictEnv(env) if isinstance(answer_of(env.step(actions))[2], Mapping) else env


class DictEnv:
    """Gives such an env PettingZoo's spaces, and is its adapter. Other attributes are the env's.

    Like ``ParallelAdapter``, it yields an ``AgentStep`` for each agent whose step is complete.

    Attributes:
        spec_of: If set, it gives an agent's spaces, or None for the env's own.
    """

    is_adapter = True
    spec_of: Callable[[Hashable], EnvSpec | None] | None = None

    def __init__(self, env: Any) -> None:
        self.env = env
        first = [step.agent for step in self.reset(0)]
        known = [getattr(env, name, None) for name in ("possible_agents", "agents", "_agent_ids")]
        known += [getattr(env, "observation_spaces", None)]
        if keyed := _is_keyed_by(getattr(env, "action_space", None), first):
            known += [env.action_space.spaces]
        self.has_spaces_by_agent = keyed or getattr(env, "action_spaces", None) is not None
        # Some envs keep objects, rather than ids, under "agents".
        lists = [ids for ids in known if isinstance(ids, list | tuple | set | dict)]
        agents = next((ids for ids in lists if all(agent in ids for agent in first)), first)
        self.possible_agents = sorted(agents, key=str) if isinstance(agents, set) else list(agents)
        declared = getattr(env, "turn_based", None)
        together = len(first) == len(agents) > 1
        self.turn_based = not together if declared is None else bool(declared)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def observation_space(self, agent: Hashable) -> AnySpace:
        spec = self.spec_of(agent) if self.spec_of else None
        return spec.observation_space if spec else _space(self.env, "observation", agent)

    def action_space(self, agent: Hashable) -> AnySpace:
        spec = self.spec_of(agent) if self.spec_of else None
        return spec.action_space if spec else _space(self.env, "action", agent)

    def reset(
        self, seed: int | None = None, options: dict[str, object] | None = None
    ) -> Iterator[AgentStep]:
        observations, infos = _reset(self.env, seed, options)
        # For each live agent, its latest observation; and what it has got since its last step.
        self._seen: dict[Hashable, Nest] = {}
        self._rewards: dict[Hashable, float] = defaultdict(float)
        self._infos: dict[Hashable, dict[Hashable, object]] = defaultdict(dict)
        self._finished: set[Hashable] = set()
        return iter(self._take(observations, {}, {}, {}, infos)[0])

    def step(self, actions: Actions) -> Iterator[AgentStep]:
        for _ in range(_MOST_EMPTY_STEPS):
            result = answer_of(self.env.step(actions))
            if not isinstance(result, tuple | list) or len(result) not in (4, 5):
                raise DataError("step() must return 5 dicts by agent, or 4 in the older form.")
            if len(result) == 4:
                result = *result[:3], {}, result[3]
            steps, over = self._take(*result)
            yield from steps
            if over or not all(step.terminated or step.truncated for step in steps):
                return
            actions = {}  # the env may pass time in which no agent acts
        raise DataError(f'no agent has had an observation for long, but "{ALL}" is not set.')

    def playing(self) -> list[Hashable]:
        """Such an env does not say who waits for a first turn, so then any agent may."""
        return self.possible_agents if self.turn_based else list(self._seen)

    def look(self, agent: Hashable) -> AgentStep:
        """Complete an agent's step, with the latest observation that it was given."""
        reward, info = self._rewards.pop(agent, 0.0), self._infos.pop(agent, {})
        return AgentStep(agent, self._seen.get(agent), reward, False, False, info)

    def owed(self) -> dict[Hashable, object]:
        return dict(self._rewards)

    def _take(self, *result: Any) -> tuple[list[AgentStep], bool]:
        """The steps that this result completes, and whether the episode is over."""
        for name, item in zip(_PARTS, result, strict=True):
            if not isinstance(item, Mapping):
                raise DataError(f"{name} is a {type(item).__name__}, not a dict by agent.")
        observations, rewards, terminateds, truncateds, infos = result
        terminated = {key: as_flag("terminated", flag) for key, flag in terminateds.items()}
        truncated = {key: as_flag("truncated", flag) for key, flag in truncateds.items()}
        over = terminated.get(ALL, False) or truncated.get(ALL, False)
        for agent, reward in rewards.items():
            self._rewards[agent] += as_reward(reward)
        for agent, observation in observations.items():
            # Some envs go on reporting an agent that has finished.
            if agent not in self._finished or not (terminated.get(agent) or truncated.get(agent)):
                self._seen[agent] = snapshot(observation)
                self._finished.discard(agent)
        owed = [agent for agent, reward in self._rewards.items() if reward] if over else []
        steps = []
        for agent in dict.fromkeys([*self._seen, *owed]):
            self._infos[agent].update(snapshot({**infos.get(COMMON, {}), **infos.get(agent, {})}))
            flags = terminated.get(agent, False), truncated.get(agent, False)
            if over and not any(flags):
                flags = terminated.get(ALL, False), truncated.get(ALL, False)
            if any(flags) or agent in observations:
                steps.append(self.look(agent)._replace(terminated=flags[0], truncated=flags[1]))
            if any(flags):
                self._seen.pop(agent, None)
                self._finished.add(agent)
        return steps, over


def _reset(env: Any, seed: int | None, options: dict[str, object] | None) -> tuple[Any, Any]:
    keywords: dict[str, object] = {} if options is None else {"options": options}
    if takes_keyword(env.reset, "seed"):
        keywords["seed"] = seed
    elif seed is not None and callable(getattr(env, "seed", None)):
        env.seed(seed)
    result = answer_of(env.reset(**keywords))
    return result if isinstance(result, tuple) and len(result) == 2 else (result, {})


def _space(env: object, kind: str, agent: Hashable) -> AnySpace:
    space = getattr(env, f"{kind}_spaces", None) or getattr(env, f"{kind}_space", None)
    if _is_keyed_by(space, [agent]):
        space = space[agent]  # type: ignore[index]
    if not isinstance(space, Space):
        raise TypeError(
            f"The env has no gymnasium {kind} space for the agent {agent!r}. Set its "
            f"{kind}_space, or a dict by agent as its {kind}_spaces."
        )
    return space


def _is_keyed_by(space: object, agents: Iterable[Hashable]) -> bool:
    return isinstance(space, dict | spaces.Dict) and all(agent in set(space) for agent in agents)


def _mentions_all(constant: object) -> bool:
    inside = constant.co_consts if isinstance(constant, types.CodeType) else constant
    if isinstance(inside, tuple):
        return any(map(_mentions_all, inside))
    return isinstance(inside, str) and inside == ALL
