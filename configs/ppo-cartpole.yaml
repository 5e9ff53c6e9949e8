# With the preset's observation filter, some seeds keep a cart that slowly drifts off the track.
run: PPO
env: CartPole-v1
stop: {timesteps_total: 100_000}
preset: classic
observation_filter: NoFilter
lr_schedule: [[0, 1.0e-3], [100_000, 0]]
