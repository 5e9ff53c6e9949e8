"""Opponents that join and leave while a trainer runs."""

import numpy as np
import pytest

from mpsampler import train
from mpsampler.train.saving.saved import load_trainer
from tests.train.test_multi_agent import Far, above

LINEAR = {"model": {"hidden_sizes": []}}
SHORT_STREAM = {"num_workers": 0, "timesteps_per_iteration": 40, "rollout_fragment_length": 4}


def against_newest(agent_ids, policy_ids, rng):
    return {"a": policy_ids[0], "b": policy_ids[-1]}


def league(*opponents, **more):
    policies = dict.fromkeys(["main", *opponents]) | more
    return {"policies": policies, "policies_to_train": ["main"], "matchmaker": against_newest}


def always_one(observations):
    return np.ones(len(observations), int)


def players(trainer):
    """Those of one iteration's episodes."""
    seen = set()
    callbacks = trainer.config["callbacks"]
    callbacks["on_episode_end"] = lambda info: seen.update(info["episode"]["policy_rewards"])
    trainer.train()
    callbacks["on_episode_end"] = None
    return seen


def state_of(trainer):
    weights = trainer.get_weights()
    filters = {key: own.observation_filter.state_dict() for key, own in weights.items()}
    return list(trainer.config["multiagent"]["policies"]), dict(weights), filters


def test_opponents_join_leave_and_come_back_with_a_checkpoint(make, make_local, run):
    config = {"multiagent": league("first"), "observation_filter": "MeanStdFilter"}
    trainer = make(run, Far, evaluation_interval=1, **config)
    assert players(trainer) == {"main", "first"}
    learnt = trainer.get_weights()["main"]
    assert trainer.add_policy("second") is trainer.get_policy("second")
    assert trainer.sampler.observation_filter["second"].count == learnt.observation_filter.count > 0
    assert "second" in players(trainer)
    assert set(trainer.evaluate()["policy_reward_mean"]) == {"main", "second"}
    np.testing.assert_equal(dict(trainer.get_weights()["second"]), dict(learnt))

    trainer.remove_policy("first")
    trainer.add_policy("third", trainer.get_policy("second"))
    path, saved = trainer.save("out"), state_of(trainer)
    assert saved[0] == ["main", "second", "third"]
    trainer.remove_policy("second")
    trainer.remove_policy("third")
    assert set(trainer.evaluate()["policy_reward_mean"]) == {"main"}
    trainer.add_policy("third")
    for own in trainer, make(run, Far, **config):
        own.restore(path)
        np.testing.assert_equal(state_of(own), saved)
        assert players(own) == {"main", "third"}
    assert list(train.load_agent(path, allow_pickle=True).policy.policies) == saved[0]
    with load_trainer(path, config=config, allow_pickle=True) as resumed:
        np.testing.assert_equal(state_of(resumed), saved)


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("ES", {"population_size": 20}),  # more than one call takes
        ("PPO", {"inference": "parent"}),
        ("DQN", {}),
        ("A3C", SHORT_STREAM),
        ("APEX", SHORT_STREAM),
    ],
)
def test_a_callback_may_change_the_opponents_in_an_iteration(make, run, config):
    ids = ["0"]

    def renew(info):
        if len(ids) < 4:
            ids.append(str(len(ids)))
            info["trainer"].add_policy(ids[-1])
            info["trainer"].remove_policy(ids[-2])

    config = config | {"callbacks": {"on_episode_end": renew}}
    trainer = make(run, Far, multiagent=league("0"), **config)
    while len(ids) < 4:
        trainer.train()
    trainer.train()  # it ends the games that were running
    assert players(trainer) == {"main", "3"}


@pytest.mark.parametrize("run", ["A3C", "APEX"])
def test_weights_that_a_callback_sets_in_a_stream_keep_their_filter(make, run):
    config = {"multiagent": league("old"), "observation_filter": "MeanStdFilter", **SHORT_STREAM}
    source = make(run, Far, **config | {"timesteps_per_iteration": 400})
    source.train()
    waiting = [source.get_weights()["main"]]

    def renew(info):
        if waiting:
            info["trainer"].set_weights({"old": waiting.pop()})

    trainer = make(run, Far, callbacks={"on_episode_end": renew}, **config)
    trainer.train()
    assert trainer.get_weights()["old"].observation_filter.count > 400


def test_an_opponent_acts_with_its_own_weights_in_a_worker_process(make):
    trainer = make("ES", Far, multiagent=league(), num_workers=1, lr=1e-9, **LINEAR)
    trainer.set_weights({"main": above(100)})
    trainer.train()
    trainer.add_policy("old")
    trainer.set_weights({"main": {key: -own for key, own in above(100).items()}})
    batch = trainer.sampler.obtain_episodes(4)
    assert batch["old"].rewards.tolist() == [1] * 4
    assert trainer.evaluate()["policy_reward_mean"] == {"main": 0, "old": 1}


def test_a_checkpoint_that_does_not_fit_leaves_the_opponents_as_they_were(make):
    config = {"observation_filter": "MeanStdFilter"}
    path = make("ES", Far, multiagent=league("theirs"), **config, **LINEAR).save("out")
    trainer = make("ES", Far, multiagent=league("x", "y"), **config)
    trainer.train()
    before = state_of(trainer)
    with pytest.raises(ValueError, match="does not fit"):
        trainer.restore(path)
    np.testing.assert_equal(state_of(trainer), before)
    assert players(trainer) == {"main", "y"}


def test_a_checkpoint_brings_back_an_opponent_whose_id_another_kind_has_taken(make):
    multiagent = league(small=(None, Far.observation_space, Far.action_space, LINEAR))
    trainer = make("ES", Far, multiagent=multiagent, observation_filter="MeanStdFilter")
    trainer.add_policy("best")
    trainer.train()
    path, saved, kept = trainer.save("out"), state_of(trainer), trainer.get_policy("small")
    trainer.remove_policy("best")
    trainer.add_policy("best", kept)
    trainer.restore(path)
    np.testing.assert_equal(state_of(trainer), saved)
    assert players(trainer) == {"main", "best"} and trainer.get_policy("small") is kept


def test_an_opponent_whose_entry_is_pickled_needs_permission(make):
    entry = train.ESTrainer, None, None, {}
    path = make("ES", Far, multiagent=league(old=entry)).save("out")
    trainer = make("ES", Far, multiagent=league(scripted=always_one))
    with pytest.raises(ValueError, match="allow_pickle"):
        trainer.restore(path)
    trainer.restore(path, allow_pickle=True)
    assert list(trainer.config["multiagent"]["policies"]) == ["main", "old", "scripted"]


def test_bad_changes_are_refused(make):
    trainer = make("ES", Far, multiagent=league("old", scripted=always_one))
    for policy_id in "old", 3:
        with pytest.raises(ValueError, match="must be a string other than"):
            trainer.add_policy(policy_id)
    with pytest.raises(ValueError, match="what get_policy returns"):
        trainer.add_policy("new", always_one)
    for policy_id in "main", "scripted", "nobody":
        with pytest.raises(ValueError, match=r"Only one of \['old'\] can be removed"):
            trainer.remove_policy(policy_id)
    assert players(trainer) == {"main", "scripted"}
    with pytest.raises(ValueError, match=r"multiagent\.matchmaker"):
        make("ES", Far).add_policy("old")
