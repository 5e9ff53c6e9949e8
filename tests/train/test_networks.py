"""The layers that the ``model`` config and the observation space call for."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler.data.nest import map_nest
from tests.train.doubles import Spaces


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def convolutions(trainer):
    body = trainer.get_policy().network.body
    return [module for module in body.modules() if type(module) is torch.nn.Conv2d]


@pytest.mark.parametrize(
    ("space", "to_channels_first"),
    [
        (image(40, 38), lambda x: x[None] / 255),
        (image(16, 20, 3), lambda x: x.transpose(2, 0, 1) / 255),
        (image(4, 40, 38), lambda x: x / 255),
        (image(4, 40, 38, 1), lambda x: x[..., 0] / 255),
        (image(2, 40, 38, 3), lambda x: np.concatenate(x, axis=2).transpose(2, 0, 1) / 255),
        (image(2, 3, 40, 38), lambda x: np.concatenate(x) / 255),
        (spaces.Box(0, 1, (4, 40, 38)), lambda x: x),
        (
            spaces.Dict(a=spaces.Discrete(3), camera=image(40, 38, 3), z=spaces.Box(0, 1, (2,))),
            lambda x: x["camera"].transpose(2, 0, 1) / 255,
        ),
    ],
)
def test_images_reach_the_convolutions_with_their_pixels_in_place(make, space, to_channels_first):
    trainer, seen = make("PPO", Spaces, env_config={"observations": space}), []
    convolutions(trainer)[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    observation = space.sample()
    trainer.compute_action(observation)
    np.testing.assert_allclose(seen[0][0], to_channels_first(observation), atol=1e-6)


@pytest.mark.parametrize("run", ["PPO", "DQN"])
@pytest.mark.slow
def test_images_beside_vectors_are_learnt_from(make, run):
    space = spaces.Dict(left=image(16, 16), right=image(2, 16, 16), speed=spaces.Box(0, 1, (2,)))
    trainer = make(run, Spaces, env_config={"observations": space}, minibatch_size=16)
    before = [layer.weight.clone() for layer in convolutions(trainer)]
    trainer.train()
    assert [layer.in_channels for layer in convolutions(trainer)] == [1, 16, 2, 16]
    assert not any(map(torch.equal, before, (layer.weight for layer in convolutions(trainer))))
    policy = trainer.get_policy()
    batch = map_nest(lambda x: np.stack([x, x]), space.sample())
    batch["speed"][1] += 1
    outputs = policy.network(torch.from_numpy(policy.encoder(batch)))
    assert not torch.allclose(*outputs)


@pytest.mark.parametrize("space", [image(7, 7, 3), image(128), spaces.Box(0, 1, (40, 40))])
def test_small_grids_and_tables_get_none(make, space):
    assert convolutions(make("PPO", Spaces, env_config={"observations": space})) == []


def test_the_models_keys_shape_the_layers(make):
    model = {
        "conv_filters": [[5, [3, 2], [2, 1]]],
        "conv_activation": "tanh",
        "activation": "elu",
        "hidden_sizes": [7],
        "vf_share_layers": True,
        "initial_log_std": -1,
    }
    env_config = {"observations": image(9, 6), "actions": spaces.Box(0, 1, (1,))}
    trainer = make("PPO", Spaces, env_config=env_config, model=model)
    weights = trainer.get_weights()["default"]
    shapes = [array.shape for name, array in weights.items() if name.endswith("weight")]
    assert shapes == [(5, 1, 3, 2), (7, 5 * 4 * 5), (1, 7), (1, 7)] and weights["log_std"] == -1
    kinds = [type(layer).__name__ for layer in trainer.get_policy().network.body]
    assert kinds[1:] == ["Conv2d", "Tanh", "Flatten", "Linear", "ELU"]
    assert trainer.train()["learner"]["default"]["updates"] == 2


@pytest.mark.parametrize("layer", [[[1, 1], 2, 2], [1, [2, 2, 2], 1], [1, 2], [1, [0, 1], 1]])
def test_bad_convolution_is_refused(make, layer):
    with pytest.raises(ValueError, match=r"'model.conv_filters' must be a list of \[channels"):
        make("PPO", model={"conv_filters": [layer]})


@pytest.mark.parametrize(
    ("side", "filters"),
    [
        (84, [[2, [8, 8], 4], [3, [4, 4], 2], [5, [11, 11], 1]]),
        (42, [[2, [4, 4], 2], [3, [4, 4], 2], [5, [11, 11], 1]]),
    ],
)
def test_rllibs_usual_filters_end_in_one_pixel(make, side, filters):
    env_config = {"observations": image(side, side, 4)}
    model = {"conv_filters": filters, "hidden_sizes": []}
    weights = make("PPO", Spaces, env_config=env_config, model=model).get_weights()["default"]
    assert weights["head.weight"].shape == (3, 5)
