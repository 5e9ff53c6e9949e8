"""What the batches hold, against arithmetic, a plain loop and garage's own sampler."""

import itertools

import akro
import garage
import garage.sampler
import numpy as np
import pytest
from garage import EnvSpec, StepType
from garage.envs import GridWorldEnv, GymEnv, MultiEnvWrapper, PointEnv, normalize
from garage.envs.multi_env_wrapper import round_robin_strategy
from garage.np.policies import FixedPolicy, ScriptedPolicy, UniformRandomPolicy
from garage.torch.policies import GaussianMLPPolicy
from garage_doubles import CountingEnv, OffsetPolicy, check_episodes
from gym.spaces import Box

from mpsampler.integrations.garage import (
    DefaultWorker,
    EnvUpdate,
    ExistingEnvUpdate,
    FragmentWorker,
    MultiprocessingSampler,
    NewEnvUpdate,
    RaySampler,
    SetTaskUpdate,
    VecWorker,
)


class DefaultSubclass(DefaultWorker):
    pass


class VecSubclass(VecWorker):
    pass


class FragmentSubclass(FragmentWorker):
    pass


WHOLE = [DefaultWorker, VecWorker, DefaultSubclass, VecSubclass]
EVERY = [*WHOLE, FragmentWorker, FragmentSubclass]


class AddToTask(EnvUpdate):
    def __call__(self, old_env=None):
        old_env.set_task(old_env._task + 1)
        return old_env


def tasks(batch):
    return set(batch.observations[:, 1].tolist())


@pytest.mark.parametrize("worker", WHOLE)
def test_episodes_are_true_and_follow_the_parameters(make_garage_sampler, worker):
    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(), worker_class=worker)
    first = sampler.obtain_samples(0, 100, None)
    second = sampler.obtain_samples(0.5, 100, {"offset": 3.0})
    third = sampler.obtain_samples(1, 100, agent_update=OffsetPolicy(7.0))
    for batch, offset in (first, 0), (second, 3), (third, 7):
        assert type(batch) is garage.EpisodeBatch
        assert len(batch.rewards) >= 100
        check_episodes(batch, 5, offset=offset)
    assert sampler.total_env_steps == sum(len(b.rewards) for b in (first, second, third))


def test_ray_sampler_gives_the_local_samplers_episodes(ray_cluster, make_garage_sampler):
    local, remote = (
        make_garage_sampler(
            OffsetPolicy(), CountingEnv(), worker_class=VecWorker, **options
        ).obtain_samples(0, 100, {"offset": 3.0})
        for options in ({}, {"cls": RaySampler})
    )
    assert type(remote) is garage.EpisodeBatch
    check_episodes(remote, 5, offset=3)
    np.testing.assert_array_equal(remote.observations, local.observations)


@pytest.mark.parametrize("worker", WHOLE)
def test_a_cut_by_the_sampler_is_a_timeout(make_garage_sampler, worker):
    sampler = make_garage_sampler(
        OffsetPolicy(), CountingEnv(), worker_class=worker, max_episode_length=3
    )
    check_episodes(sampler.obtain_samples(0, 30, None), 3, StepType.TIMEOUT)


@pytest.mark.parametrize("worker", [DefaultWorker, VecWorker])
def test_the_envs_own_timeout_ends_the_episode_and_sets_the_padding(make_garage_sampler, worker):
    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(limit=4), worker_class=worker)
    batch = sampler.obtain_samples(0, 30, None)
    check_episodes(batch, 4, StepType.TIMEOUT)
    assert batch.padded_rewards.shape[1] == 4
    assert isinstance(batch.env_spec.observation_space, akro.Box)


@pytest.mark.parametrize("worker", [FragmentWorker, FragmentSubclass])
def test_fragments_lose_no_step_between_calls(make_garage_sampler, worker):
    sampler = make_garage_sampler(
        OffsetPolicy(),
        CountingEnv(),
        worker_class=worker,
        worker_args={"n_envs": 3, "timesteps_per_call": 2},
    )
    batches = [sampler.obtain_samples(0, 24, {"offset": 0.0}) for _ in range(5)]
    batch = garage.EpisodeBatch.concatenate(*batches)
    steps, _, drawn = batch.observations.T
    assert len(set(drawn)) == 6 * 20 // 5
    for episode in set(drawn):
        assert steps[drawn == episode].tolist() == [0, 1, 2, 3, 4]
    assert (batch.next_observations[:, 0] == steps + 1).all()
    kinds = {0: StepType.FIRST, 4: StepType.TERMINAL}
    assert batch.step_types.tolist() == [kinds.get(step, StepType.MID) for step in steps]


def test_point_env_gives_what_garages_own_sampler_gives(make_garage_sampler):
    env = PointEnv(max_episode_length=6)
    actions = list(np.random.default_rng(0).uniform(-0.1, 0.1, (6, 2)).astype(np.float32))
    policy = FixedPolicy(env.spec, actions, [{"index": i} for i in range(6)])
    theirs, ours = (
        make_garage_sampler(policy, env, **cls, max_episode_length=6).obtain_exact_episodes(2, None)
        for cls in ({"cls": garage.sampler.LocalSampler}, {})
    )
    assert ours.env_spec == theirs.env_spec
    for name in "observations", "last_observations", "actions", "rewards", "step_types":
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
    np.testing.assert_array_equal(ours.lengths, theirs.lengths)
    for name in "env_infos", "agent_infos", "episode_infos":
        mine, other = ({k: list(v) for k, v in getattr(b, name).items()} for b in (ours, theirs))
        np.testing.assert_equal(mine, other)


@pytest.mark.slow
def test_processes_give_the_local_samplers_steps_and_a_plain_loop_repeats_them(make_garage_sampler):
    env = PointEnv(goal=(0.1, 0.1), max_episode_length=20)
    policy = GaussianMLPPolicy(env.spec)
    local, remote = (
        make_garage_sampler(policy, env, worker_class=VecWorker, **cls).obtain_samples(0, 400, None)
        for cls in ({}, {"cls": MultiprocessingSampler})
    )
    np.testing.assert_array_equal(local.actions, remote.actions)
    assert {StepType.TERMINAL, StepType.TIMEOUT} < set(remote.step_types)
    for episode in remote.split():
        assert (episode.observations[0] == env.reset()[0]).all()
        steps = [env.step(action) for action in episode.actions]
        assert (episode.next_observations == [step.observation for step in steps]).all()
        assert episode.rewards.tolist() == [step.reward for step in steps]
        assert episode.step_types.tolist() == [step.step_type for step in steps]


@pytest.mark.parametrize("worker", EVERY)
@pytest.mark.parametrize("env_id", [None, "Pendulum-v0"])
def test_no_two_envs_or_policies_share_a_stream_and_a_seed_repeats(
    make_garage_sampler, worker, env_id
):
    def sample(seed):
        env = normalize(GymEnv(env_id)) if env_id else CountingEnv()
        policy = UniformRandomPolicy(env.spec)
        sampler = make_garage_sampler(
            policy, env, worker_class=worker, seed=seed, max_episode_length=2
        )
        batch = sampler.obtain_samples(0, 64, None)
        first = batch.step_types == StepType.FIRST
        return np.stack([batch.observations[first, 2], batch.actions[first, 0]])

    values = sample(1)
    np.testing.assert_array_equal(values, sample(1))
    both = np.concatenate([values, sample(2)], axis=1)
    assert len(set(both[0])) == len(set(both[1])) == both.shape[1] >= 64


def test_gym_envs_that_are_not_the_active_task_are_seeded_too(make_garage_sampler):
    env = MultiEnvWrapper([GymEnv("Pendulum-v0") for _ in range(2)], round_robin_strategy)
    sampler = make_garage_sampler(UniformRandomPolicy(env.spec), env, max_episode_length=1)
    batch = sampler.obtain_exact_episodes(2, None)
    assert batch.env_infos["task_id"].tolist() == [0, 1, 0, 1]
    assert len(set(batch.observations[:, 2])) == 4


@pytest.mark.parametrize("worker", EVERY)
def test_every_kind_of_env_update_takes_effect(make_garage_sampler, worker):
    sampler = make_garage_sampler(
        OffsetPolicy(), SetTaskUpdate(CountingEnv, 1, None), worker_class=worker
    )
    for update, expected in [
        (None, {1}),
        (SetTaskUpdate(CountingEnv, 2, None), {2}),
        (NewEnvUpdate(lambda: CountingEnv(task=3)), {3}),
        (ExistingEnvUpdate(CountingEnv(task=4)), {4}),
        (CountingEnv(task=5), {5}),
        (AddToTask(), {6}),
        ([None, AddToTask()], {6, 7}),
        (EnvUpdate(), {6, 7}),
    ]:
        assert tasks(sampler.obtain_samples(0, 80, None, update)) == expected


@pytest.mark.parametrize("worker", [VecWorker, FragmentWorker, VecSubclass, FragmentSubclass])
def test_each_env_of_a_worker_can_have_its_own_task(make_garage_sampler, worker):
    envs = [[CountingEnv(task=0), CountingEnv(task=1)], [CountingEnv(task=2), CountingEnv(task=3)]]
    sampler = make_garage_sampler(
        OffsetPolicy(), envs, worker_class=worker, worker_args={"n_envs": 2}
    )
    assert tasks(sampler.obtain_samples(0, 20, None)) == {0, 1, 2, 3}
    update = [[None, SetTaskUpdate(CountingEnv, 9, None)], None]
    assert tasks(sampler.obtain_samples(0, 20, None, update)) == {0, 9, 2, 3}


@pytest.mark.parametrize("worker", [DefaultWorker, VecWorker, DefaultSubclass])
def test_exact_episodes_come_in_worker_order(make_garage_sampler, worker):
    sampler = make_garage_sampler(None, [CountingEnv(3), CountingEnv(4)], worker_class=worker)
    batch = sampler.obtain_exact_episodes(2, [OffsetPolicy(10), OffsetPolicy(20)])
    assert batch.lengths.tolist() == [3, 3, 4, 4]
    assert [actions[0, 0] for actions in batch.actions_list] == [10, 10, 20, 20]


def test_default_worker_calls_get_action_and_a_bare_reset(make_garage_sampler):
    class Counting(OffsetPolicy):
        def reset(self):
            self._count = itertools.count()

        def get_action(self, observation):
            return np.array([next(self._count)]), {"seen": observation[0]}

        def get_actions(self, observations):
            raise NotImplementedError

    check_episodes(make_garage_sampler(Counting(), CountingEnv()).obtain_samples(0, 30, None), 5)


def test_a_batched_policy_is_told_which_episodes_start(make_garage_sampler):
    class Recurrent(OffsetPolicy):
        counts = 0

        def reset(self, do_resets):
            self.counts = np.where(do_resets, 0, self.counts)

        def get_actions(self, observations):
            self.counts += 1
            return self.counts[:, None] - 1, {}

    sampler = make_garage_sampler(
        Recurrent(),
        [[CountingEnv(3), CountingEnv(4)]] * 2,
        worker_class=FragmentWorker,
        worker_args={"n_envs": 2},
    )
    batch = sampler.obtain_samples(0, 100, None)
    assert (batch.actions[:, 0] == batch.observations[:, 0]).all()


def test_discrete_observations_index_a_script(make_garage_sampler):
    down, right = 1, 2
    policy = ScriptedPolicy({0: down, 4: down, 8: right, 9: down, 13: right, 14: right})
    batch = make_garage_sampler(policy, GridWorldEnv()).obtain_exact_episodes(1, None)
    assert batch.observations.tolist() == [0, 4, 8, 9, 13, 14] * 2
    assert batch.last_observations.tolist() == [15, 15]


class DictEnv(CountingEnv):
    observation_space = akro.Dict({"steps": akro.Box(0, 9, (1,)), "task": akro.Box(0, 9, (1,))})

    def _observe(self):
        return {"steps": np.array([self._steps]), "task": np.array([self._task])}


@pytest.mark.parametrize("worker", [DefaultWorker, VecWorker, DefaultSubclass, VecSubclass])
def test_dict_observations_are_one_dict_for_each_step(make_garage_sampler, worker):
    class ReadsDicts(OffsetPolicy):
        def get_action(self, observation):
            return observation["steps"], {}

        def get_actions(self, observations):
            return [observation["steps"] for observation in observations], {}

    sampler = make_garage_sampler(ReadsDicts(), DictEnv(3, 7), worker_class=worker)
    episode = sampler.obtain_samples(0, 6, None).split()[0]
    flatten = episode.env_spec.observation_space.flatten_n
    assert flatten(episode.next_observations).tolist() == [[1, 7], [2, 7], [3, 7]]
    assert episode.actions.tolist() == [[0], [1], [2]]


def test_observations_that_an_env_returns_flat_get_their_spaces_shape(make_garage_sampler):
    class Flat(CountingEnv):
        observation_space = akro.Box(-np.inf, np.inf, (1, 3))

    env = Flat(2, 7)
    batch = make_garage_sampler(UniformRandomPolicy(env.spec), env).obtain_exact_episodes(1, None)
    assert batch.next_observations[:, :, :2].tolist() == [[[1, 7]], [[2, 7]]] * 2


def test_a_gym_envs_doubles_are_rounded_to_its_spaces_floats(make_garage_sampler):
    env = GymEnv("Pendulum-v0")
    env.unwrapped._get_obs = lambda: np.full(3, 0.1)
    batch = make_garage_sampler(UniformRandomPolicy(env.spec), env).obtain_samples(0, 1, None)
    np.testing.assert_array_equal(batch.observations[0], np.full(3, 0.1, np.float32), strict=True)


def test_images_stay_bytes_although_a_copied_gym_env_forgets_that(make_garage_sampler):
    inner = GymEnv("Pendulum-v0").unwrapped
    inner.observation_space = Box(0, 255, (2, 2, 3), np.uint8)
    inner._get_obs = lambda: np.full((2, 2, 3), 200, np.uint8)
    env = GymEnv(inner, is_image=True)
    batch = make_garage_sampler(UniformRandomPolicy(env.spec), env).obtain_samples(0, 1, None)
    assert batch.observations.dtype == np.uint8
    assert (batch.observations == 200).all()
    assert isinstance(batch.env_spec, EnvSpec)
    assert isinstance(batch.env_spec.observation_space, akro.Image)


@pytest.mark.slow
def test_large_batches_are_shared_memory_that_later_calls_leave_alone(make_garage_sampler):
    class Wide(CountingEnv):
        observation_space = akro.Box(-np.inf, np.inf, (30_000,))

        def _observe(self):
            return np.resize(super()._observe(), 30_000)

    for worker in DefaultWorker, VecWorker, FragmentWorker:
        sampler = make_garage_sampler(
            OffsetPolicy(), Wide(), MultiprocessingSampler, worker_class=worker, start_method="fork"
        )
        batch = sampler.obtain_samples(0, 80, None)
        # Only a segment holds the observations and the rewards in one block.
        assert batch.observations.base is batch.rewards.base is not None
        sampler.obtain_samples(0, 80, {"offset": 1.0})
        sampler.shutdown_worker()
        check_episodes(batch, 5)
