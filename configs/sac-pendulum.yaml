run: SAC
env: Pendulum-v1
stop: {timesteps_total: 20_000}
metrics_smoothing_episodes: 10
