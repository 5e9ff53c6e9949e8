run: ES
env: CartPole-v1
stop: {timesteps_total: 300_000}
