"""Both commands run the checkpoint of every algorithm as its trainer would."""

from pathlib import Path

import numpy as np
import pytest

from mpsampler.rollout import compare_agents, iter_episodes
from mpsampler.train import get_trainer_class
from mpsampler.train.registry import algorithms

CONFIGS = {
    **{name: (name, {}) for name in algorithms() if name != "script"},
    "BC": ("BC", {"input": "teacher"}),
    "LSTM": ("PPO", {"model": {"use_lstm": True, "lstm_cell_size": 8}}),
}


def actions_of(trainer, observations):
    state = trainer.get_policy().get_initial_state()
    for observation in observations:
        if state:
            action, state, _ = trainer.compute_action(observation, state=state, explore=False)
        else:
            action = trainer.compute_action(observation, explore=False)
        yield action


@pytest.mark.parametrize("case", CONFIGS)
def test_checkpoint_acts_as_its_trainer(roll, case):
    name, config = CONFIGS[case]
    roll(env="Acrobot-v1", steps=5, out="teacher")
    with get_trainer_class(name)({**config, "seed": 0, "horizon": 25}, "Acrobot-v1") as trainer:
        rng, policy = np.random.default_rng(0), trainer.get_policy()
        # A new network's actions hardly depend on what it sees.
        weights = policy.get_weights()
        policy.set_weights({k: rng.normal(size=np.shape(w)) for k, w in weights.items()})
        trainer.save("run")
        has_layers = name != "ES"
        roll("run", env=None, episodes=2, out="store", save_activations=has_layers)
        (row,) = compare_agents(["run"], "out", episodes=2, backend="local", video=False)
        for store in "store", Path("out", row["folder"], "episodes"):
            taken = []
            for episode in iter_episodes(store):
                assert episode.actions.tolist() == list(actions_of(trainer, episode.observations))
                taken += episode.actions.tolist()
            assert len(set(taken)) > 1
    assert roll("run", env=None, episodes=1, explore=True).steps == 25
