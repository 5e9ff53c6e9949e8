"""The names and the forms that RLlib's scripts use, besides config keys."""

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

from mpsampler import train
from mpsampler.external import PolicyClient, PolicyServerInput
from mpsampler.train import dqn, ppo
from tests.train.doubles import Counter
from tests.train.test_multi_agent import Far

FAR = Far.observation_space, Far.action_space


def test_pretty_print_reads_as_yaml(make):
    result = make("PPO", Counter).train() | {"own": {"a": np.arange(2), "b": {}, "c": "x: y"}}
    read = yaml.safe_load(train.pretty_print(result))
    assert read["own"] == {"a": [0, 1], "b": {}, "c": "x: y"}
    assert read["learner"]["default"]["updates"] == 2 and list(read) == sorted(result)


@pytest.mark.parametrize(("key", "form"), [("policies", list), ("policy_graphs", tuple)])
def test_specs_name_policies_by_rllibs_classes(key, form):
    policies = {
        "a": form([ppo.PPOTorchPolicy, *FAR, {}]),
        "b": form([dqn.DQNTorchPolicy, *FAR, {}]),
    }
    config = {"multiagent": {key: policies}, "train_batch_size": 8}
    with train.get_agent_class("PPO")(config, Far) as trainer:
        assert list(trainer.train()["learner"]) == ["a"]
        assert ["epsilon" in own for own in trainer.get_weights().values()] == [False, True]


def test_a_specs_config_may_have_keys_of_the_users_but_no_slips(make):
    def build(own):
        return make("PPO", Far, multiagent={"policies": {"a": (None, *FAR, own), "b": None}})

    trainer = build({"agent_id": 3, "gamma": 0.5})
    assert trainer.get_policy("a").config == {"agent_id": 3}
    assert trainer._learners["a"].setting("gamma") == 0.5
    for key in "lr", "gama", "lambda", "fcnet_hiddens":
        with pytest.raises(ValueError, match=rf"policies\.a\.config\.{key}"):
            build({key: 0.5})


class Repeated(train.Preprocessor):
    def _init_shape(self, obs_space, options):
        return (options["custom_options"]["times"],)

    def transform(self, observation):
        return np.full(self.size, observation[1])


@pytest.mark.parametrize("run", ["PPO", "ES"])
def test_a_custom_preprocessor_acts_wherever_the_policy_does(make, make_local, run):
    train.ModelCatalog.register_custom_preprocessor("repeated", Repeated)
    model = {"custom_preprocessor": "repeated", "custom_options": {"times": 5}}
    config = {"model": model, "preprocessor_pref": "rllib", "env_config": {"lengths": [2]}}
    trainer = make(run, Counter, output="store", **config)
    trainer.train()
    assert set(trainer.foreach_env(lambda env: type(env).__name__)) == {"Counter"}
    agent = train.load_agent(trainer.save("out"), allow_pickle=True)
    batch = make_local(agent.policy, agent.env).obtain_episodes(1)
    assert batch.observations.tolist() == [[0] * 5, [1] * 5]
    assert batch.actions.tolist() == [trainer.compute_action([0, t, 2]) for t in (0, 1)]
    with pytest.raises(ValueError, match="needs a gymnasium env with one agent"):
        make(run, Far, model=model)


class TakesAnything(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(2)

    def __init__(self, old):
        self.old, self.resets = old, 0

    def reset(self, **kwargs):
        self.resets += 1
        seen = np.float32([self.resets, 0])
        return seen if self.old else (seen, {})

    def step(self, action):
        return np.float32([0, 0]), 1.0, True, *[False] * (not self.old), {}


@pytest.mark.parametrize("old", [False, True])
def test_what_reset_returns_shows_an_envs_form(make, old):
    config = {"num_envs_per_worker": 1, "rollout_fragment_length": 3}
    batch = make("PPO", TakesAnything, env_config={"old": old}, **config).sample()["default"]
    assert batch.observations[:, 0].tolist() == [1, 2, 3] and batch.terminations.all()


class Reader(train.InputReader):
    def __init__(self, ioctx, joins):
        self.index, self.closed = ioctx.worker_index, False
        self.feeds = ioctx.first_reader if joins else None

    def next(self, num_steps):
        raise LookupError(f"read from {self.index}")

    def close(self):
        self.closed = True


@pytest.mark.parametrize(("workers", "indices"), [(0, [0]), (2, [1, 2])])
def test_an_input_that_listens_only_on_workers(make, workers, indices):
    readers, joins = [], True

    def listen(ioctx):
        if ioctx.worker_index > 0 or ioctx.worker.num_workers == 0:
            readers.append(Reader(ioctx, joins))
            return readers[-1]
        return None

    trainer = make("PPO", input=listen, num_workers=workers)
    with trainer, pytest.raises(LookupError, match=f"from {indices[0]}"):
        trainer.train()
    assert [own.index for own in readers] == indices
    joins = False
    with pytest.raises(ValueError, match="a trainer reads from one"):
        make("PPO", input=listen, num_workers=2)
    assert all(own.closed for own in readers)


def test_apex_trains_what_rllib_calls_dqns_policy(make):
    policies = {"a": (train.DQNTorchPolicy, *FAR, {}), "b": None}
    assert list(make("APEX", Far, multiagent={"policies": policies})._learners) == ["a", "b"]


def test_spaces_beside_an_env_must_fit_it(make):
    make("ES", Counter, observation_space=spaces.Box(-np.inf, np.inf, (3,)))
    with pytest.raises(ValueError, match=r"'action_space' is Discrete\(5\), but the env has"):
        make("ES", Counter, action_space=spaces.Discrete(5))


def test_clients_of_every_workers_port_feed_the_trainer(make, monkeypatch):
    monkeypatch.setenv("MPSAMPLER_TOKEN", "a-token-for-this-test-alone")
    servers = []

    def listen(ioctx):
        if ioctx.worker_index:
            servers.append(PolicyServerInput(ioctx, "127.0.0.1", 0))
            return servers[-1]
        return None

    trainer = make("PPO", input=listen, num_workers=2, rollout_fragment_length=1)
    for reward, server in enumerate(servers, 1):
        with PolicyClient(server.url, inference_mode="remote") as client:
            episode = client.start_episode()
            for _ in range(2):
                client.get_action(episode, np.zeros(4))
            client.log_returns(episode, reward)
            client.end_episode(episode, np.zeros(4))
    assert trainer.train()["episode_reward_mean"] == 1.5
