"""A trainer that only keeps its batches, and simulators for it."""

import http.client
import json
import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from mpsampler.external import ExternalEnv, PolicyClient, PolicyServerInput
from mpsampler.train import Trainer

SPACES = {
    "observation_space": spaces.Box(-np.inf, np.inf, (2,)),
    "action_space": spaces.Discrete(3),
}
CARTPOLE = {
    "observation_space": spaces.Box(-np.inf, np.inf, (4,)),
    "action_space": spaces.Discrete(2),
}


class Keeper(Trainer):
    """An iteration returns all the steps that have arrived, as soon as there is one."""

    default_config = {"rollout_fragment_length": 1}  # noqa: RUF012
    _off_policy = True

    def training_step(self):
        self.batch = self.sample()["default"]
        return {}

    def take(self):
        self.result = self.train()
        return self.batch


def listening(trainer_class, config, port=0, **options):
    """A trainer with a ``server``, on loopback."""
    servers = []

    def open_input(ioctx):
        servers.append(PolicyServerInput(ioctx, "127.0.0.1", port, **options))
        return servers[0]

    trainer = trainer_class({"seed": 0, "input": open_input, **config})
    trainer.server = servers[0]
    return trainer


def token_file():
    return Path(os.environ["XDG_CONFIG_HOME"], "mpsampler/token")


def post(server, method, body=None, verb="POST", headers=(), **fields):
    """One request, with none of the client's code. Returns the status and the reply."""
    token = token_file().read_text().strip() if token_file().exists() else ""
    headers = {"Authorization": f"Bearer {token}", **dict(headers)}
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    try:
        body = json.dumps(fields) if body is None else body
        connection.request(verb, f"/v1/{method}", body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def count(simulator, name, length, truncated=False):
    """Play an episode that observes (name, step) and pays the step. Returns its actions."""
    episode, actions = simulator.start_episode(), []
    for t in range(length):
        actions.append(simulator.get_action(episode, [name, t]))
        simulator.log_returns(episode, t)
    simulator.end_episode(episode, [name, length], truncated=truncated)
    return actions


def play_cartpole(simulator, seed, logged=0.0):
    """For ever. That share of the actions is random, and logged."""
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(seed)
    env.reset(seed=seed)
    while True:
        observation, _ = env.reset()
        episode, terminated, truncated = simulator.start_episode(), False, False
        while not (terminated or truncated):
            if rng.random() < logged:
                simulator.log_action(episode, observation, action := rng.integers(2))
            else:
                action = simulator.get_action(episode, observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            simulator.log_returns(episode, reward)
        simulator.end_episode(episode, observation, truncated=not terminated)


def cartpole_client(url, mode, seed, logged):
    play_cartpole(PolicyClient(url, mode), int(seed), float(logged))


class Scripted(ExternalEnv):
    def __init__(self, script, spaces=SPACES, **options):
        super().__init__(**spaces, **options)
        self.script = script

    def run(self):
        self.script(self)
