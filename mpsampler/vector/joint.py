"""A game or a vector env as one env of a worker, so that it steps, fails and is rebuilt as one.

Its agents or sub-envs are its *members*. The joint observation has their observations, flags and
rewards, and the joint info has their infos. It is never truncated, so a truncation that the caller
sees is a lost episode.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from mpsampler.data.fields import REWARD, DataError, Fields, as_flags, as_reward, check_finite
from mpsampler.data.infos import mask_key, mask_of
from mpsampler.data.nest import Array, Nest, take
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.envs import group
from mpsampler.envs.adapters.dict_envs import is_multi_agent_env
from mpsampler.envs.adapters.pettingzoo import AgentStep, ParallelAdapter, is_game, is_turn_based
from mpsampler.envs.adapters.vector import autoreset_mode, is_envpool, is_vector
from mpsampler.envs.calls import this_thread
from mpsampler.ipc.memory.progress_counters import BEAT
from mpsampler.pool.context import WorkerContext

Info = dict[Any, Any]
JointStep = tuple[tuple[Array, ...], float, bool, bool, Info]

#: Keys of a member's info, and of the whole env's.
PRESENT, FINAL_OBSERVATION, FINAL_INFO = "present", "final_obs", "final_info"
STATE, FINAL_STATE = "state", "final_state"


class Members(NamedTuple):
    """What a joint env holds.

    Attributes:
        names: The possible agents, or the numbers of the sub-envs.
        apart: Whether each member has arrays of its own, rather than a row of common ones.
    """

    names: list[Any]
    specs: list[EnvSpec]
    are_agents: bool
    apart: bool


def width_of(members: Members | None) -> int:
    """How many of the caller's rows an env has."""
    return 1 if members is None or members.apart else len(members.names)


def check_same_members(every: Sequence[Members | None], first: int = 0) -> None:
    """``first`` is the number of the first of these envs."""

    def describe(members: Members | None) -> str:
        if members is None:
            return "one agent"
        names = members.names
        return f"the agents {names}" if members.are_agents else f"{len(names)} sub-envs"

    expected = describe(every[0])
    for env, found in enumerate(map(describe, every), first):
        if found != expected:
            raise ValueError(f"env {env} has {found}, but env {first} has {expected}.")


class MemberArrays:
    """Finds each member's observation among the arrays of a joint observation."""

    def __init__(self, members: Members) -> None:
        #: One for each member that is apart, or else one for all.
        self.fields = [
            Fields(spec.observation_space, "observation")
            for spec in (members.specs if members.apart else members.specs[:1])
        ]
        self._apart, self._rows = members.apart, width_of(members)
        self._parts, start = [], 0
        for fields in self.fields:
            fields.drops_extra_keys = True  # as for a single agent
            self._parts.append(slice(start, start := start + len(fields.flat)))

    def zeros(self) -> list[Array]:
        flat = [field for fields in self.fields for field in fields.flat]
        if objects := [field.name for field in flat if field.dtype.hasobject]:
            raise TypeError(
                f"The space of {objects[0]} has no fixed shape, which the observations of agents "
                "and sub-envs need here. Pad it with a wrapper, or use a sampler."
            )
        return [np.zeros((self._rows, *field.shape), field.dtype) for field in flat]

    def find(self, arrays: list[Array], member: int) -> tuple[Fields, list[Array], int]:
        """The member's fields, their arrays, and its row of those."""
        part, row = (member, 0) if self._apart else (0, member)
        return self.fields[part], arrays[self._parts[part]], row

    def copy_of(self, arrays: list[Array], member: int) -> Nest:
        fields, own, row = self.find(arrays, member)
        return fields.nest([array[row].copy() for array in own])

    def blank(self, arrays: list[Array], member: int) -> None:
        _, own, row = self.find(arrays, member)
        for array in own:
            array[row] = 0


def as_rows(mode: AutoresetMode, env: Any, context: WorkerContext) -> Any:
    """What a worker steps, where each agent or sub-env gets a row."""
    if is_vector(env):
        return SubEnvs(env, mode)
    if is_game(env) or is_multi_agent_env(env):
        return Game(env, mode, context, apart=False)
    return env


def as_agents(mode: AutoresetMode, env: Any, context: WorkerContext) -> Any:
    """What a worker steps, where agents are kept apart."""
    if not (is_game(env) or is_multi_agent_env(env)):
        raise TypeError(
            f"Each of env_fns must return a PettingZoo parallel env, not {env!r}. "
            "For other envs, use MultiprocessingVectorEnv."
        )
    return Game(env, mode, context, apart=True)


class Joint:
    """Its observation is the members' arrays, their flags, and their rewards.

    The flags are three rows: present, terminated and truncated. Its action has one for each member.
    """

    def __init__(self, env: Any, members: Members) -> None:
        self.env, self.members, count = env, members, len(members.names)
        self._places = MemberArrays(members)
        self._arrays, flags = self._places.zeros(), np.zeros((3, count), bool)
        self._present, self._terminated, self._truncated = flags
        self._rewards = np.zeros(count)
        self._observation = (*self._arrays, flags, self._rewards)
        self.observation_space = spaces.Tuple(
            spaces.Box(0, 1, array.shape, array.dtype.type) for array in self._observation
        )
        shape, *others = {spec.action_space.shape for spec in members.specs}
        self.action_space: AnySpace = (
            Space() if others or shape is None else spaces.Box(0, 1, (count, *shape))
        )


class Game(Joint):
    """A PettingZoo parallel env. An absent agent has zeros, and is terminated at every step."""

    def __init__(
        self, env: Any, mode: AutoresetMode, context: WorkerContext, *, apart: bool
    ) -> None:
        super().__init__(env, _agents_of(env, apart=apart))
        self._adapter, self._context = ParallelAdapter(env), context
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._member_of = {agent: member for member, agent in enumerate(self.members.names)}
        self._acting: dict[int, Any] = {}  # by member, the agents that act next
        self._sends_state = False

    def start_sending_state(self) -> Array:
        """It may cost as much as a step, so it is left out until the caller has asked once."""
        state = np.array(self.env.state())
        self._sends_state = True
        return state

    def reset(self, **keywords: Any) -> tuple[tuple[Array, ...], Info]:
        steps = list(self._adapter.reset(**keywords))
        infos = self._show(steps)
        self._note_outcomes(steps)
        return self._observation, joint_info(infos) | self._state(STATE)

    def step(self, actions: Any) -> JointStep:
        acted = self._acting
        steps = list(self._adapter.step({agent: actions[i] for i, agent in acted.items()}))
        infos = self._show(steps)
        self._note_outcomes(steps)
        common: Info = {}
        if self._same_step:
            finals = self._take_finals(acted, infos)
            if not self._acting:
                common = self._state(FINAL_STATE)
                self._context.heartbeat.cells[BEAT] += 1  # a reset has a time-out of its own
                if this_thread.restart_clock is not None:
                    this_thread.restart_clock()
                infos = self._show(self._adapter.reset())
            for member, final in finals.items():
                infos[member] = {**infos.get(member, {}), **final}
        info = joint_info(infos) | common | self._state(STATE)
        return self._observation, 0.0, not self._acting, False, info

    def _state(self, key: str) -> Info:
        return {key: np.array(self.env.state())} if self._sends_state else {}

    def _show(self, steps: Iterable[AgentStep]) -> dict[int, Mapping[Any, object]]:
        """Write the agents' observations, and note who acts next. Returns the infos."""
        infos, self._acting, absent = {}, {}, set(self._member_of.values())
        for step in steps:
            if (member := self._member_of.get(step.agent)) is None:
                raise DataError(f"the agent {step.agent!r} is not among possible_agents.")
            if step.observation is None and (step.terminated or step.truncated):
                continue  # it came and went within this step
            fields, arrays, row = self._places.find(self._arrays, member)
            try:
                fields.write(arrays, row, step.observation)
                if self._context.check_finite:
                    fields.check_finite(arrays, [row])
                if step.info:
                    infos[member] = _checked_info(step.info)
            except DataError as error:
                raise DataError(f"agent {step.agent!r}: {error}") from None
            absent.remove(member)
            if not (step.terminated or step.truncated):
                self._acting[member] = step.agent
        self._present[:] = True
        for member in absent:
            self._remove(member)
        return infos

    def _remove(self, member: int) -> None:
        self._places.blank(self._arrays, member)
        self._present[member] = False

    def _note_outcomes(self, steps: list[AgentStep]) -> None:
        self._rewards[:], self._terminated[:], self._truncated[:] = 0.0, True, False
        for step in steps:
            member = self._member_of[step.agent]
            self._terminated[member], self._truncated[member] = step.terminated, step.truncated
            try:
                self._rewards[member] = as_reward(step.reward)
                if self._context.check_finite:
                    check_finite("reward", self._rewards, [member])
            except DataError as error:
                raise DataError(f"agent {step.agent!r}: {error}") from None

    def _take_finals(self, acted: dict[int, Any], infos: dict[int, Any]) -> dict[int, Info]:
        """End the rows of those who have finished, and of those whose actions were ignored."""
        finals = {}
        for member in range(len(self._rewards)):
            if member in acted and member in self._acting:
                continue
            observation, info = self._places.copy_of(self._arrays, member), {}
            if member not in self._acting:
                self._remove(member)
                info = copy.deepcopy(dict(infos.pop(member, {})))  # a reset may reuse it
            if member not in acted:
                self._terminated[member], self._truncated[member] = True, False
                observation = self._places.copy_of(self._places.zeros(), member)
            info[PRESENT] = member in acted
            finals[member] = {FINAL_OBSERVATION: observation, FINAL_INFO: info}
        return finals


def _agents_of(env: Any, *, apart: bool) -> Members:
    if not is_game(env) or is_turn_based(env):
        raise TypeError(
            f"A vector env needs PettingZoo's parallel interface, in which all agents act at once, "
            f"but {env} is turn-based or in RLlib's style. Give it to a sampler, such as "
            "MultiprocessingSampler, with worker_class=MultiAgentWorker."
        )
    if not (names := list(getattr(env, "possible_agents", ()))):
        raise TypeError(
            f"{env} has no possible_agents, from which a vector env lays out its arrays. "
            "List them, or give the env to a sampler."
        )
    specs = [group.make_spec(env.observation_space(name), env.action_space(name)) for name in names]
    for name, spec in zip(names, specs, strict=True):
        if not apart and spec != specs[0]:
            raise ValueError(
                f"Agents that are rows of one array need the same spaces, but {name!r} has "
                f"{spec.observation_space} and {spec.action_space}, and {names[0]!r} has "
                f"{specs[0].observation_space} and {specs[0].action_space}. "
                "MultiAgentVectorEnv keeps agents apart."
            )
    return Members(names, specs, are_agents=True, apart=apart)


def _checked_info(info: Any) -> Mapping[Any, object]:
    if not isinstance(info, Mapping):
        raise DataError(f"info is a {type(info).__name__}, but a dict was expected.")
    if PRESENT in info or FINAL_OBSERVATION in info or FINAL_INFO in info:
        keys = PRESENT, FINAL_OBSERVATION, FINAL_INFO
        raise DataError(f"info has one of the keys {keys}, which the vector env sets. Rename it.")
    return info


class SubEnvs(Joint):
    """A gymnasium vector env. It resets its own sub-envs, and so never ends."""

    def __init__(self, env: Any, mode: AutoresetMode) -> None:
        if is_envpool(env) or isinstance(env.unwrapped, AsyncVectorEnv):
            raise TypeError(f"{env} is parallel already. Use it directly, or give plain envs.")
        if mode is AutoresetMode.DISABLED:
            raise ValueError("With autoreset disabled, each of env_fns must return one plain env.")
        if (own := autoreset_mode(env)) is not mode:
            raise ValueError(
                f"{env} resets by {own}, but the vector env around it by {mode}. "
                "Give both the same autoreset_mode, or give plain envs."
            )
        spec = group.make_spec(env.single_observation_space, env.single_action_space)
        names = list(range(env.num_envs))
        super().__init__(env, Members(names, [spec] * len(names), are_agents=False, apart=False))
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._present[:] = True

    def reset(self, **keywords: Any) -> tuple[tuple[Array, ...], Info]:
        observations, info = group.unpack_reset(self.env.reset(**keywords))
        self._rewards[:], self._terminated[:], self._truncated[:] = 0.0, False, False
        return self._joined(observations), joint_info(_by_member(info))

    def step(self, actions: Any) -> JointStep:
        count, space = len(self._rewards), self.members.specs[0].action_space
        if isinstance(actions, tuple):
            actions = _batched(space, actions)
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._rewards[:] = REWARD.many(rewards, count)
        self._terminated[:] = as_flags("terminated", terminated, count)
        self._truncated[:] = as_flags("truncated", truncated, count)
        ended = (self._terminated | self._truncated).nonzero()[0].tolist()
        infos = _by_member(info, without=FINAL_OBSERVATION if self._same_step else None)
        for member in ended if self._same_step else ():
            if FINAL_OBSERVATION not in info:
                raise DataError('the vector env has reset an episode without info["final_obs"].')
            own = infos.setdefault(member, {})
            own[FINAL_OBSERVATION] = take(info[FINAL_OBSERVATION], member)
            own.setdefault(FINAL_INFO, {})
        return self._joined(observations), 0.0, False, False, joint_info(infos)

    def _joined(self, observations: Nest) -> tuple[Array, ...]:
        arrays = self._places.fields[0].many(observations, len(self._rewards))
        return *arrays, *self._observation[-2:]


def _batched(space: AnySpace, actions: Sequence[Any]) -> Nest:
    """Unlike gymnasium's ``concatenate``, it keeps their dtypes, in which 300 is not 44."""
    if isinstance(space, spaces.Dict):
        return {key: _batched(own, [one[key] for one in actions]) for key, own in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_batched(own, [one[i] for one in actions]) for i, own in enumerate(space))
    return tuple(actions) if space.shape is None else np.stack(actions)


def _by_member(info: Any, without: str | None = None) -> dict[int, Info]:
    """A vector env's info as a dict for each sub-env that has one."""
    if not isinstance(info, Mapping):
        raise DataError(f"info is a {type(info).__name__}, but a dict of arrays was expected.")
    infos: dict[int, Info] = {}
    masks = {key: mask_of(info, key) for key in info}
    skipped = {without, *(mask_key(key) for key, mask in masks.items() if mask is not None)}
    for key, values in info.items():
        if key in skipped:
            continue
        if isinstance(values, Mapping):
            by_member: dict[int, Any] = _by_member(values)
        elif np.ndim(values) == 0:
            raise DataError(f"info[{key!r}] is {values!r}, but must have a value for each sub-env.")
        else:  # numpy's own booleans would be batched as objects
            are_flags = isinstance(values, np.ndarray) and values.dtype == bool and values.ndim == 1
            by_member = dict(enumerate(values.tolist() if are_flags else values))
        mask = masks[key]
        for member in by_member if mask is None else np.flatnonzero(mask).tolist():
            infos.setdefault(member, {})[key] = by_member.get(member, {})
    return infos


def joint_info(infos: Mapping[int, Mapping[Any, object]]) -> Info:
    """One flat dict, with strings as keys where it can, so that it fits a record."""
    return {
        f"{member} {key}" if type(key) is str else (member, key): value
        for member, info in infos.items()
        for key, value in info.items()
    }


def split_info(info: Info) -> tuple[dict[int, Info], Info]:
    """The members' infos, and the items that are about the whole env."""
    infos: dict[int, Info] = {}
    common = {}
    for key, value in info.items():
        if isinstance(key, str) and not key[0].isdigit():
            common[key] = value
        else:
            member, own_key = key.split(" ", 1) if isinstance(key, str) else key
            infos.setdefault(int(member), {})[own_key] = value
    return infos, common
