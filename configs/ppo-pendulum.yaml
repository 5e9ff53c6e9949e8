run: PPO
env: Pendulum-v1
stop: {timesteps_total: 150_000}
preset: classic
