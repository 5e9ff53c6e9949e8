"""One version of a trainer's policy, acting for one episode at a time, on a server or a client."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from mpsampler.data.infos import Infos
from mpsampler.data.nest import Array, Nest, take
from mpsampler.data.spec import EnvSpec
from mpsampler.external import checks, protocol
from mpsampler.external.protocol import Message, RequestError
from mpsampler.external.step_queue import Step
from mpsampler.policies.filters import MeanStdFilter
from mpsampler.train import registry
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.experience.inputs import IOContext
from mpsampler.train.policy_set import DEFAULT_POLICY_ID
from mpsampler.train.registry import get_trainer_class

#: The learner squares a draw, and its optimiser squares that again, in float32.
_LARGEST_DRAW = 1e6
_STEP_FIELDS = ("observation", "action", "reward", "policy_version", "agent_infos", "state", "info")


@dataclass(frozen=True)
class Memory:
    """What a recurrent policy needs from an episode's last step. Arrays have one row."""

    state: Infos = field(default_factory=dict)
    action: Nest = None
    reward: float = 0.0


class ActingPolicy:
    """A private copy of a policy, with its filter. It is not safe to share between threads.

    Attributes:
        observations: Checks values of the observation space, as ``actions`` does of the other.
    """

    def __init__(
        self,
        spec: EnvSpec,
        policy: Any,
        observation_filter: MeanStdFilter | None,
        version: int,
        explore: bool,
    ) -> None:
        self._spec, self._policy, self._explore = spec, policy, explore
        self._filter, self.version = observation_filter, version
        policy.reports_log_prob = True
        self.stateless: bool = policy.stateless
        self.observations = checks.Values(spec.observation_space, "observation")
        self.actions = checks.Values(spec.action_space, "action")
        self._reports: checks.Values | None = None

    @classmethod
    def copy_of(cls, ioctx: IOContext, version: int) -> "ActingPolicy":
        if ioctx.policies.env.multi_agent:
            raise ConfigError("External simulators have one agent, but this env has several.")
        policy = ioctx.policies.agent(explore=ioctx.explore)
        policy.rng = np.random.default_rng([ioctx.seed, version])
        spec = EnvSpec(ioctx.observation_space, ioctx.action_space)
        return cls(spec, policy, ioctx.policies.sampler_filter, version, ioctx.explore)

    def following(self, ioctx: IOContext) -> "ActingPolicy":
        """A policy that acts as the trainer's now does. It is this one if that is possible."""
        live, live_filter = (
            ioctx.policies.networks[DEFAULT_POLICY_ID],
            ioctx.policies.sampler_filter,
        )
        if live.signature() != self._policy.signature():  # an old checkpoint can change the network
            return self.copy_of(ioctx, self.version + 1)
        ours, theirs = self._policy.get_param_values(), live.get_param_values()
        same_weights = all(np.array_equal(ours[name], theirs[name]) for name in ours)
        if not same_weights or (live_filter is not self._filter and live_filter.count):
            self._policy.set_param_values(theirs)
            self._filter, self.version = live_filter, self.version + 1
        return self

    def act(self, observation: Any, memory: Memory, training: bool) -> tuple[Any, Step, Memory]:
        """The action for a raw observation, the step that it begins, and the memory after it."""
        rows = self.observations.read(observation)
        seen = rows if self._filter is None else self._filter(rows)
        policy, state = self._policy, {}
        policy.explore = self._explore and training
        if not policy.stateless:  # its one row serves every episode in turn
            policy.reset(np.ones(1, bool))
            if memory.state:
                policy.set_row_states(memory.state)
                policy.observe(memory.action, np.array([memory.reward]))
            state = dict(policy.get_row_states())
        actions, infos = policy.get_actions(seen)
        if not policy.stateless:
            memory = Memory(dict(policy.get_row_states()), actions)
        step = Step(rows, actions, self.version, take(infos, 0), state)
        return checks.first_row(actions), step, memory

    def as_message(self, ioctx: IOContext) -> Message:
        """For ``from_message``: settings, and arrays. No code is sent."""
        keys = (*get_trainer_class(ioctx.algorithm)._policy_keys, "observation_filter")
        config = {key: ioctx.config[key] for key in keys}
        if (custom := config["model"]["custom_model"]) is not None:
            if (name := registry.name_of_model(custom)) is None:
                raise RequestError(
                    "The trainer has a custom_model, and code is never sent. Use remote inference, "
                    "or give the model a name with register_model in both programs.",
                    "remote_only",
                )
            config["model"] = {**config["model"], "custom_model": name}
        return {
            "policy_version": self.version,
            "config": config,
            "signature": self._policy.signature(),
            "explore": self._explore,
            "weights": self._policy.get_param_values(),
            "filter": None if self._filter is None else self._filter.state_dict(),
        }

    @classmethod
    def from_message(
        cls, server: Message, message: Message, earlier: "ActingPolicy | None"
    ) -> "ActingPolicy":
        """The server's policy. The network of ``earlier`` is used again if it fits."""
        signature = message["signature"]
        if earlier is not None and protocol.as_received(earlier._policy.signature()) == signature:
            spec, policy = earlier._spec, earlier._policy
        else:
            observation_space = protocol.read_space(server["observation_space"])
            spec = EnvSpec(observation_space, protocol.read_space(server["action_space"]))
            trainer = get_trainer_class(server["algorithm"])
            keys = (*trainer._policy_keys, "observation_filter")
            config = {key: message["config"][key] for key in keys}
            if (name := config["model"]["custom_model"]) is not None:
                config["model"]["custom_model"] = registry.find_model(name)
            policy = trainer._policy_class(spec, trainer._resolve(config), secrets.randbits(31))
            policy.adopt(signature)
        policy.set_param_values(message["weights"])
        state = message["filter"]
        observation_filter = None if state is None else MeanStdFilter.from_state_dict(state)
        return cls(spec, policy, observation_filter, message["policy_version"], message["explore"])

    def read_step(self, fields: Any, training: bool) -> Step:
        """The inverse of ``write_step``, with every value checked."""
        checks.check_fields("A step", fields, _STEP_FIELDS[:4], _STEP_FIELDS)
        checks.check_count("policy_version", version := fields["policy_version"])
        if version > self.version:
            raise RequestError(f"policy_version is {version}, but the newest is {self.version}.")
        # The learner counts on what the policy reports, so a client must report just the same.
        reports = {key: fields.get(key, {}) for key in ("agent_infos", "state")}
        reports = (
            self._usual_reports().read(reports) if training else {"agent_infos": {}, "state": {}}
        )
        if np.abs(reports["agent_infos"].get("unclipped_action", 0)).max() > _LARGEST_DRAW:
            raise RequestError(f"unclipped_action must be within ±{_LARGEST_DRAW:g}.")
        return Step(
            self.observations.read(fields["observation"]),
            self.actions.read(fields["action"]),
            version,
            take(reports["agent_infos"], 0),
            reports["state"],
            checks.read_reward(fields["reward"], 0.0),
            checks.read_info(fields.get("info", {})),
        )

    def _usual_reports(self) -> checks.Values:
        if self._reports is None:
            usual = write_step(self.act(self.observations.example(), Memory(), training=True)[1])
            boxes: dict[str, spaces.Space[Any]] = {
                name: spaces.Dict({key: _box_like(value) for key, value in usual[name].items()})
                for name in ("agent_infos", "state")
            }
            self._reports = checks.Values(spaces.Dict(boxes), "step")
        return self._reports


def write_step(step: Step) -> Message:
    return {
        **{name: take(getattr(step, name), 0) for name in ("observation", "action", "state")},
        **{
            name: getattr(step, name)
            for name in ("reward", "policy_version", "agent_infos", "info")
        },
    }


def _box_like(value: Array) -> spaces.Box:
    """Only its shape and dtype matter, since bounds are not enforced."""
    return spaces.Box(0, 1, value.shape, value.dtype)
