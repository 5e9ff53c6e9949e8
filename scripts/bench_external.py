"""How long get_action takes over loopback, for 1 client and for 32, and that no step is lost.

Each client is a process that asks for its next action as soon as it has the last.
"""

import argparse
import multiprocessing
import time

import numpy as np
from gymnasium import spaces

from mpsampler.external import PolicyClient, PolicyServerInput
from mpsampler.train import get_trainer_class

EPISODE_LENGTH = 50


def play(url, mode, name, episodes, ready, results):
    client, seconds = PolicyClient(url, mode), []
    warm_up = client.start_episode(training_enabled=False)
    client.get_action(warm_up, np.zeros(4, np.float32))
    ready.wait()
    for first in range(0, episodes * EPISODE_LENGTH, EPISODE_LENGTH):
        episode = client.start_episode()
        for step in range(first, first + EPISODE_LENGTH):
            observation = np.float32([name, step, 0, 0])
            started = time.perf_counter()
            client.get_action(episode, observation)
            seconds.append(time.perf_counter() - started)
            client.log_returns(episode, 1.0)
        client.end_episode(episode, observation)
    results.put(seconds)


def measure(n_clients, mode, learns, n_steps):
    servers, seen = [], []
    episodes = n_steps // n_clients // EPISODE_LENGTH
    total = n_clients * episodes * EPISODE_LENGTH

    class Counting(PolicyServerInput):
        def next(self, num_steps):
            batch = super().next(min(num_steps, total - len(seen)))
            seen.extend(map(tuple, batch.observations[:, :2].tolist()))
            return batch

    def listen(ioctx):
        servers.append(Counting(ioctx, "127.0.0.1", 0))
        return servers[0]

    config = {
        "input": listen,
        "observation_space": spaces.Box(-np.inf, np.inf, (4,)),
        "action_space": spaces.Discrete(2),
    }
    context = multiprocessing.get_context("forkserver")
    ready, results = context.Barrier(n_clients + 1), context.Queue()
    with get_trainer_class("PPO")(config) as trainer:
        for name in range(n_clients):
            arguments = servers[0].url, mode, name, episodes, ready, results
            context.Process(target=play, args=arguments, daemon=True).start()
        ready.wait()
        started = time.perf_counter()
        while len(seen) < total:  # a lost step would keep this waiting
            trainer.train() if learns else trainer.sample()
        rate = total / (time.perf_counter() - started)
        times = np.concatenate([results.get() for _ in range(n_clients)])
    expected = [(name, step) for name in range(n_clients) for step in range(total // n_clients)]
    if sorted(seen) != expected:
        raise SystemExit("The steps that arrived are not those that were sent.")
    median, slow = np.percentile(times, [50, 99]) * 1000
    print(
        f"{n_clients:2} {mode} clients, {'learning' if learns else 'serving only'}: median "
        f"{median:.2f} ms, 99th percentile {slow:.2f} ms, {rate:,.0f} steps/s, "
        f"{len(seen):,} of {total:,} steps arrived",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="for each row, over all clients")
    steps = parser.parse_args().steps
    for n_clients in 1, 32:
        for learns in False, True:
            measure(n_clients, "remote", learns, steps)
    measure(1, "local", False, steps)
