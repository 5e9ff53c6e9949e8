"""The state behind a built-in worker."""

from typing import Any

from mpsampler.data.fields import DataError
from mpsampler.envs.games import GameGroup
from mpsampler.envs.group import EnvGroup
from mpsampler.envs.owner import EnvOwner
from mpsampler.envs.recording import Recording
from mpsampler.envs.seeding import derive, find_generators, seed_generators
from mpsampler.ipc.board import ITEM
from mpsampler.policies.actor import Actor
from mpsampler.policies.crews import Cast
from mpsampler.policies.policy_map import PolicyMap, separate_policies
from mpsampler.policies.protocol import set_parameters
from mpsampler.workers.game_stepper import GameStepper
from mpsampler.workers.share import Share
from mpsampler.workers.stepper import Stepper
from mpsampler.workers.surroundings import Surroundings


class Engine:
    """A built-in worker's envs, agent and loop, and the seeds that keep their streams apart."""

    def __init__(
        self, seed: int, n_envs: int | None, max_episode_length: int | None, recording: Recording
    ) -> None:
        self._recording = recording
        self.surroundings = Surroundings()
        self.owner = EnvOwner(n_envs, max_episode_length, recording)
        self.agent: Any = None
        #: What the next rollout collects, when a sampler has said.
        self.share: Share | None = None
        #: The latest batch that ``collect_episode`` made.
        self.collected: Any = None
        self._seed = seed
        self._seeds_used = 0
        self._max_episode_length = max_episode_length
        self._stepper: Stepper | GameStepper | None = None
        self._actor: Actor | Cast | None = None
        self._generators: list[Any] = []
        self._prescribed = False

    @property
    def stepper(self) -> Stepper | GameStepper:
        if self._stepper is None:
            raise ValueError("The worker has no env yet. Call update_env first.")
        return self._stepper

    @property
    def actor(self) -> Any:
        """The ``Actor`` of a ``Stepper``, or the ``Cast`` of a ``GameStepper``."""
        if self._actor is None:
            if self.agent is None:
                raise ValueError("The worker has no agent yet. Call update_agent first.")
            if isinstance(self.stepper, GameStepper):
                self._actor = Cast(self.agent)
            else:
                self._actor = Actor(self.agent, self.stepper.fields, self.stepper.envs.n)
            self._generators = self._actor.generators  # it may have made copies of the policy
            seed_generators(self._generators, self._next_seed())
        return self._actor

    def replace_agent(self, agent: Any) -> None:
        if isinstance(agent, PolicyMap):
            separate_policies(agent)
        self.agent, self._actor = agent, None
        self._generators = find_generators(agent)
        seed_generators(self._generators, self._next_seed())

    def set_parameters(self, params: Any) -> None:
        if self._actor is not None:
            self._actor.set_parameters(params)
        else:
            set_parameters(self.agent, params)
        if find_generators(params):  # the same in every worker, and in every call
            self._generators = (
                self._actor.generators if self._actor else find_generators(self.agent)
            )
            seed_generators(self._generators, self._next_seed())

    def update_envs(self, source: Any) -> None:
        self._stepper = self._actor = None
        envs = self.owner.update(source, self._next_seed(), self.surroundings.pulse.cells)
        if isinstance(envs, GameGroup):
            self._stepper = GameStepper(
                envs, self.surroundings, self._seed_episode, self._next_seed, self._recording
            )
        else:
            assert isinstance(envs, EnvGroup)
            limit = self._max_episode_length
            self._stepper = Stepper(envs, limit, self.surroundings, self._seed_episode)

    def assign(self, share: Share) -> None:
        """Set the next rollout's share. A subclass may run it without the loop, so seed it now."""
        self._leave_prescribed_streams(share)
        for row, seeds in enumerate(share.seeds or ()):
            if seeds:
                self.stepper.envs.seed_env(row, seeds[0])
                self._seed_episode(row, seeds[0])
        self.share, self.collected = share, None

    def begin(self, share: Share, *target: Any) -> None:
        actor = self.actor
        self._leave_prescribed_streams(share)
        if share is self.share and share.seeds is not None:
            # A subclass that starts another rollout must not get the same episodes again.
            again = tuple(tuple(derive(seed, "again") for seed in own) for own in share.seeds)
            self.share = share._replace(seeds=again)
        self.stepper.begin(share, actor, *target)

    def _leave_prescribed_streams(self, share: Share) -> None:
        """Or each evaluation with one seed would be followed by the same training episodes."""
        if share.seeds is None and self._prescribed:
            self.owner.seed(self._next_seed())
            self._seed_policy(self._next_seed())
        self._prescribed = share.seeds is not None

    def locate(self, error: BaseException) -> str:
        row = error.row if isinstance(error, DataError) else None
        row = self.surroundings.pulse.cells[ITEM] if row is None else row
        return "" if self._stepper is None else self._stepper.locate(row)

    def close(self) -> None:
        self._stepper = self._actor = None
        self.owner.close()

    def _seed_episode(self, row: int, seed: int) -> None:
        self.owner.seed_own_generators(row, seed)
        self._seed_policy(derive(seed, "policy"))

    def _seed_policy(self, seed: int) -> None:
        self.surroundings.seed_globals(seed)
        seed_generators(self._generators, seed)

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._seed, self._seeds_used)
