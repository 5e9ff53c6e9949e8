"""What a worker knows of the episode that a multi-agent env is in."""

from collections.abc import Hashable
from typing import NamedTuple

from mpsampler.policies.multi_agent_runner import Seats
from mpsampler.workers.multi_agent.trajectory_buffer import Trajectory


class Fragment(NamedTuple):
    """An episode's part of one batch. The idle agents are those that left without acting."""

    env: int
    episode_id: int
    steps: int
    idle_rewards: dict[Hashable, float]
    idle_policies: dict[Hashable, Hashable]


class Episode:
    """The episode that one env is in."""

    def __init__(self, episode_id: int, seed: int, seats: Seats) -> None:
        self.id = episode_id
        self.seed = seed
        self.seats = seats
        self.steps = self.steps_before = self.joined = 0
        self.has_begun = False  # from its first step on, while ``steps`` does not count that yet
        self.trajectories: dict[Hashable, Trajectory] = {}
        self.acting: list[Trajectory] = []
        self.idle_rewards: dict[Hashable, float] = {}

    def add_idle_reward(self, agent: Hashable, reward: float) -> None:
        self.idle_rewards[agent] = self.idle_rewards.get(agent, 0.0) + reward

    def take_fragment(self, row: int) -> Fragment:
        """What has happened since this was last asked."""
        steps, idle, taken = self.steps - self.steps_before, self.idle_rewards, self.seats.taken
        self.steps_before, self.idle_rewards = self.steps, {}
        policies = {agent: taken[agent].policy_id for agent in idle if agent in taken}
        return Fragment(row, self.id, steps, idle, policies)
