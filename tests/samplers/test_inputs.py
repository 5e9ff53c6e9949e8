"""Every way of giving envs, policies and updates, and the mistakes that callers make."""

import functools
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import mpsampler as mps
from tests.doubles import STEP, CodedEnv, CodedPolicy, check_coded, contents, zero_policy
from tests.failures.helpers import run_python


@pytest.mark.parametrize(
    "source",
    [
        "CartPole-v1",
        "CartPole",
        "gymnasium.envs:CartPole-v1",
        gym.spec("CartPole-v1"),
        gym.make("CartPole-v1"),
        lambda: gym.make("CartPole-v1"),
        mps.NewEnvUpdate(lambda: gym.make("CartPole-v1")),
        mps.ExistingEnvUpdate(gym.make("CartPole-v1")),
        ["CartPole-v1", [gym.make("CartPole-v1"), gym.spec("CartPole-v1")]],
    ],
    ids=range(9),
)
def test_all_env_sources_give_the_same_steps(make_local, source):
    def run(envs):
        sampler = make_local(zero_policy, envs, n_envs=2)
        assert sampler.env_spec.max_episode_length == 500
        return contents(sampler.obtain_exact_episodes(3))

    assert run(source) == run("CartPole-v1")


def test_factory_is_given_a_different_seed_for_each_env(make_local):
    def factory(seed):
        env = CodedEnv()
        env.given = seed
        return env

    seeds = [make_local(zero_policy, factory, n_envs=3).call("given") for _ in range(2)]
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 6
    assert make_local(zero_policy, functools.partial(factory, seed=42)).call("given") == [42, 42]


def test_env_may_keep_another_kind_of_generator(make_local):
    class Legacy(CodedEnv):
        def reset(self, **kwargs):
            self.draw = self.np_random.randint(10**9)
            self.t, self.length, self.tag = 0, 1, 0
            return self.observe(0), {}

    def factory():
        env = Legacy()
        env.np_random = np.random.RandomState(0)
        return env

    sampler = make_local(zero_policy, factory)
    sampler.obtain_exact_episodes(1)
    assert len(set(sampler.call("draw"))) == 2


def test_torch_outputs_that_are_not_plain_actions(make_local):
    weight = torch.ones(1, requires_grad=True)

    class Nested:
        def get_action(self, observation):
            return 0, {"inner": {"value": 2 * weight}}

    batch = make_local(Nested(), CodedEnv).obtain_samples(0, 1)
    assert batch.agent_infos["inner"][0]["value"].tolist() == [2]
    for result in (torch.zeros(1), torch.zeros(1)), torch.distributions.Normal(0, 1):
        with pytest.raises(mps.WorkerError, match="must return just the actions"):
            make_local(lambda obs, result=result: result, CodedEnv).obtain_samples(0, 1)


class NamesTask(gym.Wrapper):
    def __init__(self, env, task):
        super().__init__(env)
        self.name = f"task {task}"


def test_set_task_keeps_the_env_and_renews_the_wrapper(make_local):
    sampler = make_local(CodedPolicy(), "CartPole-v1", n_envs=2)
    for tasks in (1, 2), (3, 4):
        updates = [mps.SetTaskUpdate(CodedEnv, task, NamesTask) for task in tasks]
        batch = sampler.obtain_samples(0, 1, None, updates)
        assert batch.episode_infos_by_episode["task"].tolist() == list(np.repeat(tasks, 2))
        assert sampler.call("name") == [f"task {task}" for task in np.repeat(tasks, 2)]
    assert sampler.call("episode") == [1] * 4
    assert sampler.env_spec.action_space.n == 1000


def test_own_update_and_call_reach_every_env(make_processes):
    class Lengthen(mps.EnvUpdate):
        def __call__(self, old_env=None):
            old_env.shortest = old_env.longest = old_env.longest + 1
            return old_env

    sampler = make_processes(CodedPolicy(), CodedEnv, n_envs=2)
    sampler.obtain_samples(0, 1, None, Lengthen())
    batch = sampler.obtain_exact_episodes(2, None, [[Lengthen(), None], None])
    assert batch.lengths.tolist() == [11, 10, 10, 10]
    assert sampler.call("set_task", task="x") == [None] * 4
    assert sampler.call("task") == ["x"] * 4


def test_long_episodes_use_few_envs_in_turn(make_local):
    def factory():
        return gym.wrappers.TimeLimit(CodedEnv(100, 100), 100)

    sampler = make_local(CodedPolicy(), factory, n_envs=8)
    batches = [sampler.obtain_samples(0, 400, None) for _ in range(4)]
    assert [len(batch.rewards) for batch in batches] == [400] * 4
    assert sampler.call("steps_taken") == [100] * 16


class OneAtATime:
    """Recurrent, and sees one observation at a time."""

    def reset(self):
        self.count = 0

    def get_action(self, observation):
        self.count += 1
        return 7, {"count": self.count - 1}


class ByRow:
    def reset(self, do_resets):
        self.counts = np.where(do_resets, 0, getattr(self, "counts", -99))

    def observe(self, actions, rewards):
        self.counts += 1

    def get_actions(self, observations):
        return np.full(len(observations), 7), {"count": self.counts}


@pytest.mark.parametrize("policy", [OneAtATime(), ByRow()], ids=["get_action", "get_actions"])
def test_policy_state_follows_its_env(make_local, layout, policy):
    sampler = make_local(policy, CodedEnv, **layout)
    for n in 3, 100, 11:
        batch = sampler.obtain_samples(0, n, None)
        check_coded(batch)
        assert (batch.agent_infos["count"] == batch.observations[:, STEP]).all()


def test_idle_rows_are_left_out_only_for_a_stateless_policy(make_local):
    class Counts(CodedPolicy):
        def get_actions(self, observations):
            actions, infos = super().get_actions(observations)
            assert observations[:, 4].min() >= 1  # idle rows still hold a real observation
            return actions, {**infos, "rows": np.full(len(actions), len(actions))}

    policy = Counts()
    for policy.stateless, fewest in (False, 4), (True, 1):
        batch = make_local(policy, lambda: CodedEnv(1, 50), n_envs=4).obtain_exact_episodes(4)
        check_coded(batch)
        assert batch.agent_infos["rows"].min() == fewest


def test_torch_module_takes_state_dicts_and_float64_observations(make_processes):
    module = torch.nn.Linear(3, 1)
    space = gym.spaces.Box(-9, 9, (3,), np.float64)

    def factory():
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), np.float64, space)

    sampler = make_processes(module, factory, n_workers=1, n_envs=2, max_episode_length=5)
    for convert in lambda x: x, torch.Tensor.numpy:
        torch.nn.init.normal_(module.weight)
        params = {key: convert(value) for key, value in module.state_dict().items()}
        batch = sampler.obtain_samples(0, 20, params)
        expected = module(torch.tensor(batch.observations, dtype=torch.float32)).detach()
        np.testing.assert_allclose(batch.actions, expected, rtol=1e-5, atol=1e-6)


def test_torch_draws_repeat_across_samplers_and_spare_the_callers(make_local, make_processes):
    def policy(observations):
        return torch.randint(1000, (len(observations),))

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    local, remote = (
        make(policy, CodedEnv).obtain_exact_episodes(3) for make in (make_local, make_processes)
    )
    assert contents(local) == contents(remote)
    assert local.split()[0].actions[0] != local.split()[3].actions[0]
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


def test_agent_may_come_later_and_is_a_snapshot(make_local):
    sampler, policy = make_local(None, CodedEnv), CodedPolicy(1)
    with pytest.raises(ValueError, match="no agent"):
        sampler.obtain_samples(0.5, 10, None)
    sampler.obtain_samples(0.5, 1e1, policy)
    policy.value = 2
    assert set(sampler.obtain_samples(num_samples=10).agent_infos["value"]) == {1}


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"n_workers": 0}, ValueError, "n_workers must be at least 1"),
        ({"n_workers": True}, TypeError, "n_workers must be a whole number"),
        ({"n_envs": 1.5}, ValueError, "n_envs must be a whole number"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"max_episode_length": 0}, ValueError, "max_episode_length"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"on_error": "ignore"}, ValueError, "'raise' or 'restart'"),
        ({"quota": "fair"}, ValueError, "'fixed' or 'balanced'"),
        ({"start_method": "spawn"}, ValueError, "'exec' or 'fork'"),
        ({"step_timeout": float("nan")}, ValueError, "step_timeout must be positive"),
        ({"step_timeout": 1}, ValueError, "LocalSampler cannot stop"),
        ({"worker_class": dict}, TypeError, "lacks update_agent"),
        ({"worker_class": mps.DefaultWorker, "n_envs": 2}, TypeError, "DefaultWorker.*n_envs"),
        ({"worker_factory": mps.WorkerFactory()}, TypeError, "to the WorkerFactory"),
        ({"envs": "CartPool-v1"}, ValueError, "Unknown env id 'CartPool-v1'.*CartPole"),
        ({"envs": (CodedEnv, CodedEnv)}, TypeError, "Use a list"),
        ({"envs": [CodedEnv]}, ValueError, "each of the 2 workers, but has 1"),
        ({"envs": [CodedEnv, None]}, TypeError, "Every worker needs an env"),
        ({"envs": [[CodedEnv]] * 2, "n_envs": 2}, ValueError, "each of its 2 envs"),
        ({"envs": lambda: None}, mps.WorkerError, "returned None, not an env"),
        ({"envs": lambda e=CodedEnv(): e, "n_envs": 2}, mps.WorkerError, "same env twice"),  # noqa: B008
        ({"agents": CodedPolicy}, TypeError, "An agent must be"),
        ({"agents": {"value": 1}}, TypeError, "only parameters"),
    ],
)
def test_bad_argument_is_named(make_local, kwargs, error, message):
    with pytest.raises(error, match=message):
        make_local(**{"agents": CodedPolicy(), "envs": CodedEnv, **kwargs})


def test_bad_call_is_refused_and_loses_nothing(make_processes):
    sampler = make_processes(
        zero_policy,
        lambda: CodedEnv(99, 99),
        worker_class=mps.FragmentWorker,
        max_batch_bytes=10**6,
    )
    sampler.obtain_samples(0, 10, None)
    for args, error, message in [
        ((0, 0), ValueError, "at least 1"),
        ((0, -3), ValueError, "at least 1"),
        ((0, 2.5), ValueError, "whole number"),
        ((0, float("inf")), ValueError, "whole number"),
        ((0, "9"), TypeError, "whole number"),
        ((100,), TypeError, "needs num_samples"),
        ((0, 9, [None]), ValueError, "each of the 2 workers"),
        ((0, 9, {"value": 1}), TypeError, "neither set_param_values"),
        ((0, 9, "text"), TypeError, "An agent must be"),
        ((0, 9, None, "Nope-v0"), ValueError, "Unknown env id"),
        ((0, 10**15, CodedPolicy()), ValueError, "more than max_batch_bytes"),
    ]:
        with pytest.raises(error, match=message):
            sampler.obtain_samples(*args)
    with pytest.raises(ValueError, match="would corrupt"):
        sampler.call("reset")
    assert sampler.obtain_samples(0, 10, None).start_steps.tolist() == [5, 5]
    assert sampler.agent_version == 0
    sampler.close()
    sampler.shutdown_worker()
    for use in (
        lambda: sampler.obtain_samples(0, 9),
        lambda: sampler.call("t"),
        lambda: sampler.submit(9),
    ):
        with pytest.raises(mps.SamplerError, match="closed"):
            use()


def test_unpicklable_part_is_named(make_processes, make_local):
    env, policy = CodedEnv(), CodedPolicy()
    env.sim = {"guard": threading.Lock()}
    policy.rng, policy.lock = np.random.default_rng(0), threading.Lock()
    with pytest.raises(TypeError, match=r"sim\['guard'\], a lock,.*factory.*\"fork\""):
        make_processes(CodedPolicy(), env)
    with pytest.raises(TypeError, match=r"CodedPolicy.lock, a lock"):
        make_local(policy, CodedEnv)  # two workers would share the one object
    check_coded(make_local(policy, env, n_workers=1).obtain_samples(0, 9))


def test_set_task_knows_a_scripts_class_in_a_later_run():
    script = """
import pathlib, pickle, mpsampler as mps
from tests.doubles import *

class Env(CodedEnv):
    pass

saved = pathlib.Path("sampler.pkl")
if saved.exists():
    with pickle.loads(saved.read_bytes()) as sampler:
        sampler.obtain_samples(0, 1, None, mps.SetTaskUpdate(Env, 3))
        print(sampler.call("task"), sampler.call("longest"))
else:
    with mps.LocalSampler(zero_policy, lambda: Env(longest=4), n_workers=1) as sampler:
        saved.write_bytes(pickle.dumps(sampler))
"""
    assert [run_python("-c", script).stdout for _ in range(2)] == ["", "[3] [4]\n"]


def test_refused_request_takes_its_env_update_back(make_local):
    sampler = make_local(zero_policy, CodedEnv, max_batch_bytes=10**6)
    sampler.call("set_task", 1)
    with pytest.raises(ValueError, match="max_batch_bytes"):
        sampler.obtain_samples(0, 10**8, None, "Pendulum-v1")
    assert sampler.call("task") == [1, 1]
    assert sampler.env_spec.observation_space.shape == (5,)


def test_what_call_returns_is_not_changed_by_later_calls(make_local):
    class Logs(CodedEnv):
        def set_task(self, task):
            vars(self).setdefault("tasks", []).append(task)
            return self.tasks

    sampler = make_local(zero_policy, Logs, n_workers=1)
    assert [sampler.call("set_task", task) for task in (1, 2)] == [[[1]], [[1, 2]]]
