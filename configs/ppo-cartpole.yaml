run: PPO
env: CartPole-v1
stop: {timesteps_total: 50_000}
preset: classic
