"""The state behind a built-in worker."""

from typing import Any

from mpsampler.data.fields import DataError
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array
from mpsampler.envs.adapters.pettingzoo import PettingZooEnvs
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.group import EnvGroup, Envs
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import only_sets_attributes
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.policies.interface import generators_of, set_parameters
from mpsampler.policies.multi_agent_runner import MultiAgentRunner
from mpsampler.policies.policy_map import PolicyMap, separate_policies
from mpsampler.policies.remote import RemotePolicy
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.context import WorkerContext
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import find_generators
from mpsampler.workers.double_buffering import DoubleBufferedStepper
from mpsampler.workers.multi_agent.stepper import MultiAgentStepper
from mpsampler.workers.quota import Quota, QuotaTracker, Reset
from mpsampler.workers.stepper import Stepper

AnyStepper = Stepper | DoubleBufferedStepper | MultiAgentStepper


class EnvRunner:
    """A built-in worker's envs, agent and stepper, and the seeds that keep their streams apart."""

    def __init__(
        self,
        seed: int,
        n_envs: int | None,
        max_episode_length: int | None,
        recording: Recording,
        context: WorkerContext,
    ) -> None:
        self.context = context
        self.builder = EnvBuilder(n_envs, max_episode_length, recording, context.worker)
        self.agent: Any = None
        #: Whether the sampler runs the stepper itself, so that no subclass sees its ticks.
        self.direct = False
        #: What the next rollout collects, when a sampler has said.
        self.quota: Quota | None = None
        #: The latest batch that ``collect_episode`` made.
        self.collected: AnyBatch | None = None
        self._recording = recording
        self._seed = seed
        self._seeds_used = 0
        self._max_episode_length = max_episode_length
        self._stepper: AnyStepper | None = None
        self._runner: PolicyRunner | MultiAgentRunner | None = None
        self._generators: list[Any] = []
        self._prescribed = False

    @property
    def stepper(self) -> AnyStepper:
        if self._stepper is None:
            raise ValueError("The worker has no env yet. Call update_env first.")
        return self._stepper

    def replace_agent(self, agent: Any) -> None:
        if isinstance(agent, PolicyMap):
            separate_policies(agent)
        self.agent, self._runner = agent, None
        self._generators = generators_of(agent)
        seed_generators(self._generators, self._next_seed())
        doubled = isinstance(self._stepper, DoubleBufferedStepper)
        if self._stepper is not None and doubled != self._can_double_buffer(self._stepper.envs):
            self._stepper = self._make_stepper(self._stepper.envs)

    def set_parameters(self, params: Any) -> None:
        if self._runner is not None:
            self._runner.set_parameters(params)
        else:
            set_parameters(self.agent, params)
        if find_generators(params):  # the same in every worker, and in every call
            runner = self._runner
            self._generators = runner.generators if runner else generators_of(self.agent)
            seed_generators(self._generators, self._next_seed())

    def update_envs(self, source: Any) -> None:
        cells = self.context.heartbeat.cells
        if self._stepper is not None and only_sets_attributes(source):
            self.builder.set_attributes(source, cells)
            return
        self._stepper = self._runner = None
        self._stepper = self._make_stepper(self.builder.update(source, self._next_seed(), cells))

    def _make_stepper(self, envs: Envs) -> AnyStepper:
        context, limit = self.context, self._max_episode_length
        if isinstance(envs, PettingZooEnvs):
            seeding = self._seed_episode, self._next_seed
            return MultiAgentStepper(envs, context, *seeding, self._recording)
        assert isinstance(envs, EnvGroup)
        stepper = Stepper(envs, limit, context, self._seed_episode)
        if isinstance(envs, EnvList) and self._can_double_buffer(envs):
            second = Stepper(envs.view(), limit, context, self._seed_episode)
            return DoubleBufferedStepper(stepper, second)
        return stepper

    def _can_double_buffer(self, envs: Envs) -> bool:
        plain = isinstance(self.agent, RemotePolicy) and not self.agent.methods
        return plain and self.direct and isinstance(envs, EnvList) and envs.n > 1

    def assign(self, quota: Quota) -> None:
        """Set the next rollout's quota. A subclass may run it without the loop, so seed it now."""
        self._leave_prescribed_streams(quota)
        tracker = QuotaTracker(quota, self.context)
        for row in tracker.rows:
            if start := tracker.next_episode(row):
                self._seed_envs_reset(row, *start)
                self._seed_generators_for(row, start[0])
        self.quota, self.collected = quota, None

    def begin(self, quota: Quota, target: list[Array] | None = None) -> AnyStepper:
        stepper, runner = self.stepper, self._runner or self._make_runner()
        self._leave_prescribed_streams(quota)
        if quota is self.quota and quota.seeds is not None:
            # A subclass that starts another rollout must not get the same episodes again.
            again = tuple(tuple(derive(seed, "again") for seed in own) for own in quota.seeds)
            self.quota = quota._replace(seeds=again, resets=None)
        if self.context.inference is not None:
            agent = self.agent
            for policy in agent.policies.values() if isinstance(agent, PolicyMap) else [agent]:
                policy.connect(self.context.inference)
        stepper.begin(quota, runner, target)  # type: ignore[arg-type]  # each has its own kind
        return stepper

    def _make_runner(self) -> PolicyRunner | MultiAgentRunner:
        if self.agent is None:
            raise ValueError("The worker has no agent yet. Call update_agent first.")
        stepper = self.stepper
        if isinstance(stepper, MultiAgentStepper):
            self._runner = MultiAgentRunner(self.agent)
        else:
            self._runner = PolicyRunner(self.agent, stepper.fields, stepper.envs.n)
        self._generators = self._runner.generators  # it may have made copies of the policy
        seed_generators(self._generators, self._next_seed())
        return self._runner

    def _leave_prescribed_streams(self, quota: Quota) -> None:
        """Or each evaluation with one seed would be followed by the same training episodes."""
        if quota.seeds is None and self._prescribed:
            self.builder.seed(self._next_seed())
            self._seed_policy(self._next_seed())
        self._prescribed = quota.seeds is not None

    def locate(self, error: BaseException) -> str:
        row = error.row if isinstance(error, DataError) else None
        row = self.context.heartbeat.cells[ITEM] if row is None else row
        return "" if self._stepper is None else self._stepper.locate(row)

    def close(self) -> None:
        self._stepper = self._runner = None
        self.builder.close()

    def _seed_episode(self, row: int, seed: int, reset: Reset) -> None:
        self._seed_generators_for(row, seed)
        self._seed_envs_reset(row, seed, reset)

    def _seed_generators_for(self, row: int, seed: int) -> None:
        self.builder.seed_own_generators(row, seed)
        self._seed_policy(derive(seed, "policy"))

    def _seed_envs_reset(self, row: int, seed: int, reset: Reset) -> None:
        envs, (literal_seed, options) = self.stepper.envs, reset
        envs.seed_env(row, seed)
        envs.prescribe_reset(row, literal_seed, options.load() if options else None)

    def _seed_policy(self, seed: int) -> None:
        self.context.seed_globals(seed)
        seed_generators(self._generators, seed)

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._seed, self._seeds_used)
