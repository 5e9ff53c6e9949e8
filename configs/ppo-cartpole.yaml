# A cart that drifts leaves the track only hundreds of steps later. So this looks further ahead than
# the preset, and runs long enough to see that happen, with an lr that lets the policy settle.
run: PPO
env: CartPole-v1
stop: {timesteps_total: 100_000}
preset: classic
gamma: 0.99
gae_lambda: 0.95
lr_schedule: [[0, 1.0e-3], [100_000, 0]]
