run: A3C
env: CartPole-v1
stop: {timesteps_total: 120_000}
