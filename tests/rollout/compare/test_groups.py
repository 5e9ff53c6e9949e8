"""Only runs that differ in their seed alone are pooled."""

import pytest

from mpsampler.rollout import compare_agents
from mpsampler.rollout.compare.groups import Run, find_groups
from mpsampler.train import ESTrainer

QUICK = {"episodes": 1, "backend": "local", "video": False, "max_episode_length": 3}


@pytest.mark.parametrize(
    ("names", "is_recorded", "group"),
    [
        (["runs/ppo-0", "runs/ppo-7"], True, "runs/ppo"),
        (["ppo/seed42", "ppo/seed7"], False, "ppo"),
        (["SAC_1.zip", "SAC_2.zip"], True, "SAC"),
        (["a b #1", "a b #2"], False, "a b"),
        (["layers-1", "layers-2"], False, None),
        (["lr-0.1", "lr-0.2"], True, None),
        (["ppo-1", "dqn-2"], True, None),
    ],
)
def test_names_propose_a_group(names, is_recorded, group):
    runs = {name: Run({}, name, is_recorded) for name in names}
    assert find_groups(runs) == ({group: names} if group else {}, {})


@pytest.mark.parametrize(
    ("trained", "played", "note"),
    [
        ({"seed": 1, "output": "elsewhere"}, {}, None),
        ({"seed": 1, "population_size": 4}, {}, "one run has population_size 4, not 2"),
        ({"seed": 1}, {"env_config": {"g": 2}}, "one run has env_config.g 2, not null"),
        ({"seed": 0}, {}, "two are the same run, or have the same seed"),
    ],
)
def test_checkpoints_must_agree_in_all_but_the_seed(trained, played, note):
    for name, changes in ("a", {"seed": 0}), ("b", trained):
        with ESTrainer({"population_size": 2, **changes}, "Pendulum-v1") as trainer:
            trainer.save(name)
    agents = [{"name": "es-seed0", "path": "a"}, {"name": "es-seed1", "path": "b", **played}]
    rows = compare_agents(agents, "out", **QUICK)
    assert [row["runs"] for row in rows.groups] == ([] if note else [2])
    assert rows[0]["note"] == (note and f"Not pooled as 'es': {note}.")


@pytest.mark.slow
def test_sb3_models_must_agree_in_all_but_the_seed():
    from stable_baselines3 import A2C

    for name, seed, rate in ("a_1", 1, 0.1), ("a_2", 2, 0.1), ("b_1", 1, 0.1), ("b_2", 2, 0.2):
        A2C("MlpPolicy", "CartPole-v1", seed=seed, learning_rate=rate).learn(5).save(name)
    rows = compare_agents(["a_1", "a_2.zip", "b_1", "b_2"], "out", env="CartPole-v1", **QUICK)
    assert [row["group"] for row in rows] == ["a", "a", None, None]
