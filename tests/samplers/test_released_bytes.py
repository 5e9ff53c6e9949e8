"""A seeded sampler returns the same bytes as the first release did.

released_bytes.json holds a digest of each batch that commit 1b3594c returned. Never record it
again from newer code. To add a case, run this in tests/samplers, with that commit on PYTHONPATH:

    python -c "import test_released_bytes as t; t.record()"

The envs and policies use only whole numbers and binary fractions, so no CPU rounds differently.
"""

import hashlib
import json
import os
import pickle
import random
import signal
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo.utils.conversions import parallel_to_aec

import mpsampler as mps

RECORDED = Path(__file__).with_name("released_bytes.json")
FIELDS = [
    "observations",
    "actions",
    "rewards",
    "terminations",
    "truncations",
    "step_types",
    "env_infos",
    "agent_infos",
    "lengths",
    "last_observations",
    "episode_infos_by_episode",
    "episode_ids",
    "start_steps",
    "worker_ids",
    "env_ids",
    "policy_versions",
    "agent_ids",
    "initial_states",
]


class Walk(gym.Env):
    """Each observation depends on the env's generator, its task and all the actions so far."""

    def __init__(self, longest=9, width=3):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.action_space = spaces.Discrete(7)
        self.longest, self.width, self.task = longest, width, 0

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.sum, self.length = 0, self.task, self.np_random.integers(self.longest) + 1
        return self.observe(), {"length": int(self.length)}

    def step(self, action):
        self.t += 1
        self.sum += int(np.sum(action))
        done, even = self.t == self.length, self.sum % 2 == 0
        return self.observe(), self.sum / 4, done and even, done and not even, self.info()

    def observe(self):
        return np.resize(np.float32([self.sum, self.t, self.noise()]), self.width)

    def noise(self):
        return self.np_random.integers(1000)

    def info(self):
        return {}


class Noisy(Walk):
    """Draws from every kind of generator that an env may hold."""

    def __init__(self):
        super().__init__()
        self.rng, self.parts = np.random.default_rng(1), {"old": [np.random.RandomState(2)]}
        self.python = random.Random(3)

    def info(self):
        return {
            "own": self.rng.integers(1000),
            "old": self.parts["old"][0].randint(1000),
            "python": self.python.randrange(1000),
            "global": np.random.randint(1000) + random.randrange(1000),
            "space": self.action_space.sample(),
        }


class Informative(Walk):
    def info(self):
        info = {"t": self.t, "name": f"s{self.sum}", "pair": np.int16([self.t, self.sum])}
        info["mixed"] = self.t if self.sum % 2 else self.t / 2
        if self.sum % 3 == 0:
            info["rare"] = {"list": [0] * self.t, "none": None}
        return info


class Counted(Walk):
    def info(self):
        return {"t": self.t, **({"rare": self.sum / 2} if self.sum % 3 == 0 else {})}


class Nested(Walk):
    def __init__(self):
        super().__init__()
        pair = spaces.Tuple([spaces.Discrete(99), spaces.MultiBinary(2)])
        parts = {"x": self.observation_space, "pair": pair, "text": spaces.Text(9)}
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Dict(a=spaces.Discrete(7), b=spaces.Box(-9, 9, (2,)))

    def step(self, action):
        return super().step(action["a"] + 2 * action["b"].sum())

    def observe(self):
        return {"x": super().observe(), "pair": (self.t, [self.t % 2, 1]), "text": str(self.sum)}


class FailsOnCue(Walk):
    def __init__(self, cue):
        super().__init__()
        self.cue = cue

    def step(self, action):
        if self.t == 2 and self.cue.exists():
            self.cue.unlink()
            raise RuntimeError("on cue")
        return super().step(action)


class Game(pettingzoo.ParallelEnv):
    metadata, render_mode = {"is_parallelizable": True}, None
    possible_agents = ("a", "b", "c")

    def __init__(self, deaths=True):
        self.deaths, self.space = deaths, spaces.Discrete(7)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def action_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.sum, self.length = 0, 0, self.rng.integers(2, 7)
        self.agents = list(self.possible_agents)
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        self.sum += int(sum(actions.values()))
        dead = {agent: self.deaths and self.rng.integers(5) == 0 for agent in actions}
        over = dict.fromkeys(actions, self.t == self.length)
        self.agents = [agent for agent in actions if not (dead[agent] or over[agent])]
        rewards = {agent: action / 2 for agent, action in actions.items()}
        return self.observe(actions), rewards, dead, over, {a: {"t": self.t} for a in actions}

    def observe(self, agents):
        return {a: np.float32([self.sum, self.t, self.rng.integers(1000)]) for a in agents}


def game_in_turns():
    return parallel_to_aec(Game(deaths=False))


def vector(mode):
    return SyncVectorEnv([Counted] * 3, autoreset_mode=mode)


def seeded_walk(seed):
    env = Walk()
    env.set_task(seed % 1000)
    return env


class Policy:
    def __init__(self, shift=0):
        self.shift, self.rng = shift, np.random.default_rng(0)

    def set_param_values(self, params):
        self.shift = int(params["shift"][0])

    def choose(self, observations):
        seen = observations.reshape(len(observations), -1)[:, -1].astype(np.int64)
        return (seen + self.shift + self.rng.integers(7, size=len(seen))) % 7

    def get_actions(self, observations):
        actions = self.choose(observations)
        return actions, {"half": actions / 2, "rows": np.full(len(actions), len(actions))}


class NestedPolicy(Policy):
    def get_actions(self, observations):
        actions = self.choose(observations["x"])
        return {"a": actions, "b": np.float32([actions / 2, -actions]).T}, {}


class Recurrent(Policy):
    state = np.zeros(0, np.int64)

    def reset(self, do_resets):
        if len(self.state) != len(do_resets):
            self.state = np.zeros(len(do_resets), np.int64)
        self.state = np.where(do_resets, 0, self.state)

    def observe(self, actions, rewards):
        self.state = self.state + actions + (4 * rewards).astype(np.int64)

    def get_row_states(self):
        return {"state": self.state}

    def set_row_states(self, states):
        self.state = states["state"]

    def get_actions(self, observations):
        return (self.choose(observations) + self.state) % 7, {"state": self.state}


class Stateless(Policy):
    stateless = True


class OneAtATime:
    def __init__(self):
        self.shift, self.count, self.rng = 0, 0, random.Random(0)

    set_param_values = Policy.set_param_values

    def reset(self):
        self.count = 0

    def get_action(self, observation):
        self.count += 1
        return (self.rng.randrange(7) + self.count + self.shift) % 7, {"count": self.count}


class FromGlobals(Policy):
    def choose(self, observations):
        return (np.random.randint(7, size=len(observations)) + random.randrange(7)) % 7


def anywhere(observations):
    return np.random.randint(4, size=len(observations))


class HandWritten:
    def __init__(self, *, seed, max_episode_length, worker_number):
        self.bonus = seed % 16

    def update_agent(self, update):
        if isinstance(update, dict):
            self.agent.set_param_values(update)
        else:
            self.agent = update

    def update_env(self, env):
        self.env = env

    def rollout(self):
        path = {"observations": [self.env.reset()[0]], "actions": [], "rewards": [], "dones": []}
        while not any(path["dones"]):
            action = self.agent.get_actions(path["observations"][-1][None])[0][0]
            observation, reward, terminated, truncated, _ = self.env.step(action)
            step = observation, action, reward + self.bonus, terminated or truncated
            for values, value in zip(path.values(), step, strict=True):
                values.append(value)
        spec = mps.EnvSpec(self.env.observation_space, self.env.action_space)
        return mps.EpisodeBatch.from_list(spec, [path])

    def shutdown(self):
        pass


class Annotating:
    def collect_episode(self):
        batch = super().collect_episode()
        batch.agent_infos["place"] = np.arange(len(batch.rewards))
        return batch


class AnnotatingDefault(Annotating, mps.DefaultWorker):
    pass


class AnnotatingFragment(Annotating, mps.FragmentWorker):
    pass


class StepwiseVec(mps.VecWorker):
    def step_episode(self):
        return super().step_episode()


def parameters(shift):
    return {"shift": np.array([shift])}


def samples(sampler):
    for count in 30, 1, 1, 1, 17, 17, 200:
        yield sampler.obtain_samples(0, count)


def every_call(sampler):
    yield sampler.obtain_samples(0, 25)
    yield sampler.obtain_samples(0, 25, parameters(1))
    yield sampler.obtain_exact_episodes(2)
    yield sampler.obtain_samples(0, 5, parameters(2))
    yield sampler.obtain_episodes(7, seed=3)
    yield sampler.obtain_samples(0, 20)
    yield sampler.obtain_episodes(3, parameters(3))
    yield sampler.obtain_episodes(2, seed=3, first=5)
    yield sampler.obtain_exact_episodes(4)
    yield sampler.submit(20, parameters(4)).result()


def small_calls(sampler):
    for shift in range(12):
        yield sampler.obtain_samples(0, 6, parameters(shift))


def updates(sampler):
    yield sampler.obtain_samples(0, 20)
    yield sampler.obtain_samples(0, 20, [parameters(1), None])
    yield sampler.obtain_samples(0, 20, Policy(2))
    yield sampler.obtain_samples(0, 20, [Recurrent(), Policy(3)])
    yield sampler.obtain_samples(0, 20, None, mps.SetTaskUpdate(Walk, 50))
    yield sampler.obtain_samples(0, 20, None, [None, partial(Walk, 4)])
    yield sampler.obtain_samples(0, 20, parameters(4), Noisy())
    yield sampler.obtain_exact_episodes(2, None, mps.NewEnvUpdate(seeded_walk))
    yield sampler.obtain_samples(0, 20, None, mps.EnvUpdate())


def copies(sampler):
    yield sampler.obtain_samples(0, 20, parameters(1), mps.SetTaskUpdate(Walk, 50))
    for _ in range(2):
        with pickle.loads(pickle.dumps(sampler)) as copy:
            yield copy.obtain_samples(0, 20)
            yield copy.obtain_episodes(3)
        yield sampler.obtain_samples(0, 20)


def filtered(sampler):
    for count in 40, 6, 6, 100:
        yield sampler.obtain_samples(0, count)
        yield sampler.observation_filter
    yield sampler.obtain_episodes(3, seed=1)


def games(sampler):
    yield sampler.obtain_samples(0, 15)
    yield sampler.obtain_samples(0, 3, {"x": parameters(1)})
    yield sampler.obtain_exact_episodes(2)
    yield sampler.obtain_episodes(5, seed=3)
    yield sampler.obtain_samples(0, 15, two_policies(Policy))


def after_an_error(sampler):
    with tempfile.TemporaryDirectory() as folder:
        cue = Path(folder, "cue")
        yield sampler.obtain_samples(0, 20, parameters(1), partial(FailsOnCue, cue))
        cue.touch()
        yield sampler.obtain_samples(0, 100)
        assert sampler.restarts == 1
        yield sampler.obtain_samples(0, 20)


def across_processes(sampler):
    yield from every_call(sampler)
    yield from small_calls(sampler)
    os.kill(sampler.worker_pids[1], signal.SIGKILL)
    yield sampler.obtain_samples(0, 40)
    assert sampler.restarts == 1
    yield sampler.obtain_samples(0, 40)


def two_policies(kind):
    return mps.PolicyMap({"x": kind(), "y": kind(1)}, lambda agent: random.choice("xy"))


def state_of(env):
    return env.unwrapped.sum


def cases():
    """By name: the calls to make, the policy, the env, and the sampler's other arguments."""
    fragment = {"n_envs": 3, "worker_class": mps.FragmentWorker}
    layouts = {"default": {}, "vec": {"n_envs": 3}, "fragment": fragment}
    limited = gym.envs.registration.EnvSpec("Walk-v0", Walk, max_episode_steps=5)
    variants = {
        "samples": (samples, Policy(), Walk, {}),
        "calls": (every_call, Policy(), Walk, {}),
        "small": (small_calls, Policy(), Counted, {}),
        "three-workers": (every_call, Policy(), Walk, {"n_workers": 3, "seed": 2**40}),
        "one-worker": (every_call, Policy(), seeded_walk, {"n_workers": 1}),
        "limit": (every_call, Policy(), Walk, {"max_episode_length": 4, "check_finite": True}),
        "spec": (every_call, Policy(), limited, {}),
        "id": (samples, anywhere, "FrozenLake", {"max_episode_length": 6}),
        "updates": (updates, Policy(), Walk, {}),
        "copies": (copies, Policy(), Walk, {}),
        "noisy-factory": (every_call, FromGlobals(), Noisy, {}),
        "noisy-instance": (every_call, Policy(), Noisy(), {}),
        "infos": (every_call, Policy(), Informative, {}),
        "nested": (every_call, NestedPolicy(), Nested, {}),
        "wide": (samples, Policy(), partial(Walk, width=9000), {}),
        "recurrent": (every_call, Recurrent(), Walk, {}),
        "stateless": (every_call, Stateless(), Walk, {}),
        "one-at-a-time": (every_call, OneAtATime(), Walk, {}),
        "filter": (filtered, FromGlobals(), Walk, {"observation_filter": mps.MeanStdFilter()}),
        "state": (samples, Policy(), Walk, {"worker_args": {"record_state": state_of}}),
        "rebuilt": (after_an_error, Policy(), Walk, {"on_error": "restart", "n_workers": 1}),
        "game": (games, two_policies(Policy), Game, {}),
        "game-recurrent": (games, two_policies(Recurrent), Game, {"max_episode_length": 3}),
        "game-one-at-a-time": (every_call, OneAtATime(), Game, {}),
        "game-in-turns": (games, two_policies(Policy), game_in_turns, {}),
    }
    found = {
        f"{name}-{layout}": (*case[:3], {**options, **case[3]})
        for name, case in variants.items()
        for layout, options in layouts.items()
    }
    for mode in AutoresetMode:
        for worker in mps.VecWorker, mps.FragmentWorker:
            name = f"vector-{mode.name}-{worker.__name__}"
            found[name] = small_calls, Recurrent(), partial(vector, mode), {"worker_class": worker}
            found[f"{name}-samples"] = samples, Policy(), *found[name][2:]
    for worker, n_envs in [
        (HandWritten, None),
        (AnnotatingDefault, None),
        (AnnotatingFragment, 3),
        (StepwiseVec, 3),
    ]:
        options = {"worker_class": worker, "n_envs": n_envs}
        found[f"custom-{worker.__name__}"] = every_call, Policy(), Noisy, options
        found[f"custom-{worker.__name__}-updates"] = copies, Policy(), Walk, options
    in_fours = {"worker_args": {"timesteps_per_call": 4}}
    multi_agent = {"n_envs": 2, "worker_class": mps.MultiAgentWorker}
    each_env = [[Walk, Noisy, partial(Walk, 2)], Counted]
    return found | {
        "fragments-of-four": (every_call, Policy(), Walk, fragment | in_fours),
        "one-env-each": (every_call, Policy(), each_env, fragment),
        "multi-agent-worker": (games, two_policies(Policy), Game, multi_agent),
        "multi-agent-fragments": (games, two_policies(Recurrent), Game, multi_agent | in_fours),
        "processes-fragment": (across_processes, Recurrent(), Noisy, fragment),
        "processes-vec": (across_processes, Policy(), partial(Counted, width=9000), {"n_envs": 2}),
    }


def plain(value):
    """The value in a form whose repr holds all its bytes, and does not depend on numpy's."""
    if isinstance(value, mps.EpisodeBatch):
        fields = {name: getattr(value, name) for name in FIELDS}
        return plain({**fields, "limit": value.env_spec.max_episode_length})
    if isinstance(value, mps.MultiAgentBatch):
        return plain((dict(value), value.episode_ids, value.lengths, value.idle_rewards))
    if isinstance(value, mps.MeanStdFilter):
        return plain((value.count, value.mean, value.std))
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return type(value)(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        data = plain(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return value.dtype.name, value.shape, hashlib.sha256(repr(data).encode()).hexdigest()
    return value


def batches(name):
    calls, policy, env, options = cases()[name]
    kind = mps.MultiprocessingSampler if calls is across_processes else mps.LocalSampler
    with kind(policy, env, **{"n_workers": 2, "seed": 7, **options}) as sampler:
        yield from calls(sampler)


def digests(name):
    return [hashlib.sha256(repr(plain(b)).encode()).hexdigest()[:8] for b in batches(name)]


def record():
    recorded = {name: " ".join(digests(name)) for name in cases()}
    RECORDED.write_text(json.dumps(recorded, indent=0) + "\n")


@pytest.mark.parametrize("name", cases())
def test_a_seeded_sampler_returns_the_released_bytes(name):
    assert digests(name) == json.loads(RECORDED.read_text())[name].split()
