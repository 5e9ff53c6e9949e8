run: APEX
env: CartPole-v1
stop: {timesteps_total: 400_000}
