"""Wherever users keep a generator, its copies differ, unless a factory seeded it on purpose."""

import copy
import functools
import itertools
import pickle
import random
import threading
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import mpsampler as mps
from mpsampler.samplers.callers_policy import private_copy
from mpsampler.seeding.generators import seed_torch
from tests.doubles import CodedEnv, contents, zero_policy
from tests.envs.test_dict_envs import Together
from tests.failures.helpers import run_python


class Sensor:
    def __init__(self, seed=None):
        self.rng = np.random.default_rng(seed)


class Noisy(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (4,), np.float64)

    def __init__(self):
        self.action_space = gym.spaces.Discrete(2**40)
        self.goals = gym.spaces.Box(0, 1, (), np.float64)
        self.sensors = [Sensor()]
        self.by_name = {"wind": np.random.RandomState()}

    def reset(self, *, seed=None, options=None):
        inner = self.sensors[0].rng.random(), self.by_name["wind"].random()
        return np.array([*inner, self.goals.sample(), self.action_space.sample() / 2**40]), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize(
    "envs",
    [Noisy, Noisy(), lambda: SyncVectorEnv([lambda: gym.Wrapper(Noisy())] * 2)],
    ids=["factory", "instance", "vector"],
)
def test_generators_and_spaces_inside_an_env(make_local, envs):
    first, again = (
        make_local(zero_policy, envs, n_envs=2).obtain_exact_episodes(2).observations
        for _ in range(2)
    )
    assert len(np.unique(first)) == 16
    np.testing.assert_array_equal(first, again)


class SendsItsGenerator(Sensor):
    def set_param_values(self, params):
        self.rng = params["rng"]

    def get_actions(self, observations):
        return zero_policy(observations), {"drawn": self.rng.random(len(observations))}


def test_generator_inside_parameters(make_local):
    def draws(method, workers):
        sampler = make_local(SendsItsGenerator(), "CartPole-v1", n_workers=workers)
        return [method(sampler, vars(Sensor(0))).agent_infos["drawn"].tolist() for _ in range(2)]

    first, second = draws(lambda sampler, params: sampler.obtain_exact_episodes(2, params), 2)
    assert len(set(first + second)) == len(first + second)
    seeded = [draws(lambda s, params: s.obtain_episodes(4, params, seed=1), n) for n in (1, 2)]
    assert seeded[0] == seeded[1]


def test_call_reseeds_a_scripts_globals_but_not_its_arguments():
    script = """
import numpy as np, mpsampler as mps
from tests.doubles import *

RNG = np.random.default_rng(0)

class Task:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def draw(self):
        return RNG.random(), self.rng.random()

class Env(CodedEnv):
    def run(self, task):
        return task.draw()

results = []
for cls in mps.LocalSampler, mps.MultiprocessingSampler:
    with cls(zero_policy, Env, n_workers=2, seed=0) as sampler:
        results.append(sampler.call("run", Task()) + sampler.call("run", Task()))
from_global, from_argument = zip(*results[0])
assert len(set(from_global)) == 4 and results[0] == results[1]
assert set(from_argument) == {np.random.default_rng(5).random()}
"""
    run_python("-c", script)


RNG = np.random.default_rng(0)


class Calls(Sensor):
    def __call__(self):
        return self.rng.random()


class Slotted:
    __slots__ = ("rng",)

    def __init__(self, seed):
        self.rng = random.Random(seed)


class InClass:
    rng = np.random.RandomState(0)

    def __call__(self):
        return self.rng.rand()


def from_module():
    return RNG.random()


def in_closure(seed):
    rng = np.random.RandomState(seed)
    return lambda: rng.random()


def in_python_generator(seed):
    rng = np.random.default_rng(seed)
    return (rng.random() for _ in itertools.count()).__next__


def deep_down(seed):
    nest = [[[[[deque([np.random.PCG64(seed)])]]]]]
    return lambda: nest[0][0][0][0][0][0].random_raw() / 2**64


def far_along(seed):
    many = np.array([None] * 5000 + [np.random.default_rng(seed)])
    return lambda: many[-1].random()


def in_torch(seed):
    rng = torch.Generator() if seed is None else torch.Generator().manual_seed(seed)
    return lambda: float(torch.rand((), generator=rng, dtype=torch.float64))


#: Each makes a generator from a seed or None, and returns a function that draws from it.
OWN = {
    "callable": Calls,
    "method": lambda seed: np.random.default_rng(seed).random,
    "partial": lambda seed: functools.partial(random.Random.random, random.Random(seed)),
    "slot": lambda seed: functools.partial(lambda held: held.rng.random(), Slotted(seed)),
    "closure": in_closure,
    "python-generator": in_python_generator,
    "deep": deep_down,
    "far": far_along,
    "torch": in_torch,
    "space": lambda seed: gym.spaces.Box(0, 1, (), np.float64, seed).sample,
}
SHARED = {
    "class": InClass,
    "module": lambda: from_module,
    "modules-own": lambda: RNG.random,
    "copied": lambda original=Calls(0): copy.deepcopy(original),  # noqa: B008
    "copied-legacy": lambda original=Slotted(0): copy.deepcopy(original).rng.random,  # noqa: B008
    "spawned": lambda: RNG.spawn(1)[0].random,
}
PLACES = {**SHARED, **{name: functools.partial(make, None) for name, make in OWN.items()}}


class Draws(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (), np.float64)
    action_space = gym.spaces.Discrete(2**40)

    def __init__(self, make):
        self.draw = make()

    def reset(self, *, seed=None, options=None):
        return self.draw(), {}

    def step(self, action):
        return 0.0, 0.0, True, False, {}


class DrawingPolicy:
    def __init__(self, make):
        self.draw = make()

    def get_actions(self, observations):
        return zero_policy(observations), {"drawn": [self.draw() for _ in observations]}


def callers_states():
    return pickle.dumps((RNG, InClass.rng, Draws.action_space.np_random))


@pytest.mark.parametrize("place", PLACES)
def test_an_envs_generator_is_found_wherever_it_is_held(make_local, place):
    before = callers_states()
    factory = functools.partial(Draws, PLACES[place])
    first, again = (
        make_local(zero_policy, factory, n_envs=2).obtain_exact_episodes(4).observations
        for _ in range(2)
    )
    assert len(set(first)) == 8 and (first == again).all()
    assert callers_states() == before


@pytest.mark.parametrize("seed", [0, 2**127 + 5])
@pytest.mark.parametrize("place", OWN)
def test_a_generator_that_a_factory_seeds_is_left_alone(make_local, place, seed):
    make = functools.partial(OWN[place], seed % 2**32 if place in ("closure", "torch") else seed)
    sampler, alone = make_local(zero_policy, functools.partial(Draws, make)), make()
    expected = [float(alone()) for _ in range(4)]
    assert sampler.obtain_exact_episodes(2).observations.tolist() == expected[:2] * 2
    after_an_update = sampler.obtain_exact_episodes(1, env_update=mps.EnvUpdate())
    assert after_an_update.observations.tolist() == expected[2:3] * 2
    assert sampler.obtain_episodes(2, seed=1).observations.tolist() == expected[3:] * 2


@pytest.mark.parametrize("place", sorted(OWN.keys() - {"python-generator"}))
def test_copies_of_an_env_object_differ(make_local, place):
    sampler = make_local(zero_policy, Draws(functools.partial(OWN[place], 0)))
    assert len(set(sampler.obtain_exact_episodes(2).observations)) == 4


def test_generators_that_constructors_share_differ_between_workers():
    Path("goals.py").write_text("import random\nRNG = random.Random(0)\n")
    script = """
import gymnasium as gym, numpy as np, mpsampler as mps
import goals
from tests.doubles import CodedEnv, zero_policy

RNG = np.random.default_rng()

class Env(CodedEnv):
    def __init__(self):
        super().__init__()
        self.drawn = RNG.random(), goals.RNG.random()

gym.register("Env-v0", Env)
make, before, results = lambda: gym.make("Env-v0"), goals.RNG.getstate(), []
for cls in mps.LocalSampler, mps.MultiprocessingSampler:
    with cls(zero_policy, make, n_workers=2, n_envs=2, seed=0) as sampler:
        results.append(sampler.call("drawn"))
assert results[0] == results[1] and goals.RNG.getstate() == before
for start_method in "exec", "fork":
    with mps.MultiprocessingVectorEnv([make] * 4, n_workers=2, start_method=start_method) as envs:
        results.append(envs.get_attr("drawn"))
assert [len(np.unique(drawn)) for drawn in results] == [8] * 4, results
with mps.MultiprocessingVectorEnv([make] * 2, n_workers=1) as envs:
    assert envs.get_attr("drawn") == (Env().drawn, Env().drawn)
"""
    run_python("-c", script)


def test_a_fork_of_a_process_that_has_used_cuda_seeds_none_of_its_generators(monkeypatch):
    seeded = []
    inherited = type("OnGpu", (), {"manual_seed": lambda self, seed: seeded.append(seed)})()
    monkeypatch.setattr(torch.cuda, "default_generators", (inherited,))
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    with torch.random.fork_rng(devices=[]):
        for forked in False, True:
            monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda forked=forked: forked)
            seed_torch(0)
            assert len(seeded) == 1


@pytest.mark.parametrize("place", ["class", "module"])
def test_a_policys_generator_in_an_imported_module(make_local, make_processes, place):
    before = callers_states()
    local, remote = (
        make(DrawingPolicy(SHARED[place]), functools.partial(Draws, InClass)).obtain_samples(0, 6)
        for make in (make_local, make_processes)
    )
    assert len(set(local.agent_infos["drawn"])) == 6 and contents(local) == contents(remote)
    assert callers_states() == before


def test_a_generator_that_the_factory_seeded_keeps_that_seed(make_local):
    def factory(seed):
        env = Draws(lambda: np.random.default_rng(seed).random)
        env.given = seed
        return env

    sampler = make_local(zero_policy, factory)
    expected = [np.random.default_rng(seed).random() for seed in sampler.call("given")]
    assert sampler.obtain_exact_episodes(1).observations.tolist() == expected


def test_the_caller_may_change_numpys_kind_of_global_generator(make_local):
    sampler = make_local(lambda observations: np.random.randint(1000, size=1), CodedEnv)
    before, own = np.random.get_bit_generator(), np.random.PCG64(0)
    try:
        np.random.set_bit_generator(own)
        sampler.obtain_samples(0, 9)
        assert np.random.get_bit_generator() is own and own.state == np.random.PCG64(0).state
    finally:
        np.random.set_bit_generator(before)


def test_the_search_can_be_turned_off(make_local):
    policy, env = DrawingPolicy(lambda: Calls(0)), Draws(lambda: Calls(0))
    batch = make_local(policy, env, reseed_generators=False).obtain_exact_episodes(1)
    first = np.random.default_rng(0).random()
    assert batch.observations.tolist() == batch.agent_infos["drawn"].tolist() == [first] * 2


class SeedsItself:
    def seed(self, seed):
        self.seeded = seed

    def get_actions(self, observations):
        return zero_policy(observations), {"seed": np.full(len(observations), self.seeded)}


@pytest.mark.parametrize("search", [True, False])
def test_a_policy_can_seed_itself(make_local, search):
    def seeds(n_workers):
        sampler = make_local(SeedsItself(), CodedEnv, n_workers=n_workers, reseed_generators=search)
        batches = sampler.obtain_exact_episodes(1), sampler.obtain_episodes(4, seed=1)
        return [set(batch.agent_infos["seed"]) for batch in batches]

    (by_worker, by_episode), (_, alone) = seeds(2), seeds(1)
    assert (len(by_worker), len(by_episode)) == (2, 4) and by_episode == alone
    agents = mps.PolicyMap({"x": SeedsItself(), "y": SeedsItself()}, lambda a: "xy"[a == "b"])
    batch = make_local(agents, Together, reseed_generators=search).obtain_exact_episodes(1)
    assert len({seed for own in batch.values() for seed in own.agent_infos["seed"]}) == 4


def test_an_object_that_cannot_be_copied_keeps_the_callers_stream(make_local):
    policy = DrawingPolicy(lambda: Calls(0))
    policy.lock = threading.Lock()
    sampler = make_local(policy, CodedEnv, n_workers=1)
    drawn = np.concatenate([sampler.obtain_samples(0, 5).agent_infos["drawn"] for _ in range(2)])
    assert len(set(drawn)) == len(drawn) and policy.draw() == np.random.default_rng(0).random()


def test_the_private_copy_of_a_parents_policy_spares_the_callers_generators():
    class Policy(Calls):
        def seed(self, seed):
            np.random.seed(seed)

        def get_actions(self, observations):
            return self() + from_module(), {}

    policy, before = Policy(0), (callers_states(), pickle.dumps(np.random.get_state()))
    assert private_copy(policy, 1)() != private_copy(policy, 2)()
    assert (callers_states(), pickle.dumps(np.random.get_state())) == before
    assert policy() == np.random.default_rng(0).random()
