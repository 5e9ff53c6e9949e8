"""Real trainers behind a server."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler.external import PolicyClient, RequestError
from mpsampler.train import DQNTrainer, PGTrainer, PPOTrainer, load_agent, register_model
from tests.external.doubles import CARTPOLE, count, post
from tests.failures.helpers import ROOT

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
ONE_STEP = {"rollout_fragment_length": 1, "num_envs_per_worker": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer_class", "config", "logged"),
    [
        (PPOTrainer, {"rollout_fragment_length": 32, "lr": 1e-3}, 0),
        (DQNTrainer, {"learning_starts": 200, "timesteps_per_iteration": 250, "n_step": 5}, 0.2),
    ],
)
def test_cartpole_is_learnt_from_another_process(serve, trainer_class, config, logged):
    evaluation = {"env": "CartPole-v1", "evaluation_interval": 1, "evaluation_num_episodes": 4}
    trainer = serve(CARTPOLE | evaluation | config, trainer_class, max_queued_steps=256)
    assert trainer.evaluate()["episode_reward_mean"] < 50
    code = "import sys, tests.external.doubles as d; d.cartpole_client(*sys.argv[1:])"
    arguments = trainer.server.url, "remote", "0", str(logged)
    with subprocess.Popen([sys.executable, "-c", code, *arguments], cwd=ROOT) as client:
        try:
            while (result := trainer.train())["evaluation"]["episode_reward_mean"] < 120:
                assert result["timesteps_total"] < 30_000
        finally:
            client.kill()


@pytest.mark.parametrize("model", [{}, LSTM])
def test_ppo_is_told_how_likely_each_action_was(serve, connect, mode, model):
    """The learner's own pass over whole sequences must agree with the clients' single steps."""
    config = {"action_space": spaces.Box(-1, 1, (2,)), "model": model, **ONE_STEP}
    trainer = serve(config, PPOTrainer)
    weights, rng = trainer.get_weights(), np.random.default_rng(0)
    for array in weights["default"].values():
        array += rng.normal(0, 0.1, array.shape)
    trainer.set_weights(weights)
    client = connect(trainer, mode)
    episodes = [client.start_episode() for _ in range(2)]
    for t in range(70):
        for name, episode in enumerate(episodes):
            client.get_action(episode, [name, t / 70])
            client.log_returns(episode, t % 3)
        if t == 66:
            trainer.sample()  # so that the next entries begin within their episodes
    for episode in episodes:
        client.end_episode(episode, [0, 0])
    batch, learner = trainer.sample()["default"], trainer._learners["default"]
    assert batch.start_steps.all()
    with torch.no_grad():
        log_probs = learner.evaluate_actions(learner.steps_of(batch)).log_probs
    np.testing.assert_allclose(batch.agent_infos["log_prob"], log_probs, atol=1e-4)


@pytest.mark.parametrize("trainer_class", [PPOTrainer, PGTrainer])
def test_on_policy_trainers_refuse_logged_actions(serve, connect, mode, trainer_class):
    trainer = serve(ONE_STEP, trainer_class)
    client = connect(trainer, mode)
    with pytest.raises(RequestError, match=f"{trainer.name} is on-policy.*DQN"):
        client.log_action(client.start_episode(), [0, 0], 1)
    count(client, 0, 3)
    assert trainer.train()["timesteps_total"] == 3


def test_a_draw_that_would_overflow_the_gradient_is_refused(serve, connect):
    trainer = serve({"action_space": spaces.Box(-1, 1, (1,))}, PPOTrainer)
    episode = connect(trainer).start_episode()
    step = {"observation": [0, 0], "action": [1], "reward": 0, "policy_version": 0}
    for draw, status in (30, 200), (1e10, 400):
        steps = [step | {"agent_infos": {"log_prob": 0, "unclipped_action": [draw]}}]
        assert post(trainer.server, "log_steps", episode_id=episode, steps=steps)[0] == status


def test_a_recurrent_policy_takes_no_action_without_its_state(serve, connect):
    client = connect(serve({"model": LSTM}, PPOTrainer))
    with pytest.raises(RequestError, match="recurrent"):
        client.log_action(client.start_episode(training_enabled=False), [0, 0], 1)


def test_a_custom_model_is_named_and_never_sent(serve, connect):
    def model(shape):
        return torch.nn.Linear(*shape, 5)

    trainer = serve({"model": {"custom_model": model}}, DQNTrainer)
    with pytest.raises(RequestError, match="register_model"):
        connect(trainer, "local").start_episode()
    register_model("small", model)
    client = connect(trainer, "local")
    episode = client.start_episode(training_enabled=False)
    for observation in np.random.default_rng(0).normal(size=(20, 2)):
        assert client.get_action(episode, observation) == trainer.compute_action(observation)


def test_a_restore_keeps_the_server_and_a_loaded_agent_opens_none(serve, connect):
    trainer = serve(ONE_STEP, PPOTrainer)
    client, path = connect(trainer), trainer.save("run")
    count(client, 0, 4)
    trainer.train()
    trainer.restore(path)
    count(client, 0, 4)
    assert trainer.sample()["default"].policy_versions.tolist() == [2]
    assert load_agent(path).policy.action_space == spaces.Discrete(3)


@pytest.mark.slow
def test_the_command_listens_until_it_has_its_steps():
    command = "train --run PG --env CartPole-v1 --listen 0 --out run --stop-timesteps 2 --config"
    config = '{"rollout_fragment_length": 1}'
    arguments = [sys.executable, "-c", "from mpsampler.cli import main; main()", *command.split()]
    with subprocess.Popen([*arguments, config], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Listening" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with PolicyClient(url) as client:
                episode = client.start_episode()
                for _ in range(2):
                    client.get_action(episode, np.zeros(4))
                client.end_episode(episode, np.zeros(4))
            assert server.wait() == 0
        finally:
            server.kill()
