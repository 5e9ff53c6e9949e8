"""An ``ExternalEnv`` as a trainer's env."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpsampler.external import PolicyClient, PolicyServer, RequestError
from mpsampler.train import PPOTrainer, load_agent
from tests.external.doubles import Keeper, Scripted, count


def for_ever(env):
    for name in itertools.count():
        count(env, name, 5)


def test_open_episodes_reach_the_trainer_until_run_returns(closing):
    actions = []

    def script(env):
        episodes = [env.start_episode() for _ in range(3)]
        for t, (name, episode) in itertools.product(range(2), enumerate(episodes)):
            actions.append([name, t, env.get_action(episode, [name, t])])
            env.log_returns(episode, name)
        for name, episode in enumerate(episodes):
            env.end_episode(episode, [name, 2], truncated=name == 1)

    trainer = closing(Keeper({"rollout_fragment_length": 100}, lambda: Scripted(script)))
    batch = trainer.take()
    found = zip(batch.observations.tolist(), batch.actions.tolist(), strict=True)
    assert [[*observation, action] for observation, action in found] == sorted(actions)
    assert batch.returns().tolist() == [0, 2, 4]
    assert batch.truncations[1::2].tolist() == [False, True, False]
    with pytest.raises(RuntimeError, match=r"Scripted\.run\(\) has returned"):
        trainer.train()


def test_the_threads_exception_reaches_the_caller(closing):
    trainer = closing(Keeper({}, Scripted(lambda env: {}["sensor"])))
    with pytest.raises(KeyError, match="sensor"):
        trainer.train()


def test_a_fast_env_waits_and_ends_with_its_trainer(closing):
    env = Scripted(for_ever, max_queued_steps=4)
    trainer = closing(Keeper({}, env))
    assert not env.is_alive()
    assert max(len(trainer.take().rewards) for _ in range(20)) <= 4
    trainer.stop()
    env.join(10)
    assert not env.is_alive()


def test_ppo_refuses_logged_actions(closing):
    env = Scripted(lambda env: env.log_action(env.start_episode(), [0, 0], 1))
    with pytest.raises(RequestError, match="PPO is on-policy"):
        closing(PPOTrainer({}, env)).train()


@pytest.mark.parametrize("as_instance", [False, True])
def test_its_checkpoint_loads_and_resumes(closing, as_instance):
    config = {"rollout_fragment_length": 4, "num_epochs": 1}
    trainer = closing(
        PPOTrainer(config, Scripted(for_ever) if as_instance else lambda: Scripted(for_ever))
    )
    trainer.train()
    path = trainer.save("run")
    assert load_agent(path, allow_pickle=True).algorithm == "PPO"
    trainer.restore(path)
    assert trainer.train()["training_iteration"] == 2


def test_it_needs_one_trainer(closing):
    env = Scripted(for_ever)
    with pytest.raises(RuntimeError, match="has no trainer"):
        env.start_episode()
    closing(Keeper({}, env))
    with pytest.raises(ValueError, match="one trainer"):
        Keeper({}, env)


def test_an_env_may_serve_clients_until_its_trainer_stops():
    urls = queue.Queue()

    def script(env):
        server = PolicyServer(env, "localhost", 0)
        urls.put(server.url)
        server.serve_forever()

    env = Scripted(script)
    with ThreadPoolExecutor() as pool, Keeper({"rollout_fragment_length": 3}, env) as trainer:
        taken = pool.submit(trainer.take)
        client = PolicyClient(urls.get(), timeout=0)
        assert count(client, 1, 3) == taken.result().actions.tolist()
    env.join()
    with pytest.raises(ConnectionError):
        client.start_episode()
