"""Both commands run the checkpoint of every algorithm as its trainer would."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from mpsampler.rollout import compare_agents, iter_episodes
from mpsampler.train import get_trainer_class
from mpsampler.train.registry import algorithms
from tests.rollout.doubles import Sampled

CONFIGS = {
    **{name: (name, {}) for name in algorithms() if name not in ("script", "SAC")},  # Discrete
    "BC": ("BC", {"input": "teacher"}),
    "LSTM": ("PPO", {"model": {"use_lstm": True, "lstm_cell_size": 8}}),
}


def noise():
    return Sampled(spaces.Box(-9, 9, (32,)))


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
    roll(env=noise, steps=5, out="teacher")
    with get_trainer_class(name)({**config, "seed": 0}, noise) as trainer:
        rng, policy = np.random.default_rng(0), trainer.get_policy()
        # A new network's actions hardly depend on what it sees.
        weights = {key: rng.normal(size=np.shape(w)) for key, w in policy.get_weights().items()}
        centred = {key: w - w.mean(-1, keepdims=True) for key, w in weights.items() if w.ndim}
        policy.set_weights({**policy.get_weights(), **centred})
        trainer.save("run")
        has_layers = name != "ES"
        roll("run", env=noise, episodes=8, out="store", save_activations=has_layers)
        (row,) = compare_agents(
            ["run"], "out", episodes=8, backend="local", video=False, allow_pickle=True
        )
        for store in "store", Path("out", row["folder"], "episodes"):
            taken = []
            for episode in iter_episodes(store):
                assert episode.actions.tolist() == list(actions_of(trainer, episode.observations))
                taken += episode.actions.tolist()
            assert len(set(taken)) > 1
    assert roll("run", env=noise, episodes=1, explore=True).steps == 3
