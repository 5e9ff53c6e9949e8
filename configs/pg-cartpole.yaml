run: PG
env: CartPole-v1
stop: {timesteps_total: 50_000}
