"""The built-in worker's envs, policy and stepper, and how it does a sampler's jobs."""

from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError
from mpsampler.data.layout import Target
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.envs.adapters.pettingzoo import PettingZooEnvs
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.concurrent import ConcurrentEnvs
from mpsampler.envs.copying import running_statistics
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.group import EnvGroup, Envs
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import only_sets_attributes
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.policies.interface import generators_of, set_parameters
from mpsampler.policies.map_update import MapUpdate
from mpsampler.policies.multi_agent_runner import MultiAgentRunner
from mpsampler.policies.policy_map import PolicyMap, separate_policies
from mpsampler.policies.remote import RemotePolicy
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import COPYING, Collect, Collected, Description, Quota, Reset, Tasks
from mpsampler.seeding.generators import RandomSource, derive, seed_generators
from mpsampler.seeding.search import find_generators
from mpsampler.workers.concurrent_stepper import ConcurrentStepper
from mpsampler.workers.double_buffering import DoubleBufferedStepper
from mpsampler.workers.inference import InferenceClient
from mpsampler.workers.multi_agent.concurrent import ConcurrentMultiAgentStepper
from mpsampler.workers.multi_agent.stepper import MultiAgentStepper
from mpsampler.workers.quota import QuotaTracker
from mpsampler.workers.rollouts import collect_rollouts
from mpsampler.workers.sampling import SamplingDriver
from mpsampler.workers.stepper import Stepper
from mpsampler.workers.waiting_updates import WaitingUpdates
from mpsampler.workers.worker import Worker

AnyStepper = Stepper | DoubleBufferedStepper | MultiAgentStepper

_MOST_INLINE = 1 << 20  # up to here, copying steps twice is quicker than a second command
# The constructor's positional arguments leave these out, so a subclass's new batch lacks them.
_ORIGINS = ("episode_ids", "start_steps", "env_ids")


class BuiltinDriver(SamplingDriver):
    """It is made with its worker, which may also be used alone, without a sampler."""

    def __init__(
        self,
        worker: Worker,
        seed: int,
        n_envs: int | None,
        max_episode_length: int | None,
        recording: Recording,
        context: WorkerContext,
    ) -> None:
        super().__init__(worker, seed, context)
        self.configure(seed, n_envs, max_episode_length, recording)
        self.agent: Any = None
        #: Whether the sampler runs the stepper itself, so that no subclass sees its ticks.
        self.direct = False
        #: Whether env updates may go past ``update_env``, as no subclass has changed that.
        self.updates_envs_itself = False
        self._waiting_updates: WaitingUpdates | None = None
        #: What the next rollout collects, when a sampler has said.
        self.quota: Quota | None = None
        #: The latest batch that ``collect_episode`` made.
        self.collected: AnyBatch | None = None
        self._stepper: AnyStepper | None = None
        self._runner: PolicyRunner | MultiAgentRunner | None = None
        self._policy_rows: int | None = None  # if fewer than the envs
        self._generators: list[RandomSource] = []
        self._client: InferenceClient | None = None  # if the policy acts in the parent
        self._needs_reset = False  # while it has rebuilt envs that may not have been reset

    def configure(
        self, seed: int, n_envs: int | None, max_episode_length: int | None, recording: Recording
    ) -> None:
        """While there are no envs: the settings for the next ones."""
        self.builder = EnvBuilder(n_envs, max_episode_length, recording, self.context.worker)
        self._seed, self._seeds_used, self._prescribed = seed, 0, False
        self._max_episode_length, self._recording = max_episode_length, recording

    def describe(self) -> Description:
        envs, multi_agent = self.envs, isinstance(self.stepper, MultiAgentStepper)
        return Description(
            self.stepper.spec,
            envs.n,
            self.fragment_multiple(),
            direct=self.direct and not multi_agent,
            lockstep=envs.lockstep,
            equal_steps=not envs.resets_by_stepping,
            multi_agent=multi_agent,
            built_in=True,
            autoresets=not envs.can_cut,
            outline=envs.outline(),
            running_statistics=running_statistics(envs.envs),
            updates_envs_singly=self.updates_envs_itself and not envs.lockstep,
        )

    def fragment_multiple(self) -> int:
        """0 for whole episodes. A turn-based game has no moment when every step is complete."""
        if isinstance(self.envs, PettingZooEnvs) and self.envs.turn_based:
            return 0
        return getattr(self.worker, "timesteps_per_call", None) or 0

    def collect(self, job: Collect, target: Target | None) -> WorkerBatch | AnyBatch:
        if not self.direct:
            return collect_rollouts(self._rollout, job.quota, self.context, lambda: self.collected)
        stepper = self.stepper
        if isinstance(stepper, MultiAgentStepper):
            self.begin(job.quota).run()
            self.context.heartbeat.enter(COPYING)
            return stepper.collect()
        layout, fields = stepper.layout, stepper.fields
        self.begin(job.quota, target and layout.columns(target.segment.memory, target.steps)).run()
        self.context.heartbeat.enter(COPYING)
        batch = stepper.finish()
        if target is not None:
            if batch.n_entries != target.entries[2]:
                return batch
            memory, offset = target.segment.memory, layout.size(target.steps[0])
            places = stepper.last_layout.columns(memory, target.entries, offset)
            for place, array in zip(places, batch.last_observations or (), strict=True):
                place[:] = array
            return batch._replace(last_observations=None)
        if job.shared and layout.shareable and batch.steps * fields.nbytes > _MOST_INLINE:
            return batch  # its steps wait for ``place``
        columns = [field.empty(batch.steps) for field in fields.columns]
        stepper.write(columns)
        return batch._replace(columns=columns)

    def play(self, job: Tasks) -> Collected | None:
        if job.lends_agent and not self.envs.lockstep:
            # Rows for idle envs would cost time, and shift the noise of the episode's own row.
            self._policy_rows = 1 + int(np.flatnonzero(job.collect.quota.amounts)[-1])
            if isinstance(self._runner, PolicyRunner) and self._runner.n != self._policy_rows:
                self._runner = None
        try:
            return super().play(job)
        finally:
            self._policy_rows = None

    def place(self, target: Target) -> None:
        self.context.heartbeat.enter(COPYING)
        stepper = self.stepper
        assert not isinstance(stepper, MultiAgentStepper)
        stepper.write(stepper.layout.columns(target.segment.memory, target.steps))

    def _rollout(self, quota: Quota) -> object:
        """For a subclass that overrides a part of the rollout."""
        self._assign(quota)
        batch, original = self.worker.rollout(), self.collected
        if (
            isinstance(batch, EpisodeBatch)
            and isinstance(original, EpisodeBatch)
            and batch is not original
            and np.array_equal(batch.lengths, original.lengths)
        ):
            for name in _ORIGINS:
                setattr(batch, name, getattr(original, name))
            batch.initial_states = batch.initial_states or original.initial_states
            batch.final_states = batch.final_states or original.final_states
        return batch

    def abandon_episodes(self) -> None:
        self.stepper.abandon_episodes()

    def reset_new_envs(self) -> None:
        if self._needs_reset:
            self.envs.reset_options = self.context.reset_options
            self.envs.start_all()
            self._needs_reset = False

    @property
    def stepper(self) -> AnyStepper:
        if self._stepper is None:
            raise ValueError("The worker has no env yet. Call update_env first.")
        return self._stepper

    def replace_agent(self, agent: object) -> None:
        if isinstance(agent, PolicyMap):
            separate_policies(agent)
        self.agent, self._runner = agent, None
        self._admit_policies()
        doubled = isinstance(self._stepper, DoubleBufferedStepper)
        if self._stepper is not None and doubled != self._can_double_buffer(self._stepper.envs):
            self._stepper = self._make_stepper(self._stepper.envs)

    def _admit_policies(self) -> None:
        agent = self.agent
        for policy in agent.policies.values() if isinstance(agent, PolicyMap) else [agent]:
            if isinstance(policy, RemotePolicy):
                self._client = self._client or InferenceClient(self.context)
                policy.connect(self._client.ask_and_wait)
        self._generators = generators_of(agent)
        seed_generators(self._generators, self.next_seed())

    def set_parameters(self, params: Any) -> None:
        if isinstance(params, MapUpdate):
            before = list(map(id, self.agent.policies.values()))
            params = params.change_policies(self.agent)
            if before != list(map(id, self.agent.policies.values())):
                self._admit_policies()
        if self._runner is not None:
            self._runner.set_parameters(params)
        else:
            set_parameters(self.agent, params)
        if find_generators(params):  # the same in every worker, and in every call
            runner = self._runner
            self._generators = runner.generators if runner else generators_of(self.agent)
            seed_generators(self._generators, self.next_seed())

    def take_envs(self, source: object) -> None:
        if self._stepper is not None and only_sets_attributes(source):
            self.set_attributes(source)
            return
        cells = self.context.heartbeat.cells
        self._stepper = self._runner = None
        self._stepper = self._make_stepper(self.builder.update(source, self.next_seed(), cells))

    def postpone(self, update: Any) -> bool:
        if not self.fragment_multiple():
            return False
        if self._waiting_updates is None:
            self._waiting_updates = WaitingUpdates(self.builder, self.context, self.next_seed)
        self._waiting_updates.add(update)
        return True

    def catch_up(self) -> None:
        if self._waiting_updates is not None and not self._waiting_updates.apply_all():
            self.abandon_episodes()

    def _make_stepper(self, envs: Envs) -> AnyStepper:
        context, limit = self.context, self._max_episode_length
        if isinstance(envs, PettingZooEnvs):
            seeding = self._seed_episode, self.next_seed
            kind = ConcurrentMultiAgentStepper if context.concurrent_envs else MultiAgentStepper
            return kind(envs, context, *seeding, self._recording)
        assert isinstance(envs, EnvGroup)
        # A subclass may use its envs between two ticks, so there a tick waits for all of them.
        if isinstance(envs, ConcurrentEnvs) and self.direct:
            return ConcurrentStepper(envs, limit, context, self._seed_episode)
        stepper = Stepper(envs, limit, context, self._seed_episode)
        if isinstance(envs, EnvList) and self._client and self._can_double_buffer(envs):
            second = Stepper(envs.view(), limit, context, self._seed_episode)
            return DoubleBufferedStepper(stepper, second, self._client)
        return stepper

    def _can_double_buffer(self, envs: Envs) -> bool:
        plain = isinstance(self.agent, RemotePolicy) and not self.agent.methods
        return plain and self.direct and type(envs) is EnvList and envs.n > 1

    def _assign(self, quota: Quota) -> None:
        """Set the next rollout's quota. A subclass may run it without the loop, so seed it now."""
        self._leave_prescribed_streams(quota)
        tracker = QuotaTracker(quota, self.context)
        for row in tracker.rows if quota.seeds is not None else ():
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
        self._needs_reset = self._needs_reset and not all(quota.amounts)
        stepper.begin(quota, runner, target)  # type: ignore[arg-type]  # each has its own kind
        return stepper

    def _make_runner(self) -> PolicyRunner | MultiAgentRunner:
        if self.agent is None:
            raise ValueError("The worker has no agent yet. Call update_agent first.")
        stepper = self.stepper
        if isinstance(stepper, MultiAgentStepper):
            self._runner = MultiAgentRunner(self.agent)
        else:
            rows = self._policy_rows or stepper.envs.n
            self._runner = PolicyRunner(self.agent, stepper.fields, rows)
        self._generators = self._runner.generators  # it may have made copies of the policy
        seed_generators(self._generators, self.next_seed())
        return self._runner

    def _leave_prescribed_streams(self, quota: Quota) -> None:
        """Or each evaluation with one seed would be followed by the same training episodes."""
        if quota.seeds is None and self._prescribed:
            self.builder.seed(self.next_seed())
            self._seed_policy(self.next_seed())
        self._prescribed = quota.seeds is not None

    def locate(self, error: BaseException) -> str:
        row = error.row if isinstance(error, DataError) else None
        row = self.context.heartbeat.cells[ITEM] if row is None else row
        return "" if self._stepper is None else self._stepper.locate(row)

    def close_envs(self) -> None:
        self._needs_reset = self.context.rebuilt or bool(self.builder.envs)
        self._stepper = self._runner = self._waiting_updates = self.context.before_reset = None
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
