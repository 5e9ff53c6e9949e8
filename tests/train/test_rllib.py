"""What scripts that were written for RLlib rely on."""

import collections
import logging
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import train
from mpsampler.rollout import run_rollout
from mpsampler.train import dqn, es, ppo
from tests.train.doubles import Counter, flat_weights


@pytest.mark.parametrize(
    ("run", "theirs", "ours"),
    [
        (
            "PPO",
            {"sgd_minibatch_size": 32, "num_sgd_iter": 3, "lambda": 0.5, "gae_lambda": 0.5},
            {"minibatch_size": 32, "num_epochs": 3, "gae_lambda": 0.5},
        ),
        ("PPO", {"sample_batch_size": 7, "framework": "torch"}, {"rollout_fragment_length": 7}),
        (
            "PPO",
            {"train_batch_size": 4000, "sample_batch_size": 200, "num_workers": 2, "num_gpus": 0},
            {"rollout_fragment_length": 250, "num_workers": 2},
        ),
        (
            "PPO",
            {"model": {"fcnet_hiddens": (5,), "fcnet_activation": "elu"}, "vf_share_layers": True},
            {"model": {"hidden_sizes": [5], "activation": "elu", "vf_share_layers": True}},
        ),
        (
            "DQN",
            {"train_batch_size": 16, "target_network_update_freq": 500, "hiddens": [8]},
            {"minibatch_size": 16, "target_update_interval": 126, "hiddens": [8]},
        ),
        (
            "DQN",
            {"exploration_fraction": 0.5, "schedule_max_timesteps": 80, "exploration_final_eps": 0},
            {"epsilon_timesteps": 40, "final_epsilon": 0},
        ),
        (
            "DQN",
            {"exploration_config": {"type": "EpsilonGreedy", "epsilon_timesteps": 9}},
            {"epsilon_timesteps": 9},
        ),
        (
            "DQN",
            {"sample_batch_size": 10, "num_workers": 2, "target_network_update_freq": 500},
            {"rollout_fragment_length": 10, "num_workers": 2, "updates_per_step": 0.05}
            | {"target_update_interval": 26},
        ),
        (
            "DQN",
            {"schedule_max_timesteps": 1000, "beta_annealing_fraction": 0.2},
            {"epsilon_timesteps": 100, "prioritized_replay_beta_schedule": [[0, 0.4], [200, 0.4]]},
        ),
        (
            "DQN",
            {"evaluation_config": {"exploration_fraction": 0, "exploration_final_eps": 0}},
            {"evaluation_config": {"explore": False}},
        ),
        ("PPO", {"min_time_s_per_reporting": 2}, {"min_iter_time_s": 2}),
        ("PPO", {"min_time_s_per_reporting": None, "preprocessor_pref": None}, {}),
        ("PPO", {"kl_target": 0.02}, {"kl_target": 0.02, "kl_coeff": 0.2}),
        (
            "DQN",
            {"prioritized_replay_alpha": 0.5},
            {"prioritized_replay_alpha": 0.5, "prioritized_replay": True},
        ),
        (
            "APEX",
            {"train_batch_size": 512, "target_network_update_freq": 500_000},
            {"minibatch_size": 512, "target_update_interval": 977},
        ),
        (
            "APEX",
            {"exploration_config": {"type": "PerWorkerEpsilonGreedy", "initial_epsilon": 1}},
            {},
        ),
        ("A3C", {"train_batch_size": 4000}, {}),
        ("SAC", {"clip_actions": False}, {}),
        ("ES", {"episodes_per_batch": 4, "noise_size": 1000}, {"population_size": 4}),
        (
            "PPO",
            {"train_batch_size": 1000, "rollout_fragment_length": 200, "num_workers": 8},
            {"rollout_fragment_length": 25, "num_workers": 8},  # 1600 steps, with 8 envs in each
        ),
        (
            "DQN",
            {"train_batch_size": 32, "rollout_fragment_length": 50, "num_workers": 2},
            {"minibatch_size": 32, "rollout_fragment_length": 50, "num_workers": 2}
            | {"updates_per_step": 0.01},
        ),
        (
            "DQN",
            {"sample_batch_size": 1, "n_step": 5},
            {"rollout_fragment_length": 1, "n_step": 5, "updates_per_step": 0.2},
        ),
        (
            "SAC",
            {"model": {"fcnet_hiddens": [8]}, "target_network_update_freq": 1},
            {"target_update_interval": 2},
        ),
        ("PPO", {"callbacks": {"on_sample_end": None}, "model": {"free_log_std": True}}, {}),
        (
            "DQN",
            {"final_prioritized_replay_beta": 1, "normalize_actions": True},
            {"prioritized_replay_beta_schedule": [[0, 0.4], [20_000, 1]]},
        ),
    ],
)
def test_keys_have_rllibs_meaning(run, theirs, ours):
    kind = train.get_trainer_class(run)
    env = "Pendulum-v1" if run == "SAC" else "CartPole-v1"
    configs = [kind(config={**own, "seed": 0}, env=env).config for own in (theirs, ours)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("size", [100, 97])
def test_train_batch_size_is_the_steps_in_an_iteration(size):
    with train.PPOTrainer({"train_batch_size": size, "num_sgd_iter": 1}, "CartPole-v1") as trainer:
        assert trainer.train()["timesteps_total"] == size


@pytest.mark.parametrize(
    ("run", "config", "message"),
    [
        ("PPO", {"lambda": 0.9, "gae_lambda": 0.95}, "'lambda' and 'gae_lambda' disagree"),
        ("DQN", {"train_batch_size": 8, "minibatch_size": 9}, "disagree"),
        ("PPO", {"num_gpus": 1, "device": "cpu"}, "'num_gpus' and 'device' disagree"),
        ("DQN", {"exploration_config": {"type": "PerWorkerEpsilonGreedy"}}, "not offered"),
        ("DQN", {"input_evaluation": ["wis"]}, "not offered"),
        ("ES", {"num_gpus": 1}, "ES uses numpy alone"),
        ("PPO", {"model": {"custom_preprocessor": "absent"}}, "No preprocessor is registered"),
        (
            "PPO",
            {"model": {"custom_model": train.FullyConnectedNetwork, "free_log_std": True}},
            "spreads",
        ),
        ("PPO", {"framework": "tf"}, "'tf', which is not offered"),
        ("PPO", {"exploration_config": {"type": "Curiosity"}}, "not offered"),
        ("PPO", {"target_network_update_freq": 5}, "not offered for this trainer"),
        ("ES", {"train_batch_size": 5}, "not offered for this trainer"),
        ("PPO", {"train_batch_size": "many"}, "'train_batch_size' must be a whole number"),
        ("PPO", {"num_sgd_iter": 0}, "It was given as 'num_sgd_iter'"),
        ("PPO", {"model": {"custom_model": lambda _, action_space, num_outputs: 0}}, "ModelV2"),
        ("PPO", {"num_sgd_iters": 1}, "Did you mean 'num_sgd_iter'?"),
        ("DQN", {"exploration_config": {"warmup": 1}}, "'exploration_config.warmup' is not"),
        ("PPO", {"model": {"custom_model": "absent"}}, "No model is registered as 'absent'"),
        ("PPO", {"evaluation_config": {"lr": 1}}, "'evaluation_config.lr' is not offered"),
    ],
)
def test_mistakes_are_named(run, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train.get_trainer_class(run)(config, "CartPole-v1")


def test_only_a_close_key_is_suggested(make):
    with pytest.raises(ValueError, match=r"Unknown config key 'zebra_crossing'\.$"):
        make("ES", zebra_crossing=1)


def test_an_edited_copy_of_the_defaults_is_no_conflict():
    config = {**train.PPOTrainer.default_config, "lambda": 0.5}
    assert train.PPOTrainer(config, "CartPole-v1").config["gae_lambda"] == 0.5


def test_a_shallow_copy_of_the_defaults_takes_rllibs_model_keys(monkeypatch):
    config = train.PPOTrainer.default_config.copy()
    monkeypatch.setitem(config["model"], "fcnet_hiddens", [8])
    for given, sizes in (config, [8]), ({"model": {"fcnet_hiddens": [5]}}, [5]), ({}, [64, 64]):
        assert train.PPOTrainer(given, "CartPole-v1").config["model"]["hidden_sizes"] == sizes


def test_a_preset_applies_in_a_copy_of_the_defaults_and_only_once(make):
    edits = {"preset": "classic", "sgd_minibatch_size": 32, "lr": 0.5, "seed": 0}
    config = train.PPOTrainer(ppo.DEFAULT_CONFIG | edits, "CartPole-v1").config
    assert config == train.PPOTrainer(edits, "CartPole-v1").config and config["gamma"] == 0.98
    trainer = make("PPO", preset="classic", gamma=0.99)  # the default, against the preset
    assert train.PPOTrainer(dict(trainer.config)).config == trainer.config
    assert train.load_agent(trainer.save("out")).config["gamma"] == 0.99
    with pytest.raises(ValueError, match="already has the values of the preset 'classic'"):
        train.PPOTrainer(trainer.config | {"preset": "mujoco"})


def test_zero_turns_things_off_and_linear_is_no_activation(make):
    model = {"fcnet_activation": "linear"}
    trainer = make("DQN", model=model, evaluation_interval=0, timesteps_per_iteration=0)
    result = trainer.train()
    assert result["timesteps_total"] == 4 * 8 and "evaluation" not in result
    network, x = trainer.get_policy().network, torch.linspace(-5, 5, 4)[None]
    torch.testing.assert_close(network(x) + network(-x), 2 * network(0 * x))


def test_adam_epsilon_reaches_the_optimiser(make):
    usual, damped = make("PPO"), make("PPO", adam_epsilon=1e6)
    before = flat_weights(usual)
    usual.train(), damped.train()
    assert np.ptp(flat_weights(damped) - before) < 1e-6 < np.ptp(flat_weights(usual) - before)


def test_keys_that_cannot_matter_get_one_notice(make, caplog):
    evaluation = {"input": "sampler", "input_evaluation": []}
    make("DQN", compress_observations=True, evaluation_config=evaluation, learning_starts=0).train()
    assert caplog.messages == ["These keys of RLlib's have no effect here: compress_observations."]


def test_log_level_and_the_least_length_of_an_iteration(make, caplog):
    caplog.set_level(logging.INFO, "mpsampler")  # which also undoes the trainer's level
    trainer = make("PPO", log_level="ERROR", min_iter_time_s=0.1, timesteps_per_iteration=96)
    result = trainer.train()
    assert logging.getLogger("mpsampler").level == logging.ERROR
    assert result["time_this_iter_s"] >= 0.1 and result["timesteps_total"] >= 96


def test_a_registered_model_comes_back_from_a_checkpoint(make):
    train.ModelCatalog.register_custom_model("wide", lambda shape, n: torch.nn.Linear(shape[0], n))
    trainer = make("DQN", model={"custom_model": "wide", "custom_options": {"n": 7}})
    train.registry._models.clear()
    assert (
        train.load_agent(trainer.save("out"), allow_pickle=True).policy.network.body.out_features
        == 7
    )


def test_logger_default_policy_and_save_without_a_folder():
    class Logger:
        def __init__(self, config):
            self.seen = [config["seed"]]
            loggers.append(self)

        def on_result(self, result):
            self.seen.append(result["training_iteration"])

        def close(self):
            self.seen.append("closed")

    loggers, config = [], {"seed": 5, "population_size": 2, "horizon": 5}
    with train.ESTrainer(config=config, env="CartPole-v1", logger_creator=Logger) as trainer:
        paths = [Path(trainer.train() and trainer.save()) for _ in range(2)]
    assert loggers[0].seen == [5, 1, 2, "closed"]
    assert paths[0].parent == paths[1].parent and paths[0].parents[1].samefile("runs")
    other = train.ESTrainer({}, "CartPole-v1")
    other.set_weights({"default_policy": trainer.get_weights()["default_policy"]})
    assert (flat_weights(other) == flat_weights(trainer)).all()
    assert trainer.get_policy("default_policy") is trainer.get_policy()


def test_compute_action_carries_a_recurrent_state(make):
    trainer = make("PPO", model={"use_lstm": True, "lstm_cell_size": 4})
    first = trainer.get_policy().get_initial_state()
    action, state, _ = trainer.compute_action([1.0] * 4, state=first, prev_action=0, prev_reward=0)
    again = trainer.compute_action([1.0] * 4, first)
    assert action == again[0] and np.array_equal(state, again[1]) and np.any(state)


@pytest.mark.parametrize("run", ["PPO", "DQN"])
def test_explore_false_trains_on_greedy_actions(make, run):
    actions = set()
    callbacks = {
        "on_episode_step": lambda info: actions.add(int(info["episode"].last_action_for()))
    }
    env_config = {"lengths": [1]}

    class Still(Counter):
        def reset(self, **kwargs):
            return np.ones(3, np.float32), super().reset(**kwargs)[1]

    trainer = make(run, Still, env_config=env_config, explore=False, callbacks=callbacks)
    trainer.sample()
    assert actions == {trainer.compute_action(np.ones(3))}
    act = trainer.get_policy().compute_single_action
    assert actions == {act(np.ones(3), clip_actions=True)[0] for _ in range(30)}


def test_evaluation_on_demand_has_its_own_env_config(make):
    own = {"env_config": {"lengths": [4]}, "explore": True}
    trainer = make("ES", Counter, env_config={"lengths": [2]}, evaluation_config=own)
    assert trainer.evaluate()["evaluation"]["episode_reward_mean"] == 10
    assert trainer.train()["episode_reward_mean"] == 3


class Telling(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"square": self.t**2}


class Squares(train.DefaultCallbacks):
    def on_episode_start(self, worker, base_env, policies, episode, **kwargs):
        episode.user_data["seen"] = []

    def on_episode_step(self, worker, base_env, episode, **kwargs):
        assert episode.last_observation_for()[1] == episode.length
        episode.user_data["seen"].append(episode.last_info_for()["square"])

    def on_episode_end(self, worker, base_env, policies, episode, **kwargs):
        assert episode.user_data["seen"] == [info["square"] for info in episode.infos]
        episode.custom_metrics["squares"] = sum(episode.user_data["seen"])

    def on_train_result(self, trainer, result, **kwargs):
        result["seen"] = trainer.iteration


def test_callbacks_follow_episodes_across_fragments(make):
    config = {"env_config": {"lengths": [2, 5]}, "rollout_fragment_length": 3}
    trainer = make("PPO", Telling, callbacks=Squares, **config)
    result = [trainer.train() for _ in range(3)][-1]
    expected = {"squares_mean": (5 + 55 + 5) / 3, "squares_min": 5, "squares_max": 55}
    assert (result["custom_metrics"], result["seen"]) == (pytest.approx(expected), 3)


def test_creators_know_their_place_and_foreach_env_reaches_them(make):
    train.register_env("placed", lambda own: Counter([10 * own.worker_index + own.vector_index]))
    trainer = make("PPO", "placed", num_workers=2, backend="local")
    assert trainer.foreach_env(lambda env: env.lengths[0]) == [10, 11, 20, 21]
    trainer.workers.foreach_worker(lambda w: w.foreach_env(lambda env: env.lengths.insert(0, 1)))
    assert trainer.train()["episode_reward_min"] == 1
    assert trainer.sampler.total_env_steps == 64


class Pair(train.MultiAgentEnv):
    """RLlib's older form, with no spaces. "b" is paid its action, and "a" ten times that."""

    def __init__(self, config):
        self.sights = {"a": 0, "b": np.zeros(2, np.float32)}

    def reset(self):
        self.t = 0
        return self.sights

    def step(self, actions):
        self.t += 1
        rewards = {"a": 10.0 * actions["a"], "b": float(actions["b"])}
        return self.sights, rewards, {"__all__": self.t == 3}, {"a": {"t": self.t}}


class AlwaysTwo:
    def __init__(self, observation_space, action_space, config):
        self.action = config["action"]

    def compute_actions(self, obs_batch, **kwargs):
        return [self.action] * len(obs_batch), [], {}


def test_policies_as_tuples_in_an_env_that_ends_with_all(make):
    small = {"model": {"fcnet_hiddens": [3]}}
    policies = {
        "fixed": (AlwaysTwo, spaces.Discrete(1), spaces.Discrete(3), {"action": 2}),
        "learnt": (None, spaces.Box(-1, 1, (2,)), spaces.Discrete(2), small),
    }
    mapping = lambda agent, episode, **_: "fixed" if agent == "a" else "learnt"  # noqa: E731
    times = []
    trainer = make(
        "PPO",
        Pair,
        multiagent={"policies": policies, "policy_mapping_fn": mapping},
        callbacks={"on_episode_end": lambda i: times.append(i["episode"].last_info_for("a")["t"])},
    )
    result = trainer.train()
    assert result["policy_reward_mean"]["fixed"] == 60 and list(result["learner"]) == ["learnt"]
    assert trainer.foreach_env(lambda env: type(env).__name__) == ["Pair"] * 2
    assert times == [3] * result["episodes_total"] and times
    weights = (
        train.load_agent(trainer.save("out"), allow_pickle=True)
        .policy.policies["learnt"]
        .get_param_values()
    )
    assert weights["head.weight"].shape == (2, 3)


class Delegating(train.MultiAgentEnv):
    """A manager hands each of three tasks to a new agent. Each is paid its own action."""

    def __init__(self, config):
        self.games = [gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))]

    def reset(self):
        self.t = 0
        return {"manager": 0}

    def step(self, actions):
        self.t += 1
        ((agent, action),) = actions.items()
        sights = {agent if agent != "manager" else f"hand {self.t}": np.zeros(2, np.float32)}
        if agent == "manager":
            return sights, {agent: action}, {"__all__": False}, {}
        return sights | {"manager": 1}, {agent: action}, {agent: True, "__all__": self.t == 6}, {}


class CountsUp:
    def __init__(self, observation_space, action_space, config):
        pass

    def get_initial_state(self):
        return [1]

    def compute_actions(self, obs_batch, state_batches, prev_action_batch=None):
        return list(state_batches[0]), [state_batches[0] + 1], {}


class NeedsStates(AlwaysTwo):
    def compute_actions(self, obs_batch, state_batches):
        return [self.action + len(state_batches)] * len(obs_batch), [], {}


@pytest.mark.parametrize(("manager", "pay"), [(CountsUp, 1 + 2 + 3), (NeedsStates, 3 * 3)])
def test_agents_that_come_later_have_their_policys_spaces(make, manager, pay):
    policies = {
        "high": (manager, spaces.Discrete(2), spaces.Discrete(4), {"action": 3}),
        "low": (None, spaces.Box(-1, 1, (2,)), spaces.Discrete(1, start=7), {}),
    }
    mapping = lambda agent: "high" if agent == "manager" else "low"  # noqa: E731
    trainer = make(
        "PPO", Delegating, multiagent={"policies": policies, "policy_mapping_fn": mapping}
    )
    assert trainer.train()["policy_reward_mean"] == {"high": pay, "low": 7}
    trainer.foreach_env(lambda env: env.games[0].reset())
    trainer.train()
    trainer.restore(trainer.save("out"))
    assert trainer.foreach_env(lambda env: round(env.games[0].obs_rms.count)) == [1, 1]


class Corridor(gymnasium.Env):
    """In gym's older form. Every other episode ends by its time limit."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, config):
        self.config, self.length, self.episodes = config, 3, 0

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.place, self.episodes = 0, self.episodes + 1
        return [0]

    def step(self, action):
        self.place += 1
        info = {"TimeLimit.truncated": self.episodes % 2 == 0}
        return [self.place], 2, self.place == self.length, info


@pytest.mark.parametrize("num_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_env_in_gyms_older_form(make, num_workers):
    trainer = make("PPO", Corridor, num_workers=num_workers)
    batch = trainer.sample()["default"]
    assert batch.observations[:6, 0].tolist() == [0, 1, 2] * 2
    assert np.flatnonzero(batch.terminations[:6]).tolist() == [2]
    assert np.flatnonzero(batch.truncations[:6]).tolist() == [5]
    assert len(set(trainer.foreach_env(lambda env: env.seeded))) == 2
    assert trainer.evaluate()["episode_reward_mean"] == 6
    assert (
        run_rollout(trainer.save("out"), allow_pickle=True, episodes=2, workers=1).mean_return == 6
    )


def test_an_env_in_the_older_form_under_gymnasiums_wrappers(make, monkeypatch):
    class Legacy(Corridor):
        def __init__(self):
            super().__init__({})
            self.np_random = np.random.RandomState()

        def reset(self):
            return np.float32(super().reset()) + self.np_random.randint(1)

    spec = gymnasium.envs.registration.EnvSpec("Legacy-v0", Legacy, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    batch = make("PPO", spec.id).sample()["default"]
    assert batch.observations[:4, 0].tolist() == [0, 1] * 2 and batch.truncations[1::2].all()


def test_a_curriculum_that_a_restore_undoes_is_named(make, caplog):
    trainer = make("PPO", Corridor)
    trainer.train()
    path = trainer.save("out")
    assert "curriculum" not in caplog.text
    trainer.foreach_env(lambda env: setattr(env, "length", 5))
    trainer.save("out"), trainer.save("out")
    assert caplog.text.count("curriculum") == 1
    trainer.restore(path)
    assert caplog.text.count("curriculum") == 2


def test_env_config_keeps_its_kinds_of_dict(make):
    trainer = make("PPO", Corridor, env_config={"visits": collections.defaultdict(int, a=1)})
    visits = trainer.foreach_env(lambda env: (env.config["visits"]["a"], env.config["visits"]["b"]))
    assert visits == [(1, 0)] * 2

    class Uncopyable(dict):
        __getattr__ = dict.__getitem__

    trainer = make("PPO", Corridor, env_config={"visits": Uncopyable(a=1)})
    assert trainer.foreach_env(lambda env: env.config["visits"]["a"]) == [1, 1]


@pytest.mark.parametrize("module", [ppo, dqn, es])
def test_default_config_is_a_copy_that_builds_a_trainer(module):
    kind = train.get_trainer_class(module.__name__.rpartition(".")[2].upper())
    config = module.DEFAULT_CONFIG.copy()
    assert config["model"] is not kind.default_config["model"]
    assert kind(config | {"lr": 0.25}, "CartPole-v1").config["lr"] == 0.25


def test_each_evaluation_on_demand_plays_other_episodes(make):
    first, second = (
        [trainer.evaluate()["episode_reward_mean"] for _ in range(3)]
        for trainer in (make("PPO", "Pendulum-v1", horizon=3) for _ in range(2))
    )
    assert first == second and len(set(first)) == 3


def test_an_lstm_that_gets_no_state_is_refused(make):
    with pytest.raises(ValueError, match="got no state"):
        make("PPO", model={"use_lstm": True}).compute_action(np.zeros(4))


def test_sample_batch_size_given_again_keeps_dqns_pace():
    trainer = train.DQNTrainer({"sample_batch_size": 4}, "CartPole-v1")
    trainer.config["sample_batch_size"] = 4
    trainer.save("out")
    assert trainer.config["updates_per_step"] == 0.25


@pytest.mark.parametrize("fragment", ["rollout_fragment_length", "sample_batch_size"])
def test_editing_a_batch_and_its_fragments_keeps_the_size_and_the_pace(fragment):
    edits = {fragment: 200, "train_batch_size": 4000}
    ppo, dqn = train.PPOTrainer({}, "CartPole-v1"), train.DQNTrainer({}, "CartPole-v1")
    for trainer in ppo, dqn:
        trainer.config.update(edits)
        trainer.save("out")
    assert ppo.config["rollout_fragment_length"] * ppo.config["num_envs_per_worker"] == 4000
    assert (dqn.config["minibatch_size"], dqn.config["updates_per_step"]) == (4000, 0.25)


class Echoes(train.MultiAgentEnv):
    """Pays each agent 1 if its action repeats what it saw."""

    observation_space = action_space = spaces.Dict(x=spaces.Discrete(5), y=spaces.Discrete(2))

    def reset(self):
        self.seen = {agent: {"x": index + 2, "y": 1} for index, agent in enumerate("abc")}
        return self.seen

    def step(self, actions):
        rewards = {agent: float(actions[agent] == self.seen[agent]) for agent in actions}
        return self.seen, rewards, {"__all__": True}, {}


def test_a_fixed_policy_gets_and_gives_one_item_for_each_agent(make):
    class Repeats(train.FixedPolicy):
        def compute_actions(self, obs_batch, state_batches=None, **kwargs):
            return [{key: seen[key] for key in self.action_space} for seen in obs_batch], [], {}

    policies = {"learns": (None, None, None, {}), "fixed": (Repeats, None, None, {})}
    mapping = {"a": "learns", "b": "fixed", "c": "fixed"}
    trainer = make("PPO", Echoes, multiagent={"policies": policies, "policy_mapping_fn": mapping})
    assert trainer.train()["policy_reward_mean"]["fixed"] == 1


def test_default_policy_is_found_by_a_mapping_and_among_weights(make):
    trainer = make("PPO", Echoes, multiagent={"policy_mapping_fn": lambda _: "default_policy"})
    assert list(trainer.train()["learner"]) == ["default"]
    weights = trainer.get_weights()
    assert "default_policy" in weights and weights.get("default_policy") is weights["default"]
    assert "other" not in weights and weights.get("other") is None
