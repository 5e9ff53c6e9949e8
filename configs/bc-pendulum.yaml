# First record the teacher, from the folder above this one:
#   mpsampler rollout configs.tasks:swing_up --env Pendulum-v1 --episodes 50 --out runs/teacher-pendulum
run: BC
env: Pendulum-v1
stop: {timesteps_total: 320_000}
input: runs/teacher-pendulum
