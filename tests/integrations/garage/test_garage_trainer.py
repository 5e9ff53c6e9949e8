"""garage's own Trainer and algorithms on these samplers."""

import json

import numpy as np
import pytest
import torch
from garage import Trainer, obtain_evaluation_episodes
from garage.envs import GymEnv, MultiEnvWrapper, PointEnv, normalize
from garage.envs.multi_env_wrapper import round_robin_strategy
from garage.experiment import SnapshotConfig
from garage.experiment.deterministic import set_seed
from garage.experiment.task_sampler import SetTaskSampler
from garage.np.exploration_policies import AddGaussianNoise, EpsilonGreedyPolicy
from garage.np.policies import Policy, UniformRandomPolicy
from garage.replay_buffer import PathBuffer
from garage.torch import algos, policies, set_gpu_mode
from garage.torch.algos.pearl import PEARLWorker
from garage.torch.optimizers import OptimizerWrapper
from garage.torch.q_functions import ContinuousMLPQFunction, DiscreteMLPQFunction
from garage.torch.value_functions import GaussianMLPValueFunction
from gym.envs.classic_control import PendulumEnv

from mpsampler.integrations.garage import FragmentWorker, MultiprocessingSampler, VecWorker

LENGTH = 20
SMALL = {"hidden_sizes": (32,)}


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    set_gpu_mode(False)
    set_seed(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make_sampler(make_garage_sampler):
    def make(agents, envs, **arguments):
        arguments = {"max_episode_length": LENGTH, "seed": None, **arguments}
        return make_garage_sampler(
            agents, envs, MultiprocessingSampler, start_method="fork", **arguments
        )

    return make


@pytest.fixture
def train(tmp_path):
    """Trains, and checks that the sampler fed the algorithm and that ``learner`` changed."""

    def run(algo, env, learner, n_epochs, batch_size):
        before = weights(learner)
        trainer = make_trainer(tmp_path)
        trainer.setup(algo, env)
        trainer.train(n_epochs, batch_size)
        assert trainer.total_env_steps == algo._sampler.total_env_steps >= n_epochs * batch_size
        assert weights(learner).isfinite().all()
        assert not torch.equal(weights(learner), before)
        return trainer

    return run


def make_trainer(folder):
    return Trainer(SnapshotConfig(str(folder), "last", 1))


def weights(module):
    return torch.cat([value.detach().flatten() for value in module.parameters()])


def point_env(**arguments):
    return normalize(PointEnv(max_episode_length=LENGTH, **arguments))


def evaluate(policy, env):
    """The return of the policy's mean actions, by garage's own loop."""
    return obtain_evaluation_episodes(policy, env, LENGTH, num_eps=1).rewards.sum()


def q_functions(env):
    return {name: ContinuousMLPQFunction(env.spec, **SMALL) for name in ("qf1", "qf2")}


def check_point_transitions(observations, actions, next_observations):
    """``point_env`` moves by a tenth of each clipped action."""
    moved = next_observations[:, :2] - observations[:, :2]
    np.testing.assert_allclose(moved, 0.1 * actions.clip(-1, 1), atol=1e-5)


def make_ppo(env, make_sampler):
    policy = policies.GaussianMLPPolicy(env.spec, **SMALL)
    value = GaussianMLPValueFunction(env.spec, **SMALL)
    optimizers = {
        name: OptimizerWrapper((torch.optim.Adam, {"lr": 0.01}), module, 4)
        for name, module in [("policy_optimizer", policy), ("vf_optimizer", value)]
    }
    sampler = make_sampler(policy, env, worker_class=VecWorker)
    return algos.PPO(env.spec, policy, value, sampler, discount=0.8, **optimizers)


def test_ppo_improves_its_return(make_sampler, train):
    env = point_env()
    algo = make_ppo(env, make_sampler)
    assert evaluate(algo.policy, env) < -20
    train(algo, env, algo.policy, 12, 640)
    assert evaluate(algo.policy, env) > -12


def test_sac_improves_its_return(make_sampler, train):
    env = point_env()
    policy = policies.TanhGaussianMLPPolicy(env.spec, **SMALL)
    algo = algos.SAC(
        env.spec,
        policy,
        **q_functions(env),
        replay_buffer=PathBuffer(10_000),
        sampler=make_sampler(policy, env, worker_class=FragmentWorker),
        gradient_steps_per_itr=40,
        min_buffer_size=640,
        discount=0.9,
        fixed_alpha=0.01,
        target_update_tau=0.1,
        policy_lr=0.01,
        qf_lr=0.01,
        num_evaluation_episodes=1,
    )
    assert evaluate(policy, env) < -20
    train(algo, env, policy, 8, 320)
    assert evaluate(policy, env) > -12
    stored = algo.replay_buffer.sample_transitions(1000)
    check_point_transitions(stored["observation"], stored["action"], stored["next_observation"])


def test_trpo_runs(make_sampler, train):
    env = point_env()
    policy = policies.GaussianMLPPolicy(env.spec, **SMALL)
    value = GaussianMLPValueFunction(env.spec, **SMALL)
    train(algos.TRPO(env.spec, policy, value, make_sampler(policy, env)), env, policy, 2, 100)


def test_td3_runs_and_changes_its_agents_class_on_the_way(make_sampler, train):
    env = point_env()
    policy = policies.DeterministicMLPPolicy(env.spec, **SMALL)
    noisy, buffer = AddGaussianNoise(env.spec, policy, total_timesteps=500), PathBuffer(1000)
    algo = algos.TD3(
        env.spec,
        policy,
        **q_functions(env),
        replay_buffer=buffer,
        sampler=make_sampler(noisy, env, worker_class=FragmentWorker),
        grad_steps_per_env_step=4,
        exploration_policy=noisy,
        uniform_random_policy=UniformRandomPolicy(env.spec),
        start_steps=2,
        update_after=0,
        min_buffer_size=64,
        steps_per_epoch=2,
        num_evaluation_episodes=1,
    )
    train(algo, env, policy, 2, 64)
    stored = buffer.sample_transitions(500)
    check_point_transitions(stored["observations"], stored["actions"], stored["next_observations"])


def test_dqn_runs(make_sampler, train):
    env = GymEnv("CartPole-v1")
    qf = DiscreteMLPQFunction(env.spec, **SMALL)
    policy = policies.DiscreteQFArgmaxPolicy(qf, env.spec)
    greedy = EpsilonGreedyPolicy(env.spec, policy, total_timesteps=10_000)
    sampler = make_sampler(greedy, env, worker_class=FragmentWorker, max_episode_length=500)
    algo = algos.DQN(
        env.spec,
        policy,
        qf,
        PathBuffer(1000),
        sampler,
        greedy,
        steps_per_epoch=2,
        n_train_steps=3,
        min_buffer_size=320,
        num_eval_episodes=1,
    )
    train(algo, env, qf, 2, 64)
    stored = algo.replay_buffer.sample_transitions(2000)
    position, _, angle, _ = np.abs(stored["next_observations"].T)
    fallen = (position > 2.4) | (angle > np.radians(12))
    assert fallen.any()
    assert (stored["terminals"][:, 0] == fallen).all()


def test_mtsac_runs_on_every_task(make_sampler, train):
    # Not PointEnv: MTSAC's own evaluation cannot concatenate the dict among its infos.
    envs = [normalize(GymEnv(PendulumEnv(g=g), max_episode_length=LENGTH)) for g in (5, 10)]
    env = MultiEnvWrapper(envs, round_robin_strategy)
    policy = policies.TanhGaussianMLPPolicy(env.spec, **SMALL)
    algo = algos.MTSAC(
        policy,
        **q_functions(env),
        replay_buffer=PathBuffer(1000),
        env_spec=env.spec,
        sampler=make_sampler(policy, env),
        num_tasks=2,
        eval_env=[env],
        gradient_steps_per_itr=3,
        min_buffer_size=80,
        num_evaluation_episodes=2,
    )
    train(algo, env, policy, 2, 80)
    one_hots = algo.replay_buffer.sample_transitions(200)["observation"][:, -2:]
    assert set(map(tuple, one_hots)) == {(0, 1), (1, 0)}


def test_maml_runs(make_sampler, train):
    env = point_env()
    policy = policies.GaussianMLPPolicy(env.spec, **SMALL)
    algo = algos.MAMLPPO(
        env,
        policy,
        GaussianMLPValueFunction(env.spec, **SMALL),
        make_sampler(policy, env),
        SetTaskSampler(PointEnv, wrapper=lambda env, _: normalize(env)),
        inner_lr=0.1,
        meta_batch_size=2,
    )
    train(algo, env, policy, 2, 40)


def test_pearl_runs_with_its_own_worker(make_sampler, train):
    class ShortPointEnv(PointEnv):
        def __init__(self):
            super().__init__(max_episode_length=LENGTH)

    task_sampler = SetTaskSampler(ShortPointEnv, wrapper=lambda env, _: normalize(env))
    tasks = task_sampler.sample(2)
    env, latent = tasks[0](), 2
    spec = algos.PEARL.augment_env_spec(env, latent)
    policy = policies.TanhGaussianMLPPolicy(spec, **SMALL)
    algo = algos.PEARL(
        tasks,
        policy,
        ContinuousMLPQFunction(spec, **SMALL),
        ContinuousMLPQFunction(algos.PEARL.get_env_spec(env, latent, "vf"), **SMALL),
        make_sampler(None, env, worker_class=PEARLWorker),
        num_train_tasks=2,
        num_test_tasks=1,
        latent_dim=latent,
        encoder_hidden_sizes=(16,),
        test_env_sampler=task_sampler,
        meta_batch_size=2,
        num_steps_per_epoch=2,
        num_initial_steps=40,
        num_tasks_sample=1,
        num_steps_prior=40,
        num_extra_rl_steps_posterior=40,
        batch_size=16,
        embedding_batch_size=8,
        embedding_mini_batch_size=8,
    )
    train(algo, env, policy, 2, 40)
    for index, task in enumerate(tasks):
        stored = algo._replay_buffers[index].sample_transitions(500)
        after = stored["next_observations"]
        check_point_transitions(stored["observations"], stored["actions"], after)
        distances = np.linalg.norm(after[:, :2] - task._task["goal"], axis=1)
        np.testing.assert_allclose(stored["rewards"][:, 0], -distances, atol=1e-5)


def test_bc_learns_from_an_expert_in_the_workers(make_sampler, train):
    class Expert(Policy):
        def get_action(self, observation):
            return np.ones(2), {}

        def get_actions(self, observations):
            raise NotImplementedError

        def get_param_values(self):
            return {}

        def set_param_values(self, params):
            assert params == {}

    env, expert = point_env(), Expert()
    learner = policies.DeterministicMLPPolicy(env.spec, **SMALL)
    sampler = make_sampler(expert, env)
    algo = algos.BC(
        env.spec,
        learner,
        batch_size=100,
        source=expert,
        sampler=sampler,
        policy_lr=0.03,
        loss="mse",
        minibatches_per_epoch=50,
    )
    train(algo, env, learner, 1, 200)
    np.testing.assert_allclose(learner.get_action(env.reset()[0])[0], 1, atol=0.3)


def test_a_snapshot_restores_and_resumes(make_sampler, train, tmp_path):
    env = point_env(never_done=True)
    algo = make_ppo(env, make_sampler)
    train(algo, env, algo.policy, 2, 320)
    trainer = make_trainer(tmp_path)
    trainer.restore(str(tmp_path))
    restored = trainer._algo
    assert type(restored._sampler) is MultiprocessingSampler
    assert torch.equal(weights(restored.policy), weights(algo.policy))
    trainer.resume(n_epochs=4)
    assert trainer.total_env_steps == restored._sampler.total_env_steps == 4 * 320
    assert not torch.equal(weights(restored.policy), weights(algo.policy))


def test_experiment_json_stays_small(make_sampler, train, tmp_path):
    env = point_env()
    algo = make_ppo(env, make_sampler)
    train(algo, env, algo.policy, 1, 320)
    text = (tmp_path / "experiment.json").read_text()
    assert len(json.dumps(json.loads(text)["_sampler"])) < 500
    assert len(text) < 1_000_000
