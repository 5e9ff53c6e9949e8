"""A vector env of PettingZoo envs that keeps their agents apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import error, spaces
from gymnasium.vector.utils import batch_space, iterate

from mpsampler.data.nest import Array
from mpsampler.data.spec import AnySpace
from mpsampler.ipc.memory.payload import Payload
from mpsampler.vector import arguments, joint
from mpsampler.vector.calls import Call
from mpsampler.vector.driver import OnAdapter
from mpsampler.vector.env_workers import Actions, EnvWorkers, Results
from mpsampler.vector.members import MemberReader, Step, batch_infos
from mpsampler.vector.tables import Chosen
from mpsampler.vector.vector_env import MultiprocessingVectorEnv


class SpacesByAgent(spaces.Dict):
    """A Dict that can also be called with an agent, as PettingZoo's spaces are."""

    def __call__(self, agent: Any) -> AnySpace:
        return self.spaces[agent]


class Agents:
    """A dict by agent, of arrays with a row for each env.

    Attributes:
        states: By env, the state that came with its latest results.
    """

    def __init__(self, workers: EnvWorkers, *, same_step: bool) -> None:
        self._workers, self._same_step = workers, same_step
        self._reader = reader = MemberReader(workers, same_step=same_step)
        self.specs = dict(zip(reader.members.names, reader.members.specs, strict=True))
        self._action_spaces = {
            agent: batch_space(spec.action_space, 1) for agent, spec in self.specs.items()
        }
        self.states: dict[int, Array] = {}

    def resets(self, seed: Any, options: Any) -> tuple[dict[int, Any], dict[int, Payload]]:
        return arguments.resets(self._workers.n, seed, options)

    def envs_of(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        return rows

    def rows_of(self, envs: Sequence[int]) -> Array:
        return np.array(envs, np.int32)

    def freeze_actions(self, chosen: Chosen, actions: Any) -> Actions:
        if not isinstance(actions, Mapping):
            raise TypeError(f"The actions must be a dict by agent, not a {type(actions).__name__}.")
        if unknown := [agent for agent in actions if agent not in self.specs]:
            raise ValueError(f"Got actions for {unknown[0]!r}, but the agents are {[*self.specs]}.")
        columns = [self._actions_of(agent, actions, len(chosen.envs)) for agent in self.specs]
        first = columns[0]
        are_alike = all(
            type(own) is np.ndarray and (own.shape, own.dtype) == (first.shape, first.dtype)
            for own in columns
        )
        by_env = np.stack(columns, 1) if are_alike else list(zip(*columns, strict=True))
        return self._workers.freeze_actions(chosen, by_env)

    def _actions_of(self, agent: object, actions: Mapping[Any, object], count: int) -> Any:
        if agent not in actions:
            raise ValueError(f"Got no actions for {agent!r}. They are ignored where it is absent.")
        own, space = arguments.without_tensors(actions[agent]), self._action_spaces[agent]
        if not (type(own) is np.ndarray and own.ndim and space.shape is not None):
            try:
                own = list(iterate(space, own))
            except (TypeError, KeyError, IndexError, ValueError) as cause:
                raise ValueError(
                    f"The actions of {agent!r} are no batch of {self.specs[agent].action_space}."
                ) from cause
        if len(own) != count:
            raise ValueError(f"Got {len(own)} actions of {agent!r} for {count} envs.")
        return own

    def as_step(self, chosen: Chosen, results: Results, *, reset: bool = False) -> Step:
        lost = [] if reset else results.truncations.nonzero()[0].tolist()
        read, count = self._reader.read(chosen, results, lost), len(chosen.envs)
        arrays = [array[:, 0] for array in read.observations]
        observations, infos = {}, {}
        for member, agent in enumerate(self.specs):
            fields, own, _ = self._reader.places.find(arrays, member)
            observations[agent] = fields.nest(own)
            by_row = {row: info[member] for row, info in enumerate(read.infos) if member in info}
            infos[agent] = batch_infos(by_row, read.present[:, member].copy(), count)
        rewards, terminations, truncations = (
            dict(zip(self.specs, array.T.copy(), strict=True))
            for array in (read.rewards, read.terminations, read.truncations)
        )
        if self.states:
            infos |= self._take_states(chosen, read.common, lost)
        return observations, rewards, terminations, truncations, infos

    def _take_states(self, chosen: Chosen, common: list[joint.Info], lost: list[int]) -> joint.Info:
        finals = {}
        for row, (env, info) in enumerate(zip(chosen.envs, common, strict=True)):
            if joint.FINAL_STATE in info:
                finals[row] = {joint.FINAL_STATE: info[joint.FINAL_STATE]}
            elif self._same_step and row in lost:
                finals[row] = {joint.FINAL_STATE: self.states[env]}
            self.states[env] = info.get(joint.STATE, self.states[env])
        return batch_infos(finals, None, len(common))


class MultiAgentVectorEnv(MultiprocessingVectorEnv):
    """Steps PettingZoo parallel envs in worker processes, and keeps their agents apart.

    Observations, actions, rewards, both flags and infos are dicts by agent, of arrays with a row
    for each env. Agents may differ in their spaces. An env is reset once all its agents are done.
    An absent agent's row has zeros and is terminated, its action is ignored, and
    ``infos[agent]["present"]`` is False. The arguments, the other methods and the handling of
    failures are those of ``MultiprocessingVectorEnv``.

    Attributes:
        possible_agents: The keys of those dicts. ``agents`` is the same list.
        single_observation_space, single_action_space: Dicts by agent. Like PettingZoo's, they can
            also be called with an agent, as can the batched spaces.
    """

    _adapt = staticmethod(joint.as_agents)
    _members: Agents

    def _lay_out(self) -> None:
        if self.observation_mode != "same":
            raise ValueError("Each agent has the same spaces in all envs: omit observation_mode.")
        self._members = Agents(self._workers, same_step=self._same_step)
        for env, description in enumerate(self._workers.descriptions):
            pairs = zip(self._members.specs.items(), description.specs(), strict=True)
            for (agent, first), own in pairs:
                if own != first:
                    raise RuntimeError(f"{agent!r} has {own} in env {env}, but {first} in env 0.")
        specs = self._members.specs.items()
        self.agents = self.possible_agents = list(self._members.specs)
        self.num_agents = len(specs)
        observations = [(agent, spec.observation_space) for agent, spec in specs]
        actions = [(agent, spec.action_space) for agent, spec in specs]
        self.single_observation_space = SpacesByAgent(observations)
        self.single_action_space = SpacesByAgent(actions)
        self.observation_space, self.action_space = (
            SpacesByAgent([(agent, batch_space(space, self.num_envs)) for agent, space in pairs])
            for pairs in (observations, actions)
        )

    def state(self) -> Array:
        """Each env's ``state()`` at the latest observations, stacked, as for a central critic.

        After the first call, the states come along with each step, at no further round trip. With
        same-step autoreset, an episode's last state is then in ``infos["final_state"]``.
        """
        workers, members = self._workers, self._members
        with workers.lock:
            self._check_idle("state", while_receiving=True)
            if not (self._was_reset or self._waiting):
                raise error.ResetNeeded("Call reset before state.")
            if not members.states:
                start = OnAdapter(joint.Game.start_sending_state)
                every = dict.fromkeys(range(self.num_envs), ())
                call = Call(workers, start, every, "state", sets=True)
                members.states = dict(enumerate(call.results()))
            return np.stack(list(members.states.values()))
