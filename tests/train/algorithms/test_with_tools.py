"""PG, A3C, APEX and BC with the command, checkpoints, rollouts and every back end."""

import json

import pytest
from click.testing import CliRunner

from mpsampler.cli import main
from mpsampler.rollout import compare_agents, load_episodes, run_rollout
from mpsampler.train.saving.saved import load_trainer
from tests.train.doubles import Duel, Relay, comparable, flat_weights

SMALL = {
    "PG": {"rollout_fragment_length": 20},
    "A3C": {"num_envs_per_worker": 2, "timesteps_per_iteration": 80},
    "APEX": {
        "timesteps_per_iteration": 60,
        "rollout_fragment_length": 10,
        "learning_starts": 10,
        "updates_per_step": 0.1,
    },
    "BC": {"input": "teacher", "timesteps_per_iteration": 100},
}
ONLINE = ["PG", "A3C", "APEX"]


@pytest.mark.parametrize("run", SMALL)
def test_a_run_is_evaluated_resumed_rolled_out_and_compared(make, run):
    with make("PG", output="teacher", **SMALL["PG"]) as teacher:
        teacher.train()
    config = {**SMALL[run], "backend": "local", "observation_filter": "MeanStdFilter"}
    config |= {"evaluation_interval": 1, "evaluation_num_episodes": 1}
    line = f"train --run {run} --env CartPole-v1 --out run --stop-timesteps 1 --config"
    result = CliRunner().invoke(main, [*line.split(), json.dumps(config)], catch_exceptions=False)
    assert result.exit_code == 0, result.output

    run_rollout("run", episodes=2, backend="local", out="episodes")
    with load_trainer("run") as trainer:
        batch = load_episodes("episodes")
        assert list(map(trainer.compute_action, batch.observations)) == batch.actions.tolist()
        before, result = flat_weights(trainer), trainer.train()
        assert result["training_iteration"] == 2
        assert result["evaluation"]["episode_reward_mean"] >= 8
        assert (flat_weights(trainer) != before).any()
    options = {"episodes": 2, "length": 8, "workers": 1, "backend": "local", "video": False}
    assert len(compare_agents(["run", "random"], "report", **options)) == 2


@pytest.mark.parametrize("run", ONLINE)
def test_the_local_backend_repeats_exactly(make, run):
    first, second = (make(run, backend="local", **SMALL[run]) for _ in range(2))
    assert comparable(first.train()) == comparable(second.train())
    assert (flat_weights(first) == flat_weights(second)).all()


@pytest.mark.parametrize("run", ["A3C", "APEX"])
def test_streams_run_on_ray(make, run, ray_cluster):
    trainer = make(run, backend="ray", num_workers=1, **SMALL[run])
    result = [trainer.train() for _ in range(2)][-1]
    assert result["learner"]["default"]["updates"] > 0
    assert result["episodes_total"] > 0


@pytest.mark.parametrize("run", ONLINE)
@pytest.mark.parametrize("env", [Relay, Duel])
def test_only_the_chosen_policy_of_several_learns(make, run, env):
    policies = dict.fromkeys(env().possible_agents)
    chosen = next(iter(policies))
    multiagent = {"policies": policies, "policies_to_train": [chosen]}
    config = {"backend": "local", "observation_filter": "MeanStdFilter", "multiagent": multiagent}
    trainer = make(run, env, **SMALL[run], **config)
    before = trainer.get_weights()
    assert list(trainer.train()["learner"]) == [chosen]
    for policy_id, weights in trainer.get_weights().items():
        same = all((array == before[policy_id][name]).all() for name, array in weights.items())
        assert same or policy_id == chosen
