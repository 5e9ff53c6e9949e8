"""What the sampler says about torch modules that would not act as their authors expect."""

import pytest
from torch import nn

import mpsampler as mps


class Holds:
    def __init__(self, layer):
        self.parts = {"body": nn.Sequential(layer)}

    def get_actions(self, observations):
        return observations[:, :1], {}


@pytest.mark.parametrize("inference", ["workers", "parent"])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.AlphaDropout(),
        nn.BatchNorm1d(3),
        nn.GRU(1, 1, 2, dropout=0.1),
        nn.MultiheadAttention(2, 1, dropout=0.1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_in_training_mode_gets_a_warning(make_local, layer, inference):
    with pytest.warns(UserWarning, match=rf"{type(layer).__name__} '0' is in training mode.*eval"):
        make_local(Holds(layer), "Pendulum-v1", inference=inference)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(3).eval(), nn.Dropout(0), nn.LayerNorm(3), nn.LSTM(1, 1)], ids=range(4)
)
def test_a_layer_that_acts_the_same_gets_none(make_local, layer):
    assert len(make_local(Holds(layer), "Pendulum-v1").obtain_episodes(1).rewards) == 200


def test_a_get_action_for_batches_of_tensors_is_pointed_to_get_actions(make_local):
    class Actor(nn.Linear):
        def get_action(self, batch):
            return self(batch), None, None

    with pytest.raises(mps.WorkerError, match=r"add get_actions\(observations\)"):
        make_local(Actor(3, 1), "Pendulum-v1").obtain_samples(0, 1)
