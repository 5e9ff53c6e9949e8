"""Envs and callbacks for the SB3 tests, and the plain SB3 runs that serve as their oracle."""

import copy

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import ActionNoise

LIMIT = 6
SMALL = {"net_arch": [8]}


class Walk(gymnasium.Env):
    """Observes (position, step, episode tag) in a reused buffer, and ends in both ways."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Box(np.float32([-0.5, 0]), np.float32([1, 3]))
        self.state = np.zeros(3)
        self.bonus = 0.0

    def observe(self):
        return self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = (options or {}).get("start", 0), 0, self.np_random.random()
        return self.observe(), {"tag": self.state[2]}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state[:2] += action[0], 1
        terminated = self.np_random.random() < 0.12
        info = {"is_success": self.state[0] > 0, "action": action.copy()}
        if self.state[1] == 2:
            info["note"] = "second step"
        reward = self.state[0] - action[1] + self.bonus
        return self.observe(), reward, terminated, self.state[1] == LIMIT, info


class GoalWalk(Walk):
    """The same, with goals, a discrete entry and an image whose channels come last."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            observation=spaces.Discrete(LIMIT + 1),
            achieved_goal=self.observation_space,
            desired_goal=self.observation_space,
            camera=spaces.Box(0, 255, (36, 40, 3), np.uint8),
        )

    def observe(self):
        return {
            "observation": int(self.state[1]),
            "achieved_goal": self.state,
            "desired_goal": np.zeros(3),
            "camera": self.np_random.integers(256, size=(36, 40, 3), dtype=np.uint8),
        }

    def compute_reward(self, achieved, desired, infos):
        return desired[:, 1] - achieved[:, 1]


class Ramp(ActionNoise):
    """Grows at every step of an episode, so that a lost state or reset shows."""

    def __init__(self):
        self.slope, self.steps = 0.02, 0

    def __call__(self):
        self.steps += 1
        return np.full(2, self.slope * self.steps, np.float32)

    def reset(self):
        self.steps = 0


class Watcher(BaseCallback):
    """Copies what callbacks can see of each step, and calls ``at[n](model)`` after step n."""

    NAMES = (
        *("actions", "clipped_actions", "buffer_actions", "values", "log_probs", "obs_tensor"),
        *("new_obs", "rewards", "dones", "infos", "n_steps", "num_collected_steps"),
    )

    def __init__(self, at=None):
        super().__init__()
        self.steps, self.events, self.at = [], [], at or {}

    def _on_rollout_start(self):
        self.events.append(("start", self.model.num_timesteps))

    def _on_rollout_end(self):
        self.events.append(("end", self.model.num_timesteps))

    def _on_step(self):
        seen = {name: self.locals[name] for name in self.NAMES if name in self.locals}
        seen = copy.deepcopy({**seen, "timesteps": self.num_timesteps})
        for info in seen["infos"]:
            info.get("episode", {}).pop("t", None)  # wall-clock time
        self.steps.append(seen)
        return self.at.get(self.n_calls, lambda model: None)(self.model) is not False

    def column(self, name):
        return np.array([step[name] for step in self.steps])


def plain_env(envs):
    """The DummyVecEnv that stands for the workers of a fixture."""

    def make():
        # DummyVecEnv lets a reset overwrite the terminal observation of an env that reuses it.
        return gymnasium.wrappers.TransformObservation(envs.source(), copy.deepcopy, None)

    return make_vec_env(make, envs.vec.num_envs)


def assert_same(ours, theirs, where=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(theirs, str):
        assert ours == theirs, where
    else:
        ours, theirs = (x.numpy() if torch.is_tensor(x) else np.asarray(x) for x in (ours, theirs))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=where)


def assert_same_run(ours, theirs, our_watcher, their_watcher):
    """Both models saw, logged, stored and learned the same."""
    assert our_watcher.events == their_watcher.events
    assert_same(our_watcher.steps, their_watcher.steps, "steps")
    assert_same(*map(summary, (ours, theirs)))


def summary(model):
    buffer = getattr(model, "rollout_buffer", None) or model.replay_buffer
    arrays = {k: v for k, v in vars(buffer).items() if isinstance(v, np.ndarray | dict)}
    arrays.pop("obs_shape", None)
    arrays.pop("infos", None)
    assert model.ep_info_buffer
    return {
        "buffer": arrays,
        "episodes": [(info["r"], info["l"]) for info in model.ep_info_buffer],
        "successes": list(model.ep_success_buffer),
        "counts": (model.num_timesteps, model._episode_num, model._n_updates),
        "weights": dict(model.policy.state_dict()),
    }
