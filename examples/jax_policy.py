"""An advantage actor-critic in JAX, whose jitted policy acts in the workers.

python examples/jax_policy.py --env CartPole-v1 --steps 200000
"""

import argparse
import itertools
from collections import deque

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam

import mpsampler

N_WORKERS, ENVS_PER_WORKER, BATCH_SIZE = 2, 16, 512
LEARNING_RATE, DISCOUNT, GAE_LAMBDA = 5e-3, 0.98, 0.9

# On a GPU, each process would otherwise reserve most of its memory.
jax.config.update("jax_platforms", "cpu")


def new_mlp(key, sizes):
    shapes = list(itertools.pairwise(sizes))
    return [
        (jax.random.normal(own_key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for own_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


@jax.jit
def sample(params, key, observations):
    key, own_key = jax.random.split(key)
    return key, jax.random.categorical(own_key, mlp(params["actor"], observations))


@jax.jit
def value(params, observations):
    return 10 * mlp(params["critic"], observations)[:, 0]  # so that it soon reaches the returns


def loss(params, observations, actions, advantages, targets):
    log_probs = jax.nn.log_softmax(mlp(params["actor"], observations))
    taken = log_probs[jnp.arange(len(actions)), actions]
    return jnp.mean((value(params, observations) - targets) ** 2 - taken * advantages)


class Policy:
    """The three methods that a sampler calls. Each worker's copy is given a seed of its own."""

    def seed(self, seed):
        self.key = jax.random.key(seed)

    def set_param_values(self, params):
        self.params = jax.device_put(params, jax.devices("cpu")[0])

    def get_actions(self, observations):
        self.key, actions = sample(self.params, self.key, observations)
        return np.asarray(actions), {}


def train(env_id, total_steps, seed=0):
    with gymnasium.make(env_id) as env:
        (n_inputs,), n_actions = env.observation_space.shape, int(env.action_space.n)
    actor_key, critic_key = jax.random.split(jax.random.key(seed))
    params = {
        "actor": new_mlp(actor_key, [n_inputs, 64, n_actions]),
        "critic": new_mlp(critic_key, [n_inputs, 64, 1]),
    }
    initialise, apply_gradients, params_of = adam(LEARNING_RATE)
    state = initialise(params)
    tracker, returns = mpsampler.EpisodeTracker(), deque(maxlen=32)

    @jax.jit
    def update(iteration, state, *data):
        return apply_gradients(iteration, jax.grad(loss)(params_of(state), *data), state)

    with mpsampler.MultiprocessingSampler(
        Policy(),
        env_id,
        n_workers=N_WORKERS,
        n_envs=ENVS_PER_WORKER,
        worker_class=mpsampler.FragmentWorker,  # batches of one size, so that JAX compiles once
        seed=seed,
    ) as sampler:
        for iteration in range(total_steps // BATCH_SIZE):
            params = params_of(state)
            batch = sampler.obtain_samples(iteration, BATCH_SIZE, jax.device_get(params))
            values = np.asarray(value(params, batch.observations))
            next_values = np.asarray(value(params, batch.next_observations))
            last_values = next_values[batch.lengths.cumsum() - 1]
            advantages = batch.advantages(values, last_values, DISCOUNT, GAE_LAMBDA)
            scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            data = batch.observations, batch.actions, scaled, advantages + values
            state = update(iteration, state, *data)

            returns.extend(tracker.update(batch)[0])
            if iteration % 4 == 0 and returns:
                print(f"steps {sampler.total_env_steps}, mean return {np.mean(returns):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=200_000)
    args = parser.parse_args()
    train(args.env, args.steps)
