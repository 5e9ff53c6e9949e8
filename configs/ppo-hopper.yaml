run: PPO
env: Hopper-v4
stop: {timesteps_total: 1_000_000}
preset: mujoco
