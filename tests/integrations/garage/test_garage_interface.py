"""Names, arguments, errors, custom workers and pickling."""

import importlib
import os
import pickle
import sys
import threading
from pathlib import Path

import cloudpickle
import garage.sampler
import numpy as np
import pytest
import torch
from garage import EpisodeBatch
from garage.envs import PointEnv
from garage.experiment.deterministic import get_seed, set_seed
from garage.np.exploration_policies import AddGaussianNoise
from garage.np.policies import FixedPolicy, UniformRandomPolicy
from garage.torch.policies import DeterministicMLPPolicy, GaussianMLPPolicy
from garage_doubles import CountingEnv, OffsetPolicy, check_episodes

import mpsampler as mps
from mpsampler.integrations import garage as ours
from mpsampler.integrations.garage import (
    DefaultWorker,
    EnvUpdate,
    LocalSampler,
    MultiprocessingSampler,
    NewEnvUpdate,
    SetTaskUpdate,
    VecWorker,
    Worker,
    WorkerFactory,
)


class DoublingWorker(DefaultWorker):
    def rollout(self):
        batch = super().rollout()
        batch.rewards[:] *= 2
        return batch


def test_the_names_are_those_of_garage_sampler():
    assert sorted(ours.__all__) == sorted(garage.sampler.__all__)
    for name in ours.__all__:
        if name in ("LocalSampler", "MultiprocessingSampler", "RaySampler"):
            assert issubclass(getattr(ours, name), garage.sampler.Sampler)
            assert getattr(ours, name).__module__.startswith("mpsampler.")
        else:
            assert getattr(ours, name) is getattr(garage.sampler, name)


def test_a_missing_garage_names_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "garage.sampler", None)
    monkeypatch.delitem(sys.modules, ours.__name__)
    with pytest.raises(ImportError, match="scripts/install-garage"):
        importlib.import_module(ours.__name__)


class SplittingFactory(WorkerFactory):
    def prepare_worker_messages(self, objs, preprocess=None):
        return list(objs)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_episode_length": None}, TypeError, "worker_factory or max_episode_length"),
        ({"max_episode_length": 0}, ValueError, "max_episode_length"),
        ({"n_workers": 0}, ValueError, "n_workers"),
        ({"is_tf_worker": True}, ValueError, "is_tf_worker"),
        ({"n_envs": 2}, TypeError, "worker_args"),
        ({"n_wrokers": 2}, TypeError, "n_wrokers"),
        ({"worker_args": {"n_envs": 2}}, TypeError, "DefaultWorker.*n_envs"),
        ({"worker_class": DoublingWorker, "worker_args": {"x": 1}}, TypeError, "Doubling.*'x'"),
        ({"worker_class": mps.VecWorker}, TypeError, "mpsampler's VecWorker"),
        ({"worker_factory": mps.WorkerFactory()}, TypeError, "garage WorkerFactory"),
        ({"worker_factory": SplittingFactory(max_episode_length=5)}, TypeError, "prepare_worker"),
        ({"envs": "CartPole-v1"}, TypeError, "garage Environment"),
        ({"envs": None}, TypeError, "needs an env"),
        ({"envs": [CountingEnv()]}, ValueError, "each of the 2 workers"),
        ({"envs": NewEnvUpdate(list)}, mps.WorkerError, "must return a garage Environment"),
        ({"agents": np.sin}, TypeError, "get_action"),
    ],
)
def test_bad_arguments_are_named(make_garage_sampler, arguments, error, message):
    with pytest.raises(error, match=message):
        make_garage_sampler(**{"agents": OffsetPolicy(), "envs": CountingEnv(), **arguments})


def test_a_factory_wins_over_other_arguments_with_a_warning(make_garage_sampler):
    factory = WorkerFactory(max_episode_length=9, n_workers=3, seed=0)
    with pytest.warns(UserWarning, match="overrides n_workers"):
        sampler = make_garage_sampler(
            OffsetPolicy(), CountingEnv(), worker_factory=factory, n_workers=1
        )
    assert len(sampler.obtain_exact_episodes(1, None).lengths) == 3


def test_envs_of_one_worker_cannot_be_one_object(make_garage_sampler):
    env = CountingEnv()
    with pytest.raises(mps.WorkerError, match="same env twice"):
        make_garage_sampler(OffsetPolicy(), NewEnvUpdate(lambda: env), worker_class=VecWorker)


def test_parameters_for_a_policy_that_takes_none_leave_the_sampler_usable(make_garage_sampler):
    env = CountingEnv()
    sampler = make_garage_sampler(UniformRandomPolicy(env.spec), env)
    with pytest.raises(TypeError, match="set_param_values"):
        sampler.obtain_samples(0, 10, {"offset": 1.0})
    check_episodes(sampler.obtain_samples(0, 10, OffsetPolicy()), 5)


@pytest.mark.parametrize("worker", [DefaultWorker, DoublingWorker])
def test_an_envs_error_reaches_the_caller(make_garage_sampler, worker):
    class Failing(CountingEnv):
        def step(self, action):
            raise RuntimeError("the simulator diverged")

    sampler = make_garage_sampler(
        OffsetPolicy(), Failing(), MultiprocessingSampler, worker_class=worker, start_method="fork"
    )
    with pytest.raises(mps.WorkerError, match="the simulator diverged"):
        sampler.obtain_samples(0, 10, None)
    assert sampler.obtain_exact_episodes(1, None, CountingEnv()).lengths.tolist() == [5, 5]


@pytest.mark.parametrize("worker", [DefaultWorker, DoublingWorker])
def test_a_dead_worker_is_rebuilt_with_its_task_and_parameters(
    make_garage_sampler, worker, tmp_path
):
    fuse = tmp_path / "fuse"

    class Dying(CountingEnv):
        def step(self, action):
            if fuse.exists():
                fuse.unlink()
                os._exit(1)
            return super().step(action)

    arguments = {"worker_class": worker, "n_workers": 1, "start_method": "fork"}
    sampler = make_garage_sampler(OffsetPolicy(), Dying(2), MultiprocessingSampler, **arguments)
    sampler.obtain_samples(0, 1, {"offset": 3.0}, SetTaskUpdate(CountingEnv, 7, None))
    fuse.touch()
    batch = sampler.obtain_exact_episodes(1, None)
    assert not fuse.exists()
    assert batch.observations[:, :2].tolist() == [[0, 7], [1, 7]]
    assert batch.actions.tolist() == [[3], [4]]


def test_forked_workers_take_an_env_that_cannot_be_pickled(make_garage_sampler):
    env = CountingEnv()
    env.lock = threading.Lock()
    sampler = make_garage_sampler(OffsetPolicy(), env, MultiprocessingSampler, start_method="fork")
    batch = sampler.obtain_exact_episodes(1, None)
    check_episodes(batch, 5)
    assert len(set(batch.last_observations[:, 2])) == 2


@pytest.mark.parametrize("worker", [DefaultWorker, DoublingWorker])
def test_the_default_seed_follows_set_seed_and_leaves_it_alone(worker):
    def drawn(seed, from_factory=False):
        set_seed(seed)
        arguments = {"max_episode_length": 5, "n_workers": 2, "worker_class": worker}
        if from_factory:
            factory = WorkerFactory(**arguments)
            sampler = LocalSampler.from_worker_factory(factory, OffsetPolicy(), CountingEnv())
        else:
            sampler = LocalSampler(OffsetPolicy(), CountingEnv(), **arguments)
        values = sampler.obtain_exact_episodes(2, None).last_observations[:, 2].tolist()
        sampler.shutdown_worker()
        assert get_seed() == seed
        assert np.random.random() == np.random.RandomState(seed).random()
        return values

    assert drawn(1) == drawn(1) == drawn(1, from_factory=True) != drawn(2)


def test_a_subclass_and_a_factory_subclass_are_not_bypassed(make_garage_sampler):
    class Factory(WorkerFactory):
        def __call__(self, worker_number):
            cls = [DefaultWorker, DoublingWorker][worker_number]
            return cls(seed=self._seed, max_episode_length=9, worker_number=worker_number)

    factory = Factory(max_episode_length=9, n_workers=2, seed=0)
    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(2), worker_factory=factory)
    assert sampler.obtain_exact_episodes(1, None).rewards.tolist() == [100, 201, 200, 402]


def test_a_worker_written_from_scratch_gets_its_updates_as_they_are(make_garage_sampler):
    class Rolling(Worker):
        def update_agent(self, agent_update):
            self.policy = OffsetPolicy(agent_update)

        def update_env(self, env_update):
            self.simulator = CountingEnv(int(env_update))

        def rollout(self):
            path = garage.rollout(self.simulator, self.policy)
            return EpisodeBatch.from_list(self.simulator.spec, [path])

    sampler = make_garage_sampler(10, "2", worker_class=Rolling)
    batch = sampler.obtain_exact_episodes(1, [None, 20], [None, "3"])
    assert batch.actions[:, 0].tolist() == [10, 11, 20, 21, 22]
    assert len(set(batch.observations[:, 2])) == 2


def test_a_worker_that_transforms_observations_is_given_no_raw_one(make_garage_sampler):
    class Negating(DefaultWorker):
        def step_episode(self):
            self._prev_obs = -abs(self._prev_obs)
            return super().step_episode()

    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(), worker_class=Negating)
    assert (sampler.obtain_samples(0, 10, None).last_observations <= 0).all()


@pytest.mark.parametrize("worker", [DefaultWorker, VecWorker, DoublingWorker])
def test_a_copy_has_the_latest_updates_and_new_episodes(make_garage_sampler, worker):
    class Increment(EnvUpdate):
        def __call__(self, old_env=None):
            old_env.set_task(old_env._task + 1)
            return old_env

    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(), worker_class=worker)
    updates = [None, SetTaskUpdate(CountingEnv, 5, None), Increment(), Increment()]
    batches = [sampler.obtain_exact_episodes(1, {"offset": 3.0}, update) for update in updates]
    sampler.shutdown_worker()
    copy = pickle.loads(cloudpickle.dumps(sampler))
    assert copy.total_env_steps == 40
    batch = copy.obtain_exact_episodes(1, None)
    copy.shutdown_worker()
    assert batch.actions[0, 0] == 3
    assert set(batch.observations[:, 1]) == {7}
    assert not {*batch.observations[:, 2]} & {x for b in batches for x in b.observations[:, 2]}


@pytest.mark.parametrize("worker", [DefaultWorker, DoublingWorker])
@pytest.mark.parametrize(
    "update", [SetTaskUpdate(CountingEnv, 1, None), NewEnvUpdate(CountingEnv), CountingEnv()]
)
def test_an_update_at_every_call_does_not_grow_the_snapshot(make_garage_sampler, worker, update):
    sampler = make_garage_sampler(OffsetPolicy(), CountingEnv(), worker_class=worker)
    sizes = []
    for _ in range(10):
        sampler.obtain_samples(0, 1, None, update)
        sizes.append(len(cloudpickle.dumps(sampler)))
    assert sizes[-1] < sizes[0] + 20


def make_stored_samplers():
    """What samplers_v1.pkl holds: each kind of worker and of update, and only garage's classes."""
    from garage.torch.algos.pearl import PEARLWorker

    env = PointEnv(max_episode_length=1)
    policy = FixedPolicy(env.spec, [np.zeros(2)] * 2)
    task = SetTaskUpdate(PointEnv, {"goal": np.array([3.0, 4.0])}, None)
    samplers = []
    for agent, envs, worker, args in [
        (policy, env, DefaultWorker, {}),
        (policy, NewEnvUpdate(PointEnv), VecWorker, {"n_envs": 1}),
        (None, NewEnvUpdate(PointEnv), PEARLWorker, {}),
    ]:
        sampler = LocalSampler(
            agent,
            envs,
            max_episode_length=1,
            seed=0,
            n_workers=1,
            worker_class=worker,
            worker_args=args,
        )
        for update in (task, EnvUpdate()) if agent else ():
            sampler.obtain_exact_episodes(1, None, update)
        samplers.append(sampler)
    return samplers


def test_stored_samplers_of_format_1_open():
    class Believing(FixedPolicy):
        def sample_from_belief(self):
            pass

    *stock, custom = pickle.loads(Path(__file__).with_name("samplers_v1.pkl").read_bytes())
    for sampler in stock:
        assert sampler.total_env_steps == 2
        assert sampler.obtain_exact_episodes(1, None).rewards.tolist() == [-5]
        sampler.shutdown_worker()
    batch = custom.obtain_exact_episodes(1, Believing(None, [np.zeros(2)] * 2))
    custom.shutdown_worker()
    assert batch.rewards.tolist() == pytest.approx([-np.sqrt(2)])


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="format version 2"):
        LocalSampler.__new__(LocalSampler).__setstate__({"format_version": 2})


class MovablePolicy(GaussianMLPPolicy):
    """Reports the index of the device that it was moved to, as a stand-in for a GPU's."""

    index = 0

    def to(self, device):
        self.index = device.index
        return self

    def get_actions(self, observations):
        actions, _ = super().get_actions(observations)
        return actions, {"device": np.full(len(actions), self.index)}


class OwnWorker(garage.sampler.DefaultWorker):
    pass


@pytest.mark.parametrize(
    "worker", [garage.sampler.DefaultWorker, garage.sampler.VecWorker, OwnWorker]
)
@pytest.mark.parametrize("explores", [False, True])
def test_local_policy_follows_the_device_that_is_set_later(
    make_garage_sampler, monkeypatch, worker, explores
):
    env = PointEnv()
    policy = MovablePolicy(env.spec)
    agent = AddGaussianNoise(env.spec, policy, 100) if explores else policy
    sampler = make_garage_sampler(agent, env, worker_class=worker, max_episode_length=3)
    for index, update in (1, agent.get_param_values()), (2, None), (2, agent):
        monkeypatch.setattr("garage.torch._functions._DEVICE", torch.device("cpu", index))
        assert set(sampler.obtain_samples(0, 6, update).agent_infos["device"]) == {index}
    assert policy.index == 0


@pytest.mark.parametrize("updates", [False, True], ids=["as-td3", "as-ddpg"])
@pytest.mark.parametrize("whole", [False, True], ids=["parameters", "policy"])
def test_exploration_noise_decays_as_in_garage(whole, updates):
    def sigmas(library):
        env = PointEnv(max_episode_length=10, never_done=True)
        policy = DeterministicMLPPolicy(env.spec, hidden_sizes=[4], output_w_init=torch.zero_)
        noisy = AddGaussianNoise(env.spec, policy, 100, max_sigma=0.05, min_sigma=0.0)
        sampler, found = library.LocalSampler(noisy, env, max_episode_length=10, n_workers=2), []
        for _ in range(6):
            batch = sampler.obtain_exact_episodes(1, noisy if whole else noisy.get_param_values())
            if updates:
                noisy.update(batch)
            found.append((noisy._sigma(), bool(batch.actions.any())))
        return found

    with torch.no_grad():
        assert sigmas(ours) == sigmas(garage.sampler)


class Custom(DefaultWorker):
    pass


@pytest.mark.parametrize("worker", [DefaultWorker, Custom])
@pytest.mark.parametrize("seed", [None, 42])
def test_a_generator_is_left_alone_if_its_env_seeds_it(make_garage_sampler, worker, seed):
    class Levels(PointEnv):
        def __init__(self):
            super().__init__(max_episode_length=1)
            self.levels = np.random.default_rng(seed)

        def reset(self):
            return np.float32([self.levels.random(), 0, 0]), super().reset()[1]

    def first_levels():
        policy = UniformRandomPolicy(Levels().spec)
        options = {"worker_class": worker, "max_episode_length": 1}
        sampler = make_garage_sampler(policy, NewEnvUpdate(Levels), **options)
        return sampler.obtain_exact_episodes(1, None).observations[:, 0].tolist()

    levels = first_levels()
    assert levels == first_levels() and len(set(levels)) == (2 if seed is None else 1)
    assert seed is None or levels[0] == np.float32(np.random.default_rng(seed).random())
