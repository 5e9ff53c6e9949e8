# First record the teacher, from the folder above this one:
#   mpsampler rollout configs.tasks:balance --env CartPole-v1 --episodes 50 --out runs/teacher-cartpole
run: BC
env: CartPole-v1
stop: {timesteps_total: 320_000}
input: runs/teacher-cartpole
