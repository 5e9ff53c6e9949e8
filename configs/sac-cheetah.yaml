run: SAC
env: HalfCheetah-v4
stop: {timesteps_total: 1_000_000}
learning_starts: 5000
