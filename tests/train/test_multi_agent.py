"""Trainers on PettingZoo envs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import mpsampler as mps
from mpsampler import train
from tests.train.doubles import Duel, Relay

BOTH = {"policies": {"a": None, "b": None}}


@pytest.mark.parametrize("fragment", [1, 3, 7])
def test_episode_is_counted_once_even_when_a_fragment_ends_at_a_handover(make, fragment):
    episodes = []
    trainer = make(
        "PPO",
        Relay,
        multiagent=BOTH,
        rollout_fragment_length=fragment,
        num_envs_per_worker=1,
        callbacks={"on_episode_end": lambda info: episodes.append(info["episode"])},
    )
    result = [trainer.train() for _ in range(21 // fragment)][-1]
    assert episodes == [{"reward": 23, "length": 5, "policy_rewards": {"a": [3], "b": [20]}}] * 4
    assert (result["timesteps_total"], result["policy_reward_mean"]) == (21, {"a": 3, "b": 20})


def test_reward_includes_agents_that_have_not_acted(make):
    result = make("ES", Duel, evaluation_interval=1).train()
    for own in result, result["evaluation"]:
        assert (own["episode_reward_mean"], own["policy_reward_mean"]) == (112, {"default": 6})


def test_only_the_chosen_policies_change_and_all_are_saved(make, make_local, run):
    multiagent = {**BOTH, "policies_to_train": ["b"]}
    trainer = make(
        run, Relay, multiagent=multiagent, observation_filter="MeanStdFilter", evaluation_interval=1
    )
    before = trainer.get_weights()
    assert trainer.train()["evaluation"]["policy_reward_mean"] == {"a": 3, "b": 20}
    changed = {
        policy_id: any((array != before[policy_id][name]).any() for name, array in own.items())
        for policy_id, own in trainer.get_weights().items()
    }
    assert changed == {"a": False, "b": True}
    agent = train.load_agent(trainer.save("out"), allow_pickle=True)
    assert agent.observation_filter["b"].mean["observation"] == pytest.approx([3.5, 3.5], abs=0.3)
    sampler = make_local(agent.policy, agent.env, observation_filter=mps.MeanStdFilter())
    sampler.observation_filter = agent.observation_filter
    assert sampler.obtain_episodes(1)["b"].returns().tolist() == [20]


def test_filter_applies_to_an_observation_whose_mask_was_in_the_info(make):
    config = {"observation_filter": "MeanStdFilter", "model": {"hidden_sizes": []}}
    trainer = make("ES", Relay, multiagent=BOTH, **config)
    trainer.train()
    trainer.set_weights({"b": {"w0": [[0, 1], [0, 1]], "b0": [0, 0]}})  # 1 above the mean, 3.5
    actions = [trainer.compute_action([x, x], policy_id="b") for x in (3.0, 4.0)]
    masked = {"observation": [3.0, 3.0], "action_mask": [0, 1]}
    assert actions == [0, 1] and trainer.compute_action(masked, policy_id="b") == 1
    assert np.load(trainer.export_model(".", "b"))["shift"].tolist() == [3.5, 3.5]


def test_fixed_policy_plays_beside_a_trained_one(make):
    policies = {"a": lambda sights: np.ones(len(sights["action_mask"]), int), "b": None}
    trainer = make("ES", Relay, multiagent={"policies": policies})
    assert trainer.train()["episode_reward_mean"] == 23 and list(trainer.get_weights()) == ["b"]


@pytest.mark.parametrize(
    ("multiagent", "config", "message"),
    [
        ({}, {}, "spaces of the policy 'default' are unclear"),
        ({**BOTH, "policy_mapping_fn": {"a": "a"}}, {}, r"must map \['b'\]"),
        ({**BOTH, "matchmaker": dict}, {}, "spaces of the policy 'a' are unclear"),
        ({**BOTH, "matchmaker": dict, "policy_mapping_fn": str}, {}, "only one of"),
        ({**BOTH, "policies_to_train": ["c"]}, {}, r"can train: \['a', 'b'\]"),
        ({"policies": {"a": {"config": {"lr": 1}}, "b": None}}, {}, r"policies\.a\.config\.lr"),
    ],
)
def test_mistakes_are_named(make, multiagent, config, message):
    with pytest.raises(ValueError, match=message):
        make("ES", Relay, multiagent=multiagent, **config)


def test_weights_pass_between_algorithms(make):
    multiagent = {"policies": {"a": {"run": "PPO"}, "b": {"run": "DQN"}}}
    ppo, dqn = (make(run, Relay, multiagent=multiagent) for run in ("PPO", "DQN"))
    assert (list(ppo.train()["learner"]), list(dqn.train()["learner"])) == (["a"], ["b"])
    ppo.set_weights(dqn.get_weights(["b"]))
    np.testing.assert_equal(ppo.get_weights(["b"]), dqn.get_weights(["b"]))


def test_example_runs():
    main = runpy.run_path(Path(__file__).parents[2] / "scripts/ppo_vs_dqn.py")["main"]
    result = CliRunner().invoke(main, ["--rounds", "2", "--steps", "64"], catch_exceptions=False)
    assert result.exit_code == 0 and result.output.count("DQN") == 2


class Far(mps.MultiAgentEnv):
    """Each agent sees 99 or 101, and is paid 1 for telling which."""

    observation_space, action_space = spaces.Box(0, 200, (1,)), spaces.Discrete(2)
    high = False

    def reset(self, *, seed=None, options=None):
        self.high = not self.high
        return dict.fromkeys("ab", np.float32([99 + 2 * self.high])), {}

    def step(self, actions):
        rewards = {agent: float(action == self.high) for agent, action in actions.items()}
        return dict.fromkeys("ab", np.float32([100])), rewards, {"__all__": True}, {}, {}


def above(threshold):
    return {"w0": np.float32([[0, 1]]), "b0": np.float32([0, -threshold])}


class OtherES(train.ESTrainer):
    name = "OtherES"


@pytest.mark.parametrize("workers", [0, 1])
def test_trainers_swap_weights_while_only_one_has_a_filter(make, make_local, workers):
    train.register_trainer("OtherES", OtherES)
    linear = {"model": {"hidden_sizes": []}}
    policies = {"a": {"run": "ES", "config": linear}, "b": {"run": "OtherES", "config": linear}}
    config = {"multiagent": {"policies": policies}, "lr": 1e-9, "noise_stdev": 1e-9}
    config |= {"population_size": 4, "metrics_smoothing_episodes": 1, "num_workers": workers}
    filtering = make("ES", Far, observation_filter="MeanStdFilter", **config)
    plain = make("OtherES", Far, **config)
    filtering.train(), plain.train()
    filtering.set_weights({"a": above(0)}), plain.set_weights({"b": above(100)})
    plain.set_weights(filtering.get_weights(["a"])), filtering.set_weights(plain.get_weights(["b"]))
    for trainer in filtering, plain:
        for result in trainer.train(), trainer.train(), trainer.evaluate():
            assert result["policy_reward_mean"] == {"a": 1, "b": 1}
        assert [trainer.compute_action([x], policy_id=p) for p in "ab" for x in (99, 101)] == [
            0,
            1,
        ] * 2
        agent = train.load_agent(trainer.save(trainer.name), allow_pickle=True)
        batch = make_local(agent.policy, agent.env).obtain_episodes(4)
        assert agent.observation_filter is None and all(batch[p].rewards.all() for p in "ab")


def new_against_old(agent_ids, policy_ids, rng):
    return dict(zip(rng.permutation(agent_ids), policy_ids, strict=True))


def test_a_matchmaker_seats_the_policies_in_training_and_in_a_saved_agent(make, make_local, run):
    multiagent = {"policies": {"new": None, "old": None}, "policies_to_train": ["new"]}
    episodes = []
    trainer = make(
        run,
        Far,
        multiagent={**multiagent, "matchmaker": new_against_old},
        callbacks={"on_episode_end": lambda info: episodes.append(info["episode"])},
    )
    trainer.train()
    assert {tuple(sorted(own["policy_rewards"])) for own in episodes} == {("new", "old")}
    trainer.config["callbacks"]["on_episode_end"] = None
    trainer.set_weights({"old": trainer.get_weights()["new"]})
    np.testing.assert_equal(*trainer.get_weights().values())
    agent = train.load_agent(trainer.save("out"), allow_pickle=True)
    results = make_local(agent.policy, agent.env).obtain_episodes(16).results()
    assert {(own["a"][0], own["b"][0]) for own in results} == {("new", "old"), ("old", "new")}


def test_a_filter_goes_along_with_its_weights_or_they_are_refused(make):
    source, target = (make("ES", observation_filter="MeanStdFilter", seed=n) for n in (0, 1))
    source.train(), target.train()
    target.set_weights(source.get_weights())
    np.testing.assert_equal(
        *(own.sampler.observation_filter.state_dict() for own in (source, target))
    )
    for giver, taker in (source, make("ES")), (make("ES"), source):
        with pytest.raises(ValueError, match="learnt with the 'observation_filter'"):
            taker.set_weights(giver.get_weights())


@pytest.mark.parametrize("run", ["DQN", "APEX", "ES"])
def test_a_frozen_opponent_explores_no_more_than_the_schedule_says(make, run):
    multiagent = {"policies": {"a": None, "b": {"run": "DQN"} if run == "ES" else None}}
    config = {
        "DQN": {"final_epsilon": 0, "epsilon_timesteps": 1},
        "APEX": {"initial_epsilon": 0, "final_epsilon": 0, "backend": "local"},
        "ES": {},
    }[run]
    trainer = make(run, Far, multiagent=multiagent | {"policies_to_train": ["a"]}, **config)
    trainer.set_weights({"b": trainer.get_weights()["b"] | {"epsilon": np.float32(1)}})
    if run == "ES":
        trainer._counters["timesteps_total"] = 10_000
        assert trainer._collector.update()["b"]["weights"]["epsilon"] == pytest.approx(0.02)
        return
    moves = set()

    def note(info):
        episode = info["episode"]
        moves.add((episode.agent_rewards["b", "b"], int(episode.last_action_for("b"))))

    trainer.config["timesteps_per_iteration"] = 100
    trainer.train()
    trainer.config["callbacks"]["on_episode_end"] = note
    trainer.train()
    best = [trainer.compute_action([x], policy_id="b") for x in (99, 101)]
    assert moves == {(float(action == high), action) for high, action in enumerate(best)}
