# Run it from the folder above this one, where its env can be imported.
run: PPO
env: configs.tasks:blind_cartpole
stop: {timesteps_total: 200_000}
preset: classic
model: {use_lstm: true}
