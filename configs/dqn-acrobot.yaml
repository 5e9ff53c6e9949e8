run: DQN
env: Acrobot-v1
stop: {timesteps_total: 100_000}
preset: classic
