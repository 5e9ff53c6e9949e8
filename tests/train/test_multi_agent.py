"""Trainers on PettingZoo envs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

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
        ({**BOTH, "policies_to_train": ["c"]}, {}, r"can train: \['a', 'b'\]"),
        ({"policies": {"a": {"config": {"lr": 1}}, "b": None}}, {}, r"policies\.a\.config\.lr"),
        (
            {"policies": {"a": {"run": "DQN"}, "b": None}},
            {"observation_filter": "MeanStdFilter"},
            r"also change what \['a'\] see",
        ),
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
