"""The state behind a built-in worker."""

from typing import Any

from mpsampler.data.fields import DataError
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.group import EnvGroup
from mpsampler.envs.pettingzoo import PettingZooEnvs
from mpsampler.envs.recording import Recording
from mpsampler.envs.seeding import derive, find_generators, seed_generators
from mpsampler.ipc.progress_counters import ITEM
from mpsampler.policies.interface import set_parameters
from mpsampler.policies.multi_agent_runner import MultiAgentRunner
from mpsampler.policies.policy_map import PolicyMap, separate_policies
from mpsampler.policies.runner import PolicyRunner
from mpsampler.workers.context import WorkerContext
from mpsampler.workers.multi_agent_stepper import MultiAgentStepper
from mpsampler.workers.share import Quota
from mpsampler.workers.stepper import Stepper


class Engine:
    """A built-in worker's envs, agent and loop, and the seeds that keep their streams apart."""

    def __init__(
        self, seed: int, n_envs: int | None, max_episode_length: int | None, recording: Recording
    ) -> None:
        self._recording = recording
        self.context = WorkerContext()
        self.builder = EnvBuilder(n_envs, max_episode_length, recording)
        self.agent: Any = None
        #: What the next rollout collects, when a sampler has said.
        self.share: Quota | None = None
        #: The latest batch that ``collect_episode`` made.
        self.collected: Any = None
        self._seed = seed
        self._seeds_used = 0
        self._max_episode_length = max_episode_length
        self._stepper: Stepper | MultiAgentStepper | None = None
        self._runner: PolicyRunner | MultiAgentRunner | None = None
        self._generators: list[Any] = []
        self._prescribed = False

    @property
    def stepper(self) -> Stepper | MultiAgentStepper:
        if self._stepper is None:
            raise ValueError("The worker has no env yet. Call update_env first.")
        return self._stepper

    @property
    def runner(self) -> Any:
        """A ``PolicyRunner``, or for PettingZoo envs a ``MultiAgentRunner``."""
        if self._runner is None:
            if self.agent is None:
                raise ValueError("The worker has no agent yet. Call update_agent first.")
            if isinstance(self.stepper, MultiAgentStepper):
                self._runner = MultiAgentRunner(self.agent)
            else:
                self._runner = PolicyRunner(self.agent, self.stepper.fields, self.stepper.envs.n)
            self._generators = self._runner.generators  # it may have made copies of the policy
            seed_generators(self._generators, self._next_seed())
        return self._runner

    def replace_agent(self, agent: Any) -> None:
        if isinstance(agent, PolicyMap):
            separate_policies(agent)
        self.agent, self._runner = agent, None
        self._generators = find_generators(agent)
        seed_generators(self._generators, self._next_seed())

    def set_parameters(self, params: Any) -> None:
        if self._runner is not None:
            self._runner.set_parameters(params)
        else:
            set_parameters(self.agent, params)
        if find_generators(params):  # the same in every worker, and in every call
            self._generators = (
                self._runner.generators if self._runner else find_generators(self.agent)
            )
            seed_generators(self._generators, self._next_seed())

    def update_envs(self, source: Any) -> None:
        self._stepper = self._runner = None
        envs = self.builder.update(source, self._next_seed(), self.context.pulse.cells)
        if isinstance(envs, PettingZooEnvs):
            self._stepper = MultiAgentStepper(
                envs, self.context, self._seed_episode, self._next_seed, self._recording
            )
        else:
            assert isinstance(envs, EnvGroup)
            limit = self._max_episode_length
            self._stepper = Stepper(envs, limit, self.context, self._seed_episode)

    def assign(self, share: Quota) -> None:
        """Set the next rollout's share. A subclass may run it without the loop, so seed it now."""
        self._leave_prescribed_streams(share)
        for row, seeds in enumerate(share.seeds or ()):
            if seeds:
                self.stepper.envs.seed_env(row, seeds[0])
                self._seed_episode(row, seeds[0])
        self.share, self.collected = share, None

    def begin(self, share: Quota, *target: Any) -> None:
        runner = self.runner
        self._leave_prescribed_streams(share)
        if share is self.share and share.seeds is not None:
            # A subclass that starts another rollout must not get the same episodes again.
            again = tuple(tuple(derive(seed, "again") for seed in own) for own in share.seeds)
            self.share = share._replace(seeds=again)
        self.stepper.begin(share, runner, *target)

    def _leave_prescribed_streams(self, share: Quota) -> None:
        """Or each evaluation with one seed would be followed by the same training episodes."""
        if share.seeds is None and self._prescribed:
            self.builder.seed(self._next_seed())
            self._seed_policy(self._next_seed())
        self._prescribed = share.seeds is not None

    def locate(self, error: BaseException) -> str:
        row = error.row if isinstance(error, DataError) else None
        row = self.context.pulse.cells[ITEM] if row is None else row
        return "" if self._stepper is None else self._stepper.locate(row)

    def close(self) -> None:
        self._stepper = self._runner = None
        self.builder.close()

    def _seed_episode(self, row: int, seed: int) -> None:
        self.builder.seed_own_generators(row, seed)
        self._seed_policy(derive(seed, "policy"))

    def _seed_policy(self, seed: int) -> None:
        self.context.seed_globals(seed)
        seed_generators(self._generators, seed)

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._seed, self._seeds_used)
